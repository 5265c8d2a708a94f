"""Pythons that were built for old systems, `ulimit -f`, few cores, and installations with no compiler."""

import os
import subprocess
import sys

import pytest
import sources
from workers import PACKAGES, STOKER, TOKEN, Worker

import stoker
from stoker_protocol.system import machine

# What conda-forge's and uv's Pythons may lack, since the C library that they were built against did.
OLD_PYTHON = """
import fcntl, mmap, os, signal, socket
absent = {
    os: ("memfd_create", "MFD_", "pidfd_open", "P_PIDFD", "eventfd", "EFD_", "copy_file_range", "O_TMPFILE",
         "RWF_", "getrandom", "GRND_", "splice", "timerfd", "unshare", "setns"),
    fcntl: ("F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_", "F_OFD_", "F_SETPIPE_SZ", "F_GETPIPE_SZ"),
    mmap: ("MADV_FREE", "MADV_HUGEPAGE", "MADV_NOHUGEPAGE", "MADV_DONTDUMP", "MAP_STACK"),
    signal: ("pidfd_send_signal",),
    socket: ("TCP_USER_TIMEOUT", "TCP_NOTSENT_LOWAT", "SO_REUSEPORT", "SO_DOMAIN", "SO_PROTOCOL"),
}
for module, beginnings in absent.items():
    for name in [name for name in vars(module) if name.startswith(beginnings)]:
        delattr(module, name)
        if name in getattr(module, "__all__", ()):
            module.__all__.remove(name)
"""
NO_COMPILER = """
import sys
sys.modules["stoker_protocol._padding"] = sys.modules["stoker_protocol._packed_rows"] = None
for name in "rows", "copying", "seeding":
    sys.modules["stoker_worker._" + name] = None
"""
EVERYTHING = """
    def large(index):
        return np.full(100_000, index, np.int32)

    for options in ({"start": "fork"}, {"start": "spawn"}, {"workers": 0}, {"cluster": os.environ["WORKER"]}):
        for source in (sources.Indexed(8, large), stoker.Cached(sources.Indexed(8, large))):
            with stoker.Loader(source, 4, **options) as loader:
                for _ in range(2):
                    assert np.concatenate(list(loader))[:, -1].tolist() == list(range(8))
    print("done")
"""


def customised(folder, code):
    """Variables under which every interpreter runs `code` first."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(code)
    return {
        "PYTHONPATH": os.pathsep.join([str(folder / "site"), os.path.dirname(sources.__file__), *PACKAGES])
    }


def test_a_python_without_the_newer_system_calls(script, tmp_path, closing):
    env = customised(tmp_path, OLD_PYTHON)
    worker = closing(Worker(tmp_path, env=env))
    code = (
        EVERYTHING
        + """
    assert not hasattr(os, "memfd_create")
    assert stoker.profile(sources.Indexed(8, large), 4, samples=8).samples.count
    """
    )
    assert script(code, WORKER=worker.address, STOKER_TOKEN=TOKEN, **env).output() == "done"


def limited(size):
    return ["sh", "-c", f'ulimit -f {size // 512} && exec "$@"', "-"]


def test_a_limit_on_the_size_of_files(script, tmp_path, closing):
    worker = closing(Worker(tmp_path, prefix=limited(1 << 30)))
    run = script(EVERYTHING, limited(1 << 30), WORKER=worker.address, STOKER_TOKEN=TOKEN)
    assert run.output() == "done"
    assert not run.stderr


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_kept_beyond_that_limit_are_an_error_that_names_it(script, workers):
    code = f"""
        kept, source = [], sources.Indexed(200, lambda index: np.full(4 << 20, index, np.uint8))
        try:
            with stoker.Loader(source, workers={workers}) as loader:
                for batch in loader:
                    kept.append(batch)
        except stoker.StokerError as error:
            assert [batch[0, -1] for batch in kept] == list(range(len(kept))) and kept
            print(error)
    """
    assert "ulimit -f" in script(code, limited(256 << 20)).output()


STARVING = """
    import logging, time
    from stoker.reporting import bottleneck
    bottleneck._STARVED_SECONDS = 0.1
    logging.basicConfig(stream=sys.stdout)
    {prepare}
    with stoker.Loader(sources.Indexed(150, delay=0.01), workers=1) as loader:
        list(loader)
"""


@pytest.mark.skipif(machine.usable_cores() < 2, reason="it needs two cores")
@pytest.mark.parametrize(
    ("prepare", "advice"),
    [
        (
            "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
            "the affinity mask allows this process 1 of",
        ),
        (
            "stoker.reporting.counters.machine._quota = lambda root: 0.5",
            "the cgroup's CPU quota allows 0.5 of",
        ),
        ("", "add executors"),
    ],
    ids=["mask", "quota", "neither"],
)
@pytest.mark.long_after_first
def test_a_starved_trainer_hears_what_limits_its_cores(script, prepare, advice):
    (line,) = script(STARVING.format(prepare=prepare)).output().splitlines()
    assert advice in line
    assert ("add executors" in line) == (not prepare)


class TestWithoutTheCompiledLoops:
    @pytest.fixture
    def env(self, tmp_path):
        return customised(tmp_path, NO_COMPILER)

    def test_the_version_says_so(self, env):
        def lines(env):
            return subprocess.check_output(
                [*STOKER, "--version"], env=os.environ | env, text=True
            ).splitlines()

        number, loops = lines(env)
        assert number == stoker.__version__
        assert loops.startswith("loops not compiled") and "C compiler" in loops
        has_loops = not subprocess.run([sys.executable, "-c", "import stoker_worker._rows"]).returncode
        assert (lines({})[1] == "loops compiled") == has_loops

    def test_connect_says_so_of_each_worker(self, env, tmp_path, closing):
        worker = closing(Worker(tmp_path, env=env))
        command = [*STOKER, "connect", worker.address]
        assert "loops not compiled" in subprocess.check_output(
            command, env=os.environ | {"STOKER_TOKEN": TOKEN}, text=True
        )

    @pytest.mark.parametrize("place", ["embedded", "inline", "worker"])
    @pytest.mark.long_after_first
    def test_only_a_loader_that_they_slow_down_says_so_and_once(self, script, env, tmp_path, closing, place):
        if place == "worker":  # the trainer's own loops are beside the point
            env = {"STOKER_ADDRESS": closing(Worker(tmp_path, env=env)).address, "STOKER_TOKEN": TOKEN}
        workers = 0 if place == "inline" else None
        code = f"""
            import logging
            logging.basicConfig(stream=sys.stdout)
            for name, source in ("tiny", range(50_000)), ("slow", sources.Indexed(20, delay=0.001)):
                with stoker.Loader(source, 500, name=name, workers={workers}) as loader:
                    list(loader), list(loader)
        """
        (line,) = script(code, **env).output().splitlines()
        assert "loader 'tiny'" in line and "loops are not compiled" in line
