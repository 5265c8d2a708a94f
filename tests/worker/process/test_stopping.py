"""However a loader ends, nothing is lost or left: no lock, no record, no batch and no process."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import processes
import pytest
from coordination import hang, wait_until
from oracle import flat
from sources import Indexed
from workers import TOKEN, Worker

import stoker


def test_executors_finish_their_sample_and_begin_no_other(load, journal, start):
    def sample(index):
        journal.note("began", index)
        journal.wait("closing")
        time.sleep(0.1)
        journal.note("ended", index)

    loader = load(Indexed(10**6, sample), 1000, start=start)
    loader.start_async_prefetch()
    journal.wait("began", 2)
    journal.note("closing")
    loader.close()
    assert sorted(journal.wait("ended", 2)) == sorted(journal.values("began"))


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "beside a loader of the same job"])
def test_a_sample_that_takes_too_long_is_left_through_its_finally(load, journal, shared):
    def sample(index):
        try:
            journal.note("began")
            hang()
        finally:
            journal.note("left")

    loaders = [load(Indexed(1, sample), key="one", workers=1) for _ in range(1 + shared)]
    loaders[0].start_async_prefetch()
    journal.wait("began")
    loaders[0].close()
    assert journal.wait("left") == journal.values("began")[:1]


def test_no_shared_lock_stays_held_and_an_executor_that_retires_empties_its_queue(script):
    code = """
        import multiprocessing, time
        counter, queue, kept = multiprocessing.Value("q"), multiprocessing.Queue(), []

        def count(index):
            counter.get_lock().acquire()
            time.sleep(0.002)
            counter.get_lock().release()

        for _ in range(4):
            with stoker.Loader(sources.Indexed(10**6, count), 64, workers=2) as loader:
                next(iter(loader))
            assert counter.get_lock().acquire(block=False)
            counter.get_lock().release()

        def grow(index):
            kept.append(b"x" * (4 << 20))
            time.sleep(0.02)
            queue.put(index)
            return os.getpid()

        with stoker.Loader(sources.Indexed(40, grow), None, workers=1) as loader:
            assert len(set(loader)) > 1
        assert sorted(queue.get(timeout=5) for _ in range(40)) == list(range(40))
    """
    script(code, STOKER_EXECUTOR_MEMORY=str(16 << 20)).output()


SIGNALLED = """
    import signal, psutil
    def handle(*names):
        for name in names:
            signal.signal(signal.Signals[name], lambda number, _: journal.note("handled", number))
    handle("SIGTERM", "SIGXCPU", "SIGRTMIN")
    signal.signal(signal.SIGQUIT, signal.SIG_IGN)
    with stoker.Loader(sources.Indexed(80, delay=0.005), 4, workers=2, start={start!r}, prefetch=2) as loader:
        handle("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT")  # as Lightning does, after the loader was made
        def signal_all():
            for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
                for name in "TERM XCPU RTMIN QUIT USR1 USR2 HUP INT".split():
                    try:
                        process.send_signal(signal.Signals["SIG" + name])
                    except psutil.NoSuchProcess:
                        pass
        signal_all()  # while they start
        batches = iter(loader)
        first = next(batches)
        signal_all()
        assert np.concatenate([first, *batches]).tolist() == list(range(80))
        print(loader.stats()["restarts"])
"""


def test_signals_to_every_process_of_the_job_are_for_the_trainer_alone(script, journal, start):
    run = script(SIGNALLED.format(start=start))
    assert run.output() == "0" and not run.stderr
    assert journal.count("handled") == 2 * 7


def test_an_executor_survives_many_signals_that_come_at_once(script):
    run = script("""
        import signal
        numbers = [*range(signal.SIGRTMIN + 10, signal.SIGRTMAX), signal.SIGUSR1, signal.SIGUSR2]
        for number in numbers:
            signal.signal(number, lambda *_: None)

        def signalled(_):
            signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            for number in numbers:
                signal.raise_signal(number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
            return 1

        print(*stoker.Loader(stoker.Map([0], signalled), None, workers=1))
    """)
    assert run.output() == "1"


def test_the_users_own_children_can_be_terminated_and_a_samples_alarm_goes_off(script):
    run = script("""
        import multiprocessing, signal

        def terminated(_=None):
            child = multiprocessing.get_context("fork").Process(target=coordination.hang)
            child.start(), child.terminate(), child.join()
            return child.exitcode

        def timed(_):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                coordination.hang()
            except ZeroDivisionError:
                return 1

        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        in_samples = [stoker.Map([0], function) for function in (terminated, timed)]
        for source in stoker.Factory(lambda: [terminated()]), *in_samples:
            print(*stoker.Loader(source, None, workers=1))
    """)
    assert run.output().split() == ["-15", "-15", "1"]


def test_a_worker_passes_over_the_signals_that_announce_a_jobs_end(closing, tmp_path):
    worker = closing(Worker(tmp_path))
    cluster = closing(stoker.connect(worker.address, token=TOKEN))
    batches = iter(closing(stoker.Loader(range(100), 10, cluster=cluster, prefetch=1)))
    next(batches)
    family = worker.family()
    for pid, number in itertools.product(family, (signal.SIGUSR1, signal.SIGUSR2)):
        os.kill(pid, number)
    assert flat(batches) == list(range(10, 100))
    assert all(map(processes.alive, family)) and not worker.events("draining")


@pytest.mark.own_receiver
def test_ctrl_c_inside_close_waits_for_it(load, journal):
    loader = load(Indexed(1, lambda _: journal.note("began") or hang()), workers=1)
    loader.start_async_prefetch()
    journal.wait("began")

    def interrupt():
        wait_until(lambda: signal.getsignal(signal.SIGINT) is not signal.default_int_handler, "close()")
        os.kill(os.getpid(), signal.SIGINT)

    thread = threading.Thread(target=interrupt)
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        loader.close()
    thread.join()
    assert not processes.descendants()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@contextlib.contextmanager
def interrupted_at(count):
    """Ctrl-C strikes before the nth line that Stoker's reader or loader runs."""
    lines = itertools.count()
    files = ("stoker/loader.py", "reading/reader.py", "reading/progress.py", "reporting/counters.py")

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(files):
            return None
        # No signal can come between a `with` block's last line and the call that releases its lock.
        if event == "line" and next(lines) >= count and "with " not in source_of(frame):
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def source_of(frame):
    with open(frame.f_code.co_filename) as file:
        return file.readlines()[frame.f_lineno - 1]


@pytest.mark.parametrize(
    "source",
    [
        lambda: range(10**4),
        lambda: stoker.Map(iter(range(10**4)), int),
        lambda: lambda: (yield from range(10**4)),
    ],
    ids=["indexed", "one-shot keys", "stream"],
)
def test_ctrl_c_at_any_line_of_next_loses_no_batch(load, source):
    loader = load(source(), 2)
    batches, taken, count = iter(loader), [], 0
    for count in itertools.count():
        taken.append(next(batches))
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(count):
            taken.append(next(batches))
            break
    assert count > 30
    assert np.concatenate(taken).tolist() == list(range(2 * len(taken)))
    assert loader.stats()["batches"] == loader.state_dict()["step"] == len(taken)


def test_a_batch_that_outlasts_stokers_modules_goes_in_silence(script):
    run = script("""
        import stoker.outputs.leases
        with stoker.Loader(sources.Indexed(4, lambda _: np.zeros(100_000)), workers=1) as loader:
            sys.kept = [next(iter(loader)), stoker.outputs.leases, os]  # sys is cleared last
    """)
    run.output()
    assert not run.stderr
