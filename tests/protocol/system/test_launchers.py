"""Ranks, cores and threads, from the variables that each launcher sets. test_real_launchers.py runs them."""

import os

import numpy as np
import pytest
from oracle import warnings_in
from sources import Indexed

import stoker
from stoker_protocol.system import launchers, machine

SBATCH = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 4, "SLURM_NODEID": 0}
SRUN = SBATCH | {
    "SLURM_PROCID": 3,
    "SLURM_LOCALID": 1,
    "SLURM_NODEID": 1,
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 4,
    "SLURM_STEP_TASKS_PER_NODE": "2(x2)",
}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": 3,
    "OMPI_COMM_WORLD_SIZE": 4,
    "OMPI_COMM_WORLD_LOCAL_RANK": 1,
    "OMPI_COMM_WORLD_LOCAL_SIZE": 2,
}
MPICH = {"PMI_RANK": 3, "PMI_SIZE": 4, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}
TORCHRUN = {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}
LIGHTNING = {"WORLD_SIZE": 4, "LOCAL_RANK": 3, "NODE_RANK": 0, "MASTER_ADDR": "127.0.0.1"}
ON_TWO_NODES = LIGHTNING | {"LOCAL_RANK": 1, "MASTER_ADDR": "node0", "CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.fixture
def launch(monkeypatch):
    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


def values(loader):
    return np.concatenate(list(loader)).tolist()


PLACEMENTS = {
    "none": ({}, (0, 1, 1)),
    "sbatch": (SBATCH, (0, 1, 1)),
    "salloc": ({"SLURM_JOB_ID": 7, "SLURM_NTASKS": 4}, (0, 1, 1)),
    "salloc's interactive step": (SBATCH | {"SLURM_STEP_ID": 4294967290}, (0, 1, 1)),
    "the same, as a negative number": (SBATCH | {"SLURM_STEP_ID": -6}, (0, 1, 1)),
    "srun": (SRUN, (3, 4, 2)),
    "srun on uneven nodes": (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "3,1"}, (3, 4, 1)),
    "a step smaller than its job": (SRUN | {"SLURM_NTASKS": 64}, (3, 4, 2)),
    "srun --mpi=pmi2": (SRUN | {"PMI_RANK": 3, "PMI_SIZE": 4}, (3, 4, 2)),
    "srun, passed on to torch": (SRUN | {"RANK": 3, "WORLD_SIZE": 4}, (3, 4, 2)),
    "srun, with only WORLD_SIZE exported": (SRUN | {"WORLD_SIZE": 4}, (3, 4, 2)),
    "srun, with LOCAL_RANK too": (SRUN | {"WORLD_SIZE": 4, "LOCAL_RANK": 1}, (3, 4, 2)),
    "srun, with a task for each node": (SRUN | {"RANK": 7, "WORLD_SIZE": 8, "LOCAL_RANK": 1}, (7, 8, 4)),
    "Cray's": ({"PMI_RANK": 3, "PMI_SIZE": 4, "PMI_LOCAL_RANK": 1, "PMI_LOCAL_SIZE": 2}, (3, 4, 2)),
    "srun, of separate runs": (SRUN | {"WORLD_SIZE": 1}, (0, 1, 1)),
    "Open MPI": (OPEN_MPI, (3, 4, 2)),
    "Open MPI in sbatch": (SBATCH | OPEN_MPI, (3, 4, 2)),
    "Open MPI, whose daemons srun started": (SRUN | {"SLURM_PROCID": 1} | OPEN_MPI, (3, 4, 2)),
    "MPICH": (MPICH, (3, 4, 2)),
    "MVAPICH": ({name.replace("OMPI", "MV2"): value for name, value in OPEN_MPI.items()}, (3, 4, 2)),
    "torchrun": (TORCHRUN, (5, 8, 4)),
    "srun torchrun": (SRUN | TORCHRUN, (5, 8, 4)),
    "a pod for each rank": ({"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "trainer-0"}, (1, 2, 1)),
    "Lightning": (LIGHTNING, (3, 4, 4)),
    "Lightning in sbatch": (SBATCH | LIGHTNING, (3, 4, 4)),
    "Lightning's first node": (ON_TWO_NODES, (1, 4, 2)),
    "Lightning's second node": (ON_TWO_NODES | {"NODE_RANK": 1, "LOCAL_WORLD_SIZE": 2}, (3, 4, 2)),
}


@pytest.mark.parametrize(("variables", "expected"), PLACEMENTS.values(), ids=PLACEMENTS)
def test_each_launcher_gives_the_rank_the_world_and_the_ranks_on_the_node(launch, load, variables, expected):
    launch(variables)
    rank, world, on_node = expected
    assert values(load(range(8), shard="auto", workers=0)) == list(range(rank, 8, world))
    assert machine.memory_share() == machine.usable_memory() // (4 * on_node)


@pytest.mark.parametrize(
    ("variables", "quoted"),
    [
        ({"WORLD_SIZE": 2}, "RANK='' and WORLD_SIZE='2'"),
        (LIGHTNING | {"LOCAL_RANK": 4}, "LOCAL_RANK='4'"),
        (ON_TWO_NODES | {"NODE_RANK": 1}, "NODE_RANK='1'.*train_dataloader"),
        ({"WORLD_SIZE": 4, "NODE_RANK": 1}, "NODE_RANK='1'.*train_dataloader"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_RANK": "x"}, "OMPI_COMM_WORLD_RANK='x'"),
        (SRUN | {"SLURM_PROCID": 4}, "SLURM_PROCID='4'"),
        (SBATCH | {"SLURM_PROCID": 2}, "SLURM_PROCID='2' without"),
    ],
)
def test_variables_that_do_not_tell_are_quoted(launch, load, variables, quoted):
    launch(variables)
    with pytest.raises(ValueError, match=f"shard cannot be told from .*{quoted}"):
        load(range(8), shard="auto")
    assert values(load(range(4), shard=(1, 2), workers=0)) == [1, 3]


@pytest.mark.parametrize("source", [range(4), stoker.Factory(range, (4,))], ids=["plain", "factory"])
@pytest.mark.parametrize(("variables", "name"), [(SRUN, "Slurm"), (OPEN_MPI, "MPI"), (MPICH, "MPI")])
def test_leaving_shard_out_under_slurm_or_mpi_warns_once(launch, load, caplog, variables, name, source):
    launch(variables)
    loader = load(source, workers=0)
    assert values(loader) == values(loader) == [0, 1, 2, 3]
    (warning,) = warnings_in(caplog)
    assert f"shard is missing, though {name} has started 4 ranks" in warning


def test_and_its_draws_are_those_of_a_lone_process(launch, load):
    source = Indexed(4, lambda _: stoker.rng().random())
    alone = values(load(source, workers=0))
    launch(SRUN)
    assert values(load(source, workers=0)) == alone


@pytest.mark.parametrize(
    ("variables", "source", "options"),
    [
        (SBATCH, range(4), {}),
        (SRUN, range(4), {"shard": (0, 1)}),
        (SRUN, range(4), {"sampler": range(4)}),
        (SRUN, stoker.Callback(lambda info: info.idx_in_epoch, length=4), {}),
    ],
)
def test_what_cannot_repeat_data_unawares_is_not_warned_of(launch, load, caplog, variables, source, options):
    launch(variables)
    assert values(load(source, workers=0, **options)) == [0, 1, 2, 3]
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("variables", "warned"),
    [
        (SRUN | {"RANK": 0, "WORLD_SIZE": 4}, True),
        (OPEN_MPI | {"RANK": 0, "WORLD_SIZE": 1}, True),
        (OPEN_MPI | {"RANK": 1, "WORLD_SIZE": 2}, True),
        (SRUN | {"RANK": 3, "WORLD_SIZE": 4}, False),
        (SRUN | TORCHRUN, False),
    ],
)
def test_an_inherited_rank_that_contradicts_the_launcher_is_warned_of(
    launch, load, caplog, variables, warned
):
    launch(variables)
    load(range(8), shard="auto", workers=0)
    assert ("started this process as rank 3 of 4" in caplog.text) == warned


def test_leaving_shard_out_under_lightning_is_an_error(launch, load):
    launch(LIGHTNING)
    with pytest.raises(ValueError, match="shard is missing in a run of 4 ranks"):
        load(range(4))


class TestALoaderBuiltBeforeItsLauncherStarts:
    FIRST_RANK = LIGHTNING | {"LOCAL_RANK": 0, "WORLD_SIZE": 2}

    @pytest.mark.parametrize(
        "given",
        [
            lambda: {"source": range(8)},
            lambda: {"source": range(8), "sampler": range(8)},
            lambda: {"source": stoker.Map(iter(range(8)), int)},
        ],
        ids=["indexed", "sampler", "one-shot keys"],
    )
    def test_takes_its_rank_at_iter(self, launch, load, caplog, given):
        loader = load(batch_size=2, shard="auto", **given())
        loader.block_till_ready_async_prefetch()
        launch(self.FIRST_RANK)
        assert values(loader) == [0, 1, 4, 5]
        assert not warnings_in(caplog)

    def test_takes_its_length_and_its_share_of_the_machine(self, launch, load):
        loader = load(range(8), 2, shard="auto", workers=None)
        before = loader.stats()
        launch(self.FIRST_RANK | {"WORLD_SIZE": 1024})
        assert len(loader) == 1
        assert loader.stats()["workers"] == 1
        assert loader.stats()["memory"] < before["memory"]

    def test_keeps_its_rank_when_the_launcher_has_gone(self, launch, load, monkeypatch):
        launch(self.FIRST_RANK)
        loader = load(range(4), shard="auto", workers=0)
        monkeypatch.delenv("WORLD_SIZE")
        assert values(loader) == [0, 2]

    def test_warns_if_it_has_given_its_length(self, launch, load, caplog):
        loader = load(range(4), shard="auto", workers=0)
        assert len(loader) == 4
        launch(self.FIRST_RANK)
        assert len(loader) == 2
        assert "The len() that it gave before was for rank 0 of 1" in caplog.text

    def test_warns_of_an_iterator_from_before(self, launch, load, caplog):
        batches = iter(load(range(4), shard="auto", workers=0))
        launch(self.FIRST_RANK)
        next(batches)
        assert "this iterator was made before the launcher" in caplog.text

    def test_warns_if_it_has_given_batches(self, launch, load, caplog):
        loader = load(range(4), shard="auto", workers=0)
        next(iter(loader))
        launch(self.FIRST_RANK)
        assert values(loader) == [0, 2]
        (warning,) = warnings_in(caplog)
        assert "now means rank 0 of 2. Its batches so far were for rank 0 of 1" in warning


@pytest.mark.parametrize(
    ("variables", "own", "launchers_own", "share"),
    [
        ({}, 64, 64, 64),
        (TORCHRUN, 64, 64, 16),
        (TORCHRUN, 16, 16, 4),
        (TORCHRUN, 16, 64, 16),
        (OPEN_MPI, 1, 64, 1),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": 4}, 32, 64, 16),
        (SRUN | {"SLURM_CPUS_ON_NODE": 24}, 12, 64, 12),
        (SRUN | {"SLURM_CPUS_ON_NODE": 24}, 24, 64, 12),
        (SRUN | {"SLURM_CPUS_ON_NODE": 24}, 64, 64, 12),
        (SRUN | {"SLURM_CPUS_ON_NODE": 64, "SLURM_CPUS_PER_TASK": 6}, 64, 64, 6),
    ],
    ids=[
        *(
            "alone",
            "torchrun",
            "torchrun in a mask",
            "torchrun, bound",
            "bound to a core",
            "bound to a socket",
        ),
        *("srun, bound", "srun in a cpuset", "srun, not confined", "srun on a whole node"),
    ],
)
def test_bound_cores_are_not_divided_again(
    launch, monkeypatch, tmp_path, variables, own, launchers_own, share
):
    launch(variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(own)))
    monkeypatch.setattr(launchers, "launchers_mask", lambda found: set(range(launchers_own)))
    assert machine.core_share(tmp_path) == share


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_the_launchers_mask_is_read_from_the_process_that_lacks_the_rank(script):
    code = """
        from stoker_protocol.system import launchers
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(len(launchers.launchers_mask(launchers.placement())))
    """
    assert script(code).output() == "1"
    assert script(code, RANK="0", WORLD_SIZE="2").output() == str(len(os.sched_getaffinity(0)))


def thread_counts(_):
    return [int(os.environ[name]) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")]


@pytest.mark.parametrize(
    ("workers", "env", "expected"),
    [
        (2, None, [4, 4, 4]),
        (3, None, [2, 2, 2]),
        (1, None, [8, 6, 8]),
        (2, {"OMP_NUM_THREADS": "7"}, [7, 6, 7]),
        (2, {"MKL_NUM_THREADS": "5"}, [4, 5, 4]),
    ],
)
@pytest.mark.long_after_first
def test_threads_fit_into_a_ranks_cores(launch, load, monkeypatch, start, workers, env, expected):
    launch(LIGHTNING | {"OMP_NUM_THREADS": 8, "MKL_NUM_THREADS": 6})
    monkeypatch.setattr(machine, "core_share", lambda: 8)
    loader = load(Indexed(1, thread_counts), None, shard=(0, 1), workers=workers, env=env, start=start)
    assert list(loader) == [expected]
