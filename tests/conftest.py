import contextlib
import functools
import gc
import os
import signal

import leftovers
import processes
import pytest
from coordination import PATIENCE, Journal
from shared_receiver import Keeper
from workers import TOKEN, address_of, long_lived

import stoker

pytest_plugins = ["suites"]
pytest.register_assert_rewrite("oracle")

FAILED = pytest.StashKey[bool]()
# How the names of the variables begin that no test inherits: Stoker's own, and launchers'.
SETTINGS = (
    *(
        "STOKER_ADDRESS",
        "STOKER_TUNNEL",
        "STOKER_EXECUTOR_MEMORY",
        "STOKER_TOKEN",
        "STOKER_TRANSPORT",
        "STOKER_DATA_THREADS",
    ),
    *("STOKER_NODE_", "STOKER_RUN"),
    *("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK"),
    *("SLURM_", "OMPI_", "PMI_", "PMIX_", "MPI_LOCAL"),
)
# Idle native threads sleep at once. Left alone they spin, in each interpreter that imports NumPy or torch.
NO_SPINNING = {"OPENBLAS_THREAD_TIMEOUT": "4", "OMP_WAIT_POLICY": "passive"}
# What `--ucx` sets, for trainers and workers alike. Left alone, UCX would listen on every interface.
OVER_UCX = {"STOKER_TRANSPORT": "ucx", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}


def pytest_configure(config):
    config.addinivalue_line("markers", "own_receiver: its receiver starts with its first loader, and ends")
    for name in [name for name in os.environ if name.startswith(SETTINGS)]:
        del os.environ[name]
    os.environ.update(NO_SPINNING | (OVER_UCX if config.getoption("ucx") else {}))


def pytest_sessionstart():
    processes.adopt_orphans()
    # A shell starts a background job with Ctrl-C ignored, and all that the tests start would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or each search for leaks would walk all of torch


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("STOKER_TESTS_MUST_RUN"):
        report.outcome, report.longrepr = "failed", f"no test may skip here: {report.longrepr}"
    item.stash[FAILED] = report.failed
    return report


@pytest.fixture(scope="session")
def receiver_keeper():
    keeper = Keeper()
    yield keeper
    keeper.let_go()


@pytest.fixture(autouse=True)
def nothing_left_behind(request, receiver_keeper):
    """Fail a test that leaves a process, a descriptor or a mapping of the ring."""
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("own_receiver"):
            receiver_keeper.let_go()
        else:
            patch.setattr("stoker.launch.receiver_handle.acquire", receiver_keeper.acquire)
        before = leftovers.holdings(receiver_keeper)
        yield
    # The traceback of a failed test keeps its batches alive.
    failed = request.node.stash.get(FAILED, False)
    left = leftovers.since(before, receiver_keeper, patience=0 if failed else 5)
    assert failed or not left, f"left behind: {left}"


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
    """Where `load` runs its loaders. The `everywhere` mark puts each transport in its place."""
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
