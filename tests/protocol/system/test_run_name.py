"""The run's name, from what each launcher gives each of its ranks."""

import multiprocessing
import os
import socket

import pytest

from stoker_protocol.system import launchers, run_name

POD = {"KUBERNETES_SERVICE_HOST": "10.96.0.1"}
ALONE = "{host}:{pid}"


def torchrun(rank, master, on_node=1, run="none"):
    ranks = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": rank % on_node, "LOCAL_WORLD_SIZE": on_node}
    return ranks | {"MASTER_ADDR": master, "MASTER_PORT": 29500, "TORCHELASTIC_RUN_ID": run}


def indexed(index):
    return POD | {"JOB_COMPLETION_INDEX": index}


def mpi(rank):
    return {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": 815}


# The name, and the host and variables of the rank `n`.
RUNS = {
    "STOKER_RUN": ("mine", lambda n: (f"train-{n}", indexed(n) | {"STOKER_RUN": "mine", "SLURM_JOB_ID": 7})),
    "an empty STOKER_RUN": (ALONE, lambda n: ("box", {"STOKER_RUN": ""})),
    "an indexed Job": ("train-2", lambda n: (f"train-2-{n}", indexed(n))),
    "torchrun in it": ("train", lambda n: (f"train-{n}", indexed(n) | torchrun(n, "10.0.0.1", run="id"))),
    "a JobSet": ("set-a-0", lambda n: (f"set-a-{n}-0", indexed(0) | torchrun(n, "set-a-0-0.set.ml.svc"))),
    "hostNetwork": ("node:29500", lambda n: (f"node-{n + 5}", indexed(n) | torchrun(n, "node"))),
    "a plain Job": ("train", lambda n: ("train-x7k2p", POD | torchrun(n, "localhost", on_node=2))),
    "a CronJob": ("nightly-29456789", lambda n: ("nightly-29456789-x7k2p", POD)),
    "a Job for each rank": ("lead:29500", lambda n: (f"rank{n}-x7k2p", POD | torchrun(n, "lead"))),
    "Kubeflow": ("a-master-0:29500", lambda n: (f"a-worker-{n}", POD | torchrun(n, "a-master-0"))),
    "a Deployment": (ALONE, lambda n: ("notebook-7d9c6b5f48-x7k2p", POD)),
    "a StatefulSet": (ALONE, lambda n: ("notebook-0", POD)),
    "no pod": (ALONE, lambda n: ("train-x7k2p", {})),
    "Slurm": ("slurm-7", lambda n: (f"gpu{n}", {"SLURM_JOB_ID": 7} | torchrun(n, "gpu0", run="id"))),
    "Slurm on pods": ("slurm-7", lambda n: (f"slurmd{n}-x7k2p", POD | {"SLURM_JOB_ID": 7})),
    "torchrun's id": ("id", lambda n: (f"gpu{n}", torchrun(n, "gpu0", run="id"))),
    "torchrun without one": ("gpu0:29500", lambda n: (f"gpu{n}", torchrun(n, "gpu0"))),
    "on one machine": ("box:29500", lambda n: ("box", torchrun(n, "127.0.0.1", on_node=2))),
    "a leftover master": (ALONE, lambda n: ("box", {"MASTER_ADDR": "gpu0", "MASTER_PORT": 29500})),
    "mpirun": ("mpi-815", lambda n: (f"gpu{n}", mpi(n))),
}


@pytest.fixture
def name_of(monkeypatch):
    def find(host, variables):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
            patch.setattr(socket, "gethostname", lambda: host)
            return run_name.of_this_process()

    return find


@pytest.mark.parametrize("case", RUNS)
def test_all_ranks_find_the_same_name(name_of, case):
    expected, of_rank = RUNS[case]
    for host, variables in map(of_rank, range(2)):
        assert name_of(host, variables) == expected.format(host=host, pid=os.getpid())


def test_ranks_that_a_script_has_started_go_by_that_script(name_of, monkeypatch):
    monkeypatch.setattr(launchers, "of_torch", lambda: (1, 2))
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    rank = context.Process(target=lambda: theirs.send(name_of("box", {})))
    with ours, theirs:
        rank.start()
        rank.join()
        assert rank.exitcode == 0
        assert ours.recv() == f"box:{os.getpid()}"
    rank.close()


def test_long_and_odd_names_fit_a_label_and_stay_apart(name_of):
    names = {name_of("box", {"STOKER_RUN": "\n\udcff" * 100 + end}) for end in "ab"}
    assert [(len(name), name.isprintable()) for name in names] == [(64, True)] * 2
