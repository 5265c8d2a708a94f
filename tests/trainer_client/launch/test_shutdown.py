"""Promise 6, second half: however the trainer ends, nothing outlives it. And Ctrl-C always works."""

import gc
import os
import signal
import time

import pytest
from coordination import hang, wait_until
from oracle import flat
from processes import descendants, receivers, wait_for_exit
from sources import Indexed, pid

import stoker

pytestmark = pytest.mark.own_receiver

PROMPTLY = 5.0  # seconds; the aim is one, on a machine that is not busy

STUCK_IN = {
    "callback": "stoker.Loader(sources.Indexed(8, stick), workers=2)",
    "native code": "stoker.Loader(sources.Indexed(8, stick_holding_the_gil), workers=2)",
    "set-up": "stoker.Loader(stoker.Factory(stick_holding_the_gil), workers=2)",
    "spawned set-up": "stoker.Loader(stoker.Factory(stick), workers=2, start='spawn')",
    "pickling": "stoker.Loader(StuckWhenPickled(8), workers=2, start='spawn')",
    "worker_init": "stoker.Loader(sources.Indexed(8), workers=2, worker_init=stick)",
}
STICKING = """
import ctypes, signal
signal.signal(signal.SIGINT, signal.default_int_handler)

def stick(*_):
    journal.note("stuck")
    coordination.hang()

def stick_holding_the_gil(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    journal.note("stuck")
    while True:
        ctypes.PyDLL(None).sleep(600)

class StuckWhenPickled(sources.Indexed):
    __getstate__ = stick
"""


def assert_ends_promptly(run, returncode):
    assert run.wait(PROMPTLY) == returncode, run.stderr
    wait_for_exit(descendants(), PROMPTLY)


@pytest.mark.parametrize(
    ("ending", "returncode"),
    [
        ("break", 0),
        ("sys.exit(3)", 3),
        ("os._exit(4)", 4),
        ("raise RuntimeError('loss is nan')", 1),
        ("os.kill(os.getpid(), 15)", -signal.SIGTERM),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL),
    ],
    ids=["break", "exit", "_exit", "exception", "SIGTERM", "SIGKILL"],
)
@pytest.mark.long_after_first
def test_a_trainer_that_never_closes_its_loader_leaves_nothing(script, journal, start, ending, returncode):
    run = script(f"""
        loader = stoker.Loader(sources.Indexed(10**6, sources.row, 0.001), 4, workers=2, start={start!r})
        for batch in loader:
            journal.note("ending")
            {ending}
    """)
    journal.wait("ending")
    assert_ends_promptly(run, returncode)
    if returncode == 1:
        assert run.stderr.count("Traceback") == 1
    else:
        assert run.stderr == ""


@pytest.mark.parametrize("ending", ["Ctrl-C", "SIGKILL"])
@pytest.mark.parametrize("place", STUCK_IN)
@pytest.mark.long_after_first
def test_a_trainer_waiting_for_stuck_workers_can_be_ended(script, journal, place, ending):
    run = script(f"{STICKING}\nloader = {STUCK_IN[place]}\njournal.note('built')\nnext(iter(loader))")
    journal.wait("stuck")
    journal.wait("built")
    if ending == "SIGKILL":
        run.process.kill()
        assert_ends_promptly(run, -signal.SIGKILL)
    else:
        os.killpg(run.process.pid, signal.SIGINT)  # as a terminal sends it
        assert_ends_promptly(run, -signal.SIGINT)
        assert run.stderr.count("Traceback") == 1, run.stderr


def test_a_loader_goes_on_after_a_ctrl_c_that_the_trainer_handles(script, journal, start):
    run = script(f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def sample(index):
            if index == 4:
                journal.wait("handled")
            return index

        with stoker.Loader(sources.Indexed(8, sample), 2, workers=2, start={start!r}) as loader:
            batches = iter(loader)
            seen = [next(batches), next(batches)]
            try:
                journal.note("waiting")
                next(batches)
            except KeyboardInterrupt:
                journal.note("handled")
            print(*np.concatenate(seen + list(batches)), "restarts", loader.stats()["restarts"])
    """)
    journal.wait("waiting")
    os.killpg(run.process.pid, signal.SIGINT)
    assert run.output() == "0 1 2 3 4 5 6 7 restarts 0"


def test_killing_a_trainer_ends_its_workers_though_its_own_child_lives_on(script, journal):
    run = script("""
        loader = stoker.Loader(sources.Indexed(1000), 4, workers=2)
        next(iter(loader))
        if not os.fork():
            journal.note("child")
            journal.wait("released")
            os._exit(0)
        coordination.hang()
    """)
    (child,) = journal.wait("child")
    run.kill()
    wait_until(lambda: descendants() == {child}, "all but the trainer's own child to end", PROMPTLY)
    journal.note("released")


def test_a_forked_child_that_exits_does_not_close_the_parents_loader(script):
    run = script("""
        loader = stoker.Loader(sources.Indexed(200), 4, workers=2)
        batches = iter(loader)
        first = next(batches)
        if not (child := os.fork()):
            sys.exit()
        os.waitpid(child, 0)
        print(np.concatenate([first, *batches]).tolist() == list(range(200)))
    """)
    assert run.output() == "True"


def test_closed_loaders_leave_no_zombie_and_no_thread(script):
    run = script("""
        import psutil, threading
        for start in ("fork", "spawn", "fork"):
            with stoker.Loader(sources.Indexed(8), 4, workers=2, start=start) as loader:
                list(loader)
        coordination.wait_until(lambda: not psutil.Process().children(), "children to be reaped", 5)
        coordination.wait_until(lambda: threading.active_count() == 1, "threads to end", 5)
        print("clean")
    """)
    assert run.output() == "clean"


@pytest.mark.parametrize("place", ["callback", "set-up"])
def test_close_does_not_wait_for_stuck_workers(load, journal, place):
    def stick(*_):
        journal.note("stuck")
        hang()

    loader = load(Indexed(8, stick) if place == "callback" else stoker.Factory(stick))
    loader.start_async_prefetch()
    journal.wait("stuck")
    began = time.monotonic()
    loader.close()
    wait_for_exit(descendants(), PROMPTLY)
    assert time.monotonic() - began < PROMPTLY


def test_close_straight_after_construction(load, start):
    load(Indexed(8), start=start).close()
    wait_until(lambda: not descendants(), "the workers to end", PROMPTLY)


def test_a_collected_loader_stops_its_workers():
    loader = stoker.Loader(Indexed(1000), 4, workers=2)
    next(iter(loader))
    running = descendants()
    assert running
    del loader
    gc.collect()
    wait_for_exit(running, PROMPTLY)


def test_an_iterator_keeps_its_loader_alive():
    batches = iter(stoker.Loader(Indexed(100), 4, workers=2))
    gc.collect()
    assert flat(batches) == list(range(100))


def test_closing_one_loader_ends_its_workers_and_no_others(load, start):
    first = load(Indexed(40, pid), 4, start=start)
    executors = set(flat(first))
    second = load(Indexed(40), 4, start=start)
    first.close()
    wait_for_exit(executors, PROMPTLY)
    assert flat(second) == list(range(40))
    (receiver,) = receivers()
    second.close()
    wait_for_exit([receiver], PROMPTLY)


@pytest.mark.parametrize(
    "use",
    [
        lambda loader, _: iter(loader),
        lambda _, batches: next(batches),
        lambda loader, _: loader.refresh(),
        lambda loader, _: loader.start_async_prefetch(),
        lambda loader, _: loader.block_till_ready_async_prefetch(),
    ],
    ids=["iter", "next", "refresh", "start", "block"],
)
def test_a_closed_loader_says_so(workers, use):
    with stoker.Loader(Indexed(8), workers=workers) as loader:
        batches = iter(loader)
    loader.close()
    with pytest.raises(stoker.StokerError, match="closed"):
        use(loader, batches)
