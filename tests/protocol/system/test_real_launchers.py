"""The main job and `shard="auto"` under Slurm, Open MPI, MPICH, torchrun and Lightning themselves."""

import json
import os
import re
import shlex
import sys
import textwrap
from pathlib import Path

import pytest
import slurm
from places import IMAGES, MAIN_JOB, images_and_workers, program, run

from stoker_protocol.system import machine

pytestmark = [pytest.mark.long, pytest.mark.timeout(150)]

# Writes NAME.RANK, for its first argument NAME.
REPORT = """
import json, os, sys, numpy, stoker
with stoker.Loader(range(8), shard="auto") as loader:
    seen, stats = numpy.concatenate(list(loader)).tolist(), loader.stats()
with open(f"{sys.argv[1]}.{seen[0]}", "w") as file:
    json.dump([seen, stats["workers"], stats["transport"]], file)
"""
EVEN, ODD, ALL = [0, 2, 4, 6], [1, 3, 5, 7], list(range(8))


def reports(folder, name):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}.[0-9]"))]


def script_in_the_docs():
    """For two nodes of two cores, without a GPU."""
    page = (Path(__file__).parents[3] / "docs/slurm.md").read_text()
    text = re.search(r"^#!/bin/bash\n.*?(?=^```)", page, re.DOTALL | re.MULTILINE)[0]
    for old, new in {
        " --gpus-per-node=8": "",
        "--ntasks-per-node=8": "--ntasks-per-node=2",
        "--nodes=4": "--nodes=1",
        "--cpus-per-task=4": "--cpus-per-task=1",
        "--cpus-per-task=64": "--cpus-per-task=2",
    }.items():
        assert old in text
        text = text.replace(old, new)
    return text


def test_slurm(tmp_path):
    (tmp_path / "report.py").write_text(REPORT)
    (tmp_path / "train.py").write_text(REPORT.replace("{sys.argv[1]}", "beside"))
    (tmp_path / "beside.sh").write_text(script_in_the_docs())
    (tmp_path / "lone.sh").write_text('#!/bin/bash\npython report.py "$1"\n')
    output = slurm.run(
        tmp_path,
        f"""
        srun -n 2 {shlex.join(MAIN_JOB)}
        srun -n 2 --cpu-bind=none python report.py unbound
        srun -n 1 -c 2 python report.py bound
        sbatch -n 2 lone.sh lone
        srun -p cpu -n 2 --mpi=pmi2 bash -c '[ $SLURM_PROCID = 0 ] || sbatch -p gpu -n 2 lone.sh nested'
        echo 'python report.py shell; exit' |
            script -qec 'srun -p cpu -n 2 --mpi=pmi2 --pty bash --rcfile /dev/null' /dev/null
        sbatch beside.sh
        while [ "$(squeue -h)" ]; do sleep 0.1; done
        cat slurm-*.out
        """,
    )
    assert images_and_workers(output) == 2 * [(IMAGES // 2, 1)]
    assert reports(tmp_path, "unbound") == [[EVEN, 1, "shm"], [ODD, 1, "shm"]]
    for name in ("bound", "lone", "nested"):
        assert reports(tmp_path, name) == [[ALL, 2, "shm"]], output
    assert reports(tmp_path, "shell") == [[ALL, 1, "shm"]], output
    assert reports(tmp_path, "beside") == [[EVEN, 0, "zmq"], [ODD, 0, "zmq"]], output


@pytest.mark.parametrize(
    "launcher",
    [
        "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo -n 2",
        "mpirun.mpich -hosts 127.0.0.1 -iface lo -n 2",
    ],
    ids=["Open MPI", "MPICH"],
)
def test_mpi(launcher):
    name, *arguments = launcher.split()
    output = run(program(name), *arguments, *MAIN_JOB).stdout
    assert images_and_workers(output) == 2 * [(IMAGES // 2, max(1, machine.usable_cores() // 2))]


LIGHTNING = """
import json, os, sys
import lightning, numpy, stoker, torch

class Threads:
    def __len__(self): return 8
    def __getitem__(self, index): return index, torch.get_num_threads()

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
    def training_step(self, batch, _):
        self.seen.append([each.item() for each in batch])
        return self.layer(torch.ones(1)).sum()
    def on_train_end(self):
        with open(f"seen.{self.global_rank}", "w") as file:
            json.dump([self.seen, int(os.environ["OMP_NUM_THREADS"]), loader.stats()["workers"]], file)

# As on a machine of 16 cores, where Lightning gives each rank 8 threads.
os.sched_getaffinity = lambda pid: set(range(16))
stoker.reading.options.machine._quota = lambda root: 16
loader = stoker.Loader(Threads(), shard="auto", to="torch", workers=4)
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet).fit(Model(), loader)
"""


def test_lightnings_own_launcher(tmp_path):
    pytest.importorskip("lightning")
    (tmp_path / "train.py").write_text(LIGHTNING)
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    run(sys.executable, "train.py", cwd=tmp_path, env=env | {"GLOO_SOCKET_IFNAME": "lo"})
    first, second = reports(tmp_path, "seen")
    assert first == [[[index, 2] for index in EVEN], 8, 4]
    assert second == [[[index, 1] for index in ODD], 8, 4]  # it forked before Lightning set the threads


def test_a_process_group_or_a_mesh_gives_peers_the_same_data(tmp_path):
    code = """
        import json, os
        import numpy, pytest, stoker, torch.distributed as dist
        from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
        import torch.multiprocessing

        def draws(shard):
            source = stoker.Map(range(4), lambda key: key + stoker.rng().random())
            with stoker.Loader(source, shard=shard, workers=1) as loader:
                return numpy.concatenate(list(loader)).tolist()

        def main(rank):
            dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=4)
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
            pair, part = dist.new_group([0, 1]), DeviceMesh("cpu", [0, 1])
            with pytest.raises(ValueError, match='DeviceMesh of 2 dimensions.*mesh\\["dp"\\]'):
                draws(mesh)
            for foreign in (pair, part) if rank > 1 else ():
                with pytest.raises(ValueError, match="this rank is no member"):
                    draws(foreign)
            with open(f"draws.{rank}", "w") as file:
                json.dump([draws(mesh["dp"]), draws(mesh.get_group("dp")), draws("auto")], file)
            dist.barrier()
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(main, nprocs=4, start_method="fork")
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(code))
    run(sys.executable, "train.py", cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    by_mesh, by_group, by_world = zip(*reports(tmp_path, "draws"), strict=True)
    assert by_mesh == by_group
    assert by_mesh[0] == by_mesh[1] and by_mesh[2] == by_mesh[3]
    assert [list(map(int, draws)) for draws in by_mesh[::2]] == [[0, 2], [1, 3]]
    assert [list(map(int, draws)) for draws in by_world] == [[0], [1], [2], [3]]
