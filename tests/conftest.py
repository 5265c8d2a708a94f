import contextlib
import functools
import gc
import os
import signal

import processes
import pytest
from coordination import PATIENCE, Journal, wait_until
from workers import TOKEN, address_of, long_lived

import stoker

pytest.register_assert_rewrite("oracle")

FAILED = pytest.StashKey[bool]()
SETTINGS = (
    *("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("STOKER_ADDRESS", "STOKER_EXECUTOR_MEMORY", "STOKER_TOKEN", "STOKER_TOKEN_FILE"),
    *("STOKER_TRANSPORT", "STOKER_DATA_THREADS"),
)
TRANSPORTS = ("embedded", "ipc", "tcp")
# What `--ucx` sets, for trainers and workers alike. Left alone, UCX would listen on every interface.
OVER_UCX = {"STOKER_TRANSPORT": "ucx", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
# They are about what a job is, which only the control connection hears of.
NOT_OF_THE_TRANSPORT = ("test_shipping.py", "test_staleness.py", "test_warm_jobs.py")


def pytest_addoption(parser):
    parser.addoption("--ucx", action="store_true", help="run only the transport suite, with tcp:// over UCX")


def pytest_configure(config):
    config.addinivalue_line("markers", "ucx: needs UCX, and so runs only under --ucx")
    config.addinivalue_line("markers", "not_ucx: is about ZeroMQ's data connection")
    config.addinivalue_line("markers", "everywhere: run embedded, over ipc:// and over tcp://")


def pytest_sessionstart(session):
    processes.adopt_orphans()
    for name in SETTINGS:
        os.environ.pop(name, None)
    if session.config.getoption("ucx"):
        os.environ.update(OVER_UCX)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("everywhere"):
        metafunc.parametrize("transport", TRANSPORTS)


def pytest_collection_modifyitems(config, items):
    def embedded_only(params):
        """A case that is about running inline, or about how embedded workers start."""
        return params.get("workers") == 0 or params.get("start") == "spawn"

    def in_this_run(item, params):
        if not config.getoption("ucx"):
            return not item.get_closest_marker("ucx")
        if item.get_closest_marker("not_ucx") or "ipc" in [v for v in params.values() if isinstance(v, str)]:
            return False
        in_cluster = item.path.parent.name == "cluster" and item.path.name not in NOT_OF_THE_TRANSPORT
        return in_cluster or params.get("transport") == "tcp"

    cases = ((item, item.callspec.params if hasattr(item, "callspec") else {}) for item in items)
    items[:] = [
        item
        for item, params in cases
        if (params.get("transport", "embedded") == "embedded" or not embedded_only(params))
        and in_this_run(item, params)
    ]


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
def closing():
    """Enter a context until the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture(scope="session")
def shared_address(tmp_path_factory):
    """The address of one `ipc://` worker or of two `tcp://` ones, which start when first asked for."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def address(transport):
            folder = tmp_path_factory.mktemp(transport)
            workers = [
                stack.enter_context(long_lived(folder, "--idle-seconds", 3, listen=transport, executors=size))
                for size in {"ipc": [4], "tcp": [2, 2]}[transport]
            ]
            return address_of(*workers)

        yield address


@pytest.fixture
def transport():
    """Where `load` runs its loaders. The `everywhere` mark puts each of `TRANSPORTS` in its place."""
    return "embedded"


@pytest.fixture
def load(closing, transport, shared_address):
    """`stoker.Loader`, with two workers unless told otherwise, closed when the test ends.

    Over another transport, the shared workers take the place of any number of workers but 0, which is inline.
    """
    cluster = None
    if transport != "embedded":
        cluster = closing(stoker.connect(shared_address(transport), token=TOKEN, timeout=PATIENCE))

    def build(*args, workers=2, **kwargs):
        place = {"cluster": cluster} if workers and cluster is not None else {"workers": workers}
        return closing(stoker.Loader(*args, **place, **kwargs))

    return build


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
    """Start a `processes.Script` from its code, a command to run it under, and extra variables."""
    started = []

    def launch(code, prefix=(), **env):
        started.append(processes.Script(tmp_path / f"train_{len(started)}.py", code, env, prefix))
        return started[-1]

    yield launch
    for each in started:
        each.kill()
