import contextlib
import gc
import os
import signal

import processes
import pytest
from coordination import Journal, wait_until

import stoker

pytest.register_assert_rewrite("oracle")

FAILED = pytest.StashKey[bool]()
SETTINGS = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "STOKER_ADDRESS", "STOKER_EXECUTOR_MEMORY")


def pytest_sessionstart():
    processes.adopt_orphans()
    for name in SETTINGS:
        os.environ.pop(name, None)


def pytest_collection_finish():
    gc.freeze()  # or each search for leaks would walk all of torch


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("STOKER_TESTS_MUST_RUN"):
        report.outcome, report.longrepr = "failed", f"no test may skip here: {report.longrepr}"
    item.stash[FAILED] = report.failed
    return report


def holdings():
    return {
        *(("process", pid) for pid in processes.descendants()),
        *(("descriptor", entry) for entry in processes.descriptors()),
        *(("mapping", line) for line in processes.mappings()),
    }


@pytest.fixture(autouse=True)
def nothing_left_behind(request):
    """Fail a test that leaves a process, a descriptor or a mapping of the ring."""
    before = holdings()
    yield

    def clean():
        if holdings() <= before:
            return True
        gc.collect()
        return False

    # The traceback of a failed test keeps its batches alive.
    failed = request.node.stash.get(FAILED, False)
    with contextlib.suppress(AssertionError):
        wait_until(clean, "the test's leftovers to go", timeout=0 if failed else 5)
    left = holdings() - before
    commands = {pid: processes.command_line(pid) for kind, pid in left if kind == "process"}
    for pid in commands:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    processes.reap_orphans()
    assert failed or not left, f"left behind: {sorted(left)} {commands}"


@pytest.fixture
def load():
    """`stoker.Loader`, with two workers unless told otherwise, closed when the test ends."""
    with contextlib.ExitStack() as loaders:

        def build(*args, workers=2, **kwargs):
            return loaders.enter_context(stoker.Loader(*args, workers=workers, **kwargs))

        yield build


@pytest.fixture(params=[0, 2], ids=["inline", "workers"])
def workers(request):
    return request.param


@pytest.fixture(params=["fork", "spawn"])
def start(request):
    return request.param


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path)


@pytest.fixture
def script(tmp_path):
    """Start a `processes.Script` from its code and extra environment variables."""
    started = []

    def launch(code, **env):
        started.append(processes.Script(tmp_path / f"train_{len(started)}.py", code, env))
        return started[-1]

    yield launch
    for each in started:
        each.kill()
