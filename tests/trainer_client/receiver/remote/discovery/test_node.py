"""`cluster="node"`, with real trainers and the workers that they start."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import node_workers
import processes
import psutil
import pytest
import sources
from coordination import PATIENCE, wait_until
from oracle import assert_same, flat
from places import program
from workers import STOKER

import stoker
from stoker.launch.node_worker import for_this_process
from stoker_protocol.net import node_files
from stoker_protocol.system import machine

node = node_workers.node
long = pytest.mark.long

RANK = """
    source = stoker.Factory(sources.set_up, (journal, 24))
    with stoker.Loader(source, 2, shard="auto", cluster="node") as loader:
        journal.note("batches", len(list(loader)))
"""


def command(*words):
    return subprocess.run([*STOKER, *words], capture_output=True, text=True, timeout=PATIENCE)


def socket_path():
    worker = for_this_process()
    return Path(worker.folder, f"{worker.name}.sock")


def on_start(monkeypatch, tmp_path, code):
    """Have the worker's interpreter, and no other, run this line first."""
    text = f"import os, sys\nif 'node_script' in ' '.join(sys.orig_argv):\n    {code}\n"
    processes.write_files(tmp_path / "site", {"sitecustomize.py": text})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


def test_it_starts_serves_and_ends_leaving_nothing(node, monkeypatch, tmp_path):
    monkeypatch.setenv("STOKER_NODE_IDLE_SECONDS", "0.1")
    monkeypatch.setenv("STOKER_ADDRESS", "node")
    monkeypatch.setenv("STOKER_TOKEN", "too short")
    monkeypatch.chdir(tmp_path)
    Path("relative").write_text("5")
    with stoker.Loader(sources.Indexed(4, lambda i: i + int(Path("relative").read_text())), 2) as loader:
        assert loader.stats()["transport"] == "shm"
        assert flat(loader) == [5, 6, 7, 8]
        family = processes.family(node.pid())
        assert node.folder.stat().st_mode & 0o777 == 0o700
        (of_a_killed_worker := node.temporary / "stoker-worker-killed").mkdir()
        os.utime(of_a_killed_worker, (0, 0))
        (node.folder / "killed.log").touch()
    processes.wait_for_exit(family)
    assert not list(node.temporary.iterdir())


def test_a_failure_to_start_is_reported_with_its_cause(node, monkeypatch, tmp_path):
    on_start(monkeypatch, tmp_path, "sys.modules['msgspec'] = None")
    with pytest.raises(stoker.ClusterError, match=r"(?s)could not be started.*import of msgspec halted"):
        stoker.connect("node", timeout=2 * PATIENCE)
    assert not list(node.temporary.iterdir())


@long
def test_a_worker_that_dies_at_each_start_is_given_up(load, monkeypatch, tmp_path):
    on_start(monkeypatch, tmp_path, "os.kill(os.getpid(), 9)")
    with pytest.raises(stoker.ClusterError, match="ended 3 times"):
        list(load(range(4), cluster="node"))


@long
def test_construction_does_not_wait_and_a_dead_starters_lock_is_no_obstacle(node, load):
    with open(node_files.lock(socket_path())):
        loader = load(range(4), 2, cluster="node")
        assert not node.pids()
    assert flat(loader) == [0, 1, 2, 3]


@long
def test_of_racing_ranks_exactly_one_starts_it(node, script, journal, monkeypatch, tmp_path):
    on_start(monkeypatch, tmp_path, f"open('{tmp_path}/start.events', 'a').write('1\\n')")
    code = '\n    journal.meet("built", 4)' + RANK
    ranks = [script(code, RANK=str(rank), WORLD_SIZE="4", LOCAL_RANK=str(rank)) for rank in range(4)]
    for rank in ranks:
        rank.output()
    assert journal.values("batches") == [3] * 4
    assert (journal.count("start"), journal.count("set-up")) == (1, 1)
    assert len(node.events("trainer_connected")) == 4


@long
@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_a_launchers_ranks_set_up_once_and_its_rerun_is_warm(node, script, journal, launcher):
    if launcher == "torchrun":
        pytest.importorskip("torch")
        rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
        prefix = (
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            *rendezvous,
            "--no-python",
        )
    else:
        prefix = program("mpirun"), "-n", "2"
    mpi = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    mpi |= {"OMPI_MCA_rmaps_base_oversubscribe": "1", "OMPI_MCA_oob_tcp_if_include": "lo"}
    for _ in range(2):
        script(RANK, prefix, **mpi).output()
    assert len(node.pids()) == 1, command("node").stdout
    assert journal.values("batches") == [6] * 4
    assert journal.count("set-up") == 1


@long
def test_it_is_detached_from_the_rank_that_started_it(node, tmp_path):
    code = "import stoker; print(len(list(stoker.Loader(range(4), cluster='node'))))"
    reader, writer = os.pipe()
    with open(reader, "rb") as inherited:
        with open(writer, "wb"):
            done = subprocess.run(
                [sys.executable, "-c", code], capture_output=True, pass_fds=[writer], timeout=PATIENCE
            )
        assert done.stdout == b"4\n", done.stderr
        os.set_blocking(reader, False)
        assert inherited.read() == b""
    assert os.getsid(node.pid()) == node.pid()


@long
def test_killing_all_of_the_first_rank_leaves_the_others_served(node, script, journal):
    code = """
        batches = iter(stoker.Loader(stoker.Factory(sources.set_up, (journal, 4000)), 2, cluster="node"))
        next(batches)
        journal.note("fed")
        journal.wait("killed")
        print(len(list(batches)))
    """
    first = script(code, RANK="0", WORLD_SIZE="1")
    journal.wait("fed")
    worker, second = node.pid(), script(code)
    journal.wait("fed", 2)
    family = processes.family(first.process.pid)
    assert worker not in family
    os.killpg(first.process.pid, signal.SIGKILL)
    processes.wait_for_exit(family)
    journal.note("killed")
    assert second.output() == "1999"
    assert (node.pid(), journal.count("set-up")) == (worker, 1)


@long
def test_it_serves_the_node_and_not_the_first_rank(script):
    code = """
        import json
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        def look(_):
            return json.dumps([dict(os.environ), len(os.sched_getaffinity(0)), os.nice(0)])
        with stoker.connect("node") as cluster:
            print(*stoker.Loader(sources.Indexed(1, look), None, shard=(0, 1), cluster=cluster))
            print(cluster.workers()[0].executors)
    """
    identity = {"RANK": "3", "LOCAL_RANK": "3", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}
    identity |= {"SLURM_PROCID": "3", "OMPI_COMM_WORLD_RANK": "3", "STOKER_TOKEN": "t" * 30}
    trainer = script(code, OMP_NUM_THREADS="12", CUDA_VISIBLE_DEVICES="3", **identity)
    (variables, cores, niceness), executors = map(json.loads, trainer.output().splitlines())
    assert not variables.keys() & identity.keys()
    assert (variables["OMP_NUM_THREADS"], variables["CUDA_VISIBLE_DEVICES"]) == ("1", "")
    assert cores >= len(os.sched_getaffinity(0)) and executors >= machine.usable_cores()
    assert niceness == min(19, os.nice(0) + 5)


@long
def test_a_rerun_gets_its_own_variables_directory_and_import_path(load, monkeypatch, tmp_path):
    def look(_):
        return os.environ["DATA_ROOT"] + Path("file").read_text() + __import__("plugin").NAME

    for name in "ab":
        processes.write_files(tmp_path, {f"{name}/file": name, f"path-{name}/plugin.py": f"NAME = '{name}'"})
    for root, folder, path in "aaa", "baa", "aba", "aab":
        monkeypatch.setenv("DATA_ROOT", root)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / f"path-{path}"))
        monkeypatch.chdir(tmp_path / folder)
        assert list(load(sources.Indexed(1, look), None, cluster="node")) == [root + folder + path]
    listed = command("node").stdout
    assert "4 worker(s) run.\nThey differ in these variables: DATA_ROOT, PWD, PYTHONPATH" in listed


@long
def test_another_venv_gets_a_worker_of_its_own(node, monkeypatch, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    code = "import stoker, sys; print(*stoker.Loader(stoker.Map([0], lambda _: sys.prefix), None))"
    monkeypatch.setenv("STOKER_ADDRESS", "node")
    for prefix, python in (sys.prefix, sys.executable), (tmp_path / "venv", tmp_path / "venv/bin/python"):
        assert subprocess.check_output([python, "-c", code], text=True) == f"{prefix}\n"
    assert len(node.pids()) == 2


@long
@pytest.mark.parametrize("fate", ["killed", "its folder removed"])
def test_a_lost_worker_is_replaced_and_gives_the_same_bytes(node, load, fate):
    source = sources.Augmented(200)
    batches = iter(load(source, 4, shuffle=True, prefetch=2, cluster="node"))
    got, first = [next(batches)], node.pid()
    if fate == "its folder removed":
        shutil.rmtree(node.folder)
    else:
        os.kill(first, signal.SIGKILL)
    processes.wait_for_exit([first])
    assert_same([*got, *batches], list(load(source, 4, shuffle=True, workers=0)))
    assert node.pid() != first


@long
def test_a_trainer_that_arrives_as_it_ends_starts_another(node, load):
    stoker.connect("node").close()
    first = node.pid()
    with processes.frozen(first):
        os.kill(first, signal.SIGTERM)
        loader = load(range(4), 2, cluster="node")
        with pytest.raises(TimeoutError):
            loader.block_till_ready_async_prefetch(0.5)
    assert flat(loader) == [0, 1, 2, 3]
    assert node.pid() != first


@long
def test_it_stays_while_any_trainer_does_and_bounds_its_log(node, monkeypatch):
    monkeypatch.setenv("STOKER_NODE_IDLE_SECONDS", "0")
    with stoker.connect("node"):
        worker = node.pid()
        for _ in range(3):  # each takes a turn of its upkeep
            with node.log.open("a") as log:
                log.write("old\n" * 500_000 + "newest\n")
            wait_until(lambda: 0 < node.log.stat().st_size <= 1 << 20, "the log to be cut")
            assert "old\nnewest\n" in node.log.read_text()
        assert node.pid() == worker
    processes.wait_for_exit([worker])


@long
def test_it_works_under_a_tmpdir_too_long_for_a_socket(monkeypatch, tmp_path):
    (temporary := tmp_path / ("t" * 120)).mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setenv("STOKER_NODE_IDLE_SECONDS", "0")
    path = socket_path()
    with stoker.Loader(range(4), 2, cluster="node") as loader:
        assert flat(loader) == [0, 1, 2, 3]
        worker = psutil.Process(node_files.listener(path))
    processes.wait_for_exit([worker.pid])
    assert not path.exists() and not node_files.log_of(path).exists()


@long
def test_commands_look_without_starting_one_and_stop_it(node, monkeypatch):
    for looked in command("top", "node"), command("connect", "node"):
        assert looked.returncode == 1 and "no worker of yours runs" in " ".join(looked.stdout.split())
    assert not node.folder.exists()
    with stoker.Loader(range(4), 2, cluster="node", name="digits") as loader:
        list(loader)
        monkeypatch.setenv("OF_ANOTHER_TERMINAL", "1")
        assert "digits" in command("top", "node").stdout
        assert "over shared memory" in command("connect", "node").stdout
    family = processes.family(node.pid())
    assert f"process {node.pid()}, log {node.log}" in command("node").stdout
    assert command("node", "--stop").stdout == "1 worker(s) stopped.\n"
    processes.wait_for_exit(family)
    assert not list(node.temporary.iterdir())


@long
def test_the_profiler_takes_it(node):
    done = command("profile", "stoker_protocol.pattern:Pattern", "--cluster", "node", "--seconds", "0.5")
    assert done.returncode == 0, done.stderr
    assert node.events("job_ready")


@long
def test_the_torch_adapter_takes_it(node, script):
    pytest.importorskip("torch")
    code = """
        import stoker.torch
        loader = stoker.torch.DataLoader(range(4), batch_size=2, cluster="node")
        print([batch.tolist() for _ in range(2) for batch in loader])
    """
    assert script(code).output() == str([[0, 1], [2, 3]] * 2)
    assert len(node.events("job_ready")) == 1
