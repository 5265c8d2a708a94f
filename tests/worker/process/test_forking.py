"""The traps of forking, which are Stoker's to remove."""

import gc
import logging
import math
import os
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from coordination import PATIENCE, wait_until
from oracle import flat
from processes import descriptors
from sources import SLOW, Indexed, pid

import stoker

CORES = len(os.sched_getaffinity(0))


@pytest.fixture
def records(tmp_path):
    path = tmp_path / "records"
    path.write_bytes(bytes(range(256)))
    return path


def seeking_source(file, journal):
    """Two samples that both seek before either reads."""

    def sample(index):
        file.seek(100 + 50 * index)
        journal.meet("sought", 2)
        return file.read(1)[0]

    return Indexed(2, sample)


@pytest.mark.parametrize("deleted", [False, True])
def test_executors_do_not_share_the_offset_of_the_trainers_file(load, journal, records, deleted):
    with records.open("rb", buffering=0) as file:
        file.seek(7)
        if deleted:
            records.unlink()
        assert flat(load(seeking_source(file, journal), 2)) == [100, 150]
        assert file.tell() == 7


def test_executors_do_not_share_the_offset_of_a_file_from_set_up(load, journal, records):
    source = stoker.Factory(lambda: seeking_source(records.open("rb", buffering=0), journal))
    assert flat(load(source, 2)) == [100, 150]


def test_a_reopened_file_is_where_it_was_at_construction(load, journal, records):
    with records.open("rb", buffering=0) as file:
        file.seek(7)
        loader = load(Indexed(2, lambda _: file.tell()), 2)
        file.seek(99)
        assert flat(loader) == [7, 7]


def test_a_file_open_for_appending_still_takes_writes(load, tmp_path):
    with (tmp_path / "log").open("ab", buffering=0) as log:
        assert flat(load(Indexed(4, lambda _: log.write(b"x")), 2, sampler=range(4))) == [1] * 4
    assert (tmp_path / "log").read_bytes() == b"xxxx"


def with_thread():
    pool = ThreadPoolExecutor(1)
    owner = pool.submit(os.getpid).result()
    return Indexed(8, lambda _: pool.submit(os.getpid).result(PATIENCE) == owner, SLOW)


def with_socket():
    ends, owner = socket.socketpair(), os.getpid()
    return Indexed(8, lambda _: ends[0].send(b"x") == len(ends[1].recv(1)) and os.getpid() == owner, SLOW)


@pytest.mark.parametrize(("build", "word"), [(with_thread, "thread"), (with_socket, "socket")])
def test_set_up_that_cannot_be_forked_runs_in_each_executor_and_says_so(load, caplog, build, word):
    caplog.set_level(logging.INFO, "stoker")
    assert flat(load(stoker.Factory(build), 4)) == [True] * 8
    assert word in caplog.text


@pytest.mark.parametrize("held", ["thread", "socket", "nothing"])
def test_a_trainers_source_that_holds_a_thread_or_socket_gets_a_warning(load, caplog, held):
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            source = Indexed(4)
            source.client = {"thread": thread, "socket": connection}.get(held)
            assert flat(load(source, 2)) == [0, 1, 2, 3]
    finally:
        done.set()
        thread.join()
    assert ("worker_init" in caplog.text) == (held != "nothing")


def test_executors_that_dirty_too_much_are_replaced_but_not_one_with_a_stream(load, monkeypatch):
    monkeypatch.setenv("STOKER_EXECUTOR_MEMORY", str(16 << 20))
    paths = [f"{i:0200}" for i in range(150_000)]  # 40 MB, which reference counts dirty when it is read

    def sample(index):
        return index, os.getpid(), sum(1 for _ in paths)

    streamed = load(lambda: (yield from map(sample, range(10**9))), None, workers=1)
    indexed = load(Indexed(10**9, sample), None, workers=1)
    stream_pids, indexed_pids = set(), set()
    deadline = time.monotonic() + PATIENCE
    for step, (first, second) in enumerate(zip(streamed, indexed, strict=True)):
        assert first[0] == second[0] == step
        assert time.monotonic() < deadline, "the executor was not replaced"
        stream_pids.add(first[1])
        indexed_pids.add(second[1])
        if len(indexed_pids) == 3:
            break
    assert len(stream_pids) == 1
    assert indexed.stats()["restarts"] == 0


def test_memory_that_the_callback_has_freed_is_not_growth(load, monkeypatch):
    monkeypatch.setenv("STOKER_EXECUTOR_MEMORY", str(32 << 20))

    def sample(index):
        scratch = [b"x" * (16 << 20) for _ in range(5)]
        time.sleep(0.05)
        return os.getpid(), len(scratch)

    assert len({pid for pid, _ in load(Indexed(30, sample), None, workers=1)}) == 1


def test_set_ups_objects_are_frozen_and_the_collector_still_runs(load):
    def build():
        made_in_set_up = [[]]
        return Indexed(
            1, lambda _: (any(each is made_in_set_up for each in gc.get_objects()), gc.isenabled())
        )

    assert list(load(stoker.Factory(build), None)) == [(False, True)]


@pytest.mark.parametrize("chosen", [None, "env", "environment"])
@pytest.mark.long_after_first
def test_native_pools_get_one_thread_unless_the_user_chose(load, monkeypatch, start, chosen):
    if chosen and CORES < 2:
        pytest.skip("OpenBLAS starts no more threads than there are cores")

    def pool_sizes(_):
        np.ones((64, 64)) @ np.ones((64, 64))
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}

    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    if chosen == "environment":
        monkeypatch.setenv("OMP_NUM_THREADS", "2")
    env = {"OMP_NUM_THREADS": "2"} if chosen == "env" else None
    before = pool_sizes(None)
    assert list(load(Indexed(1, pool_sizes), None, start=start, env=env)) == [{2 if chosen else 1}]
    assert pool_sizes(None) == before


def test_the_default_pool_follows_the_affinity_mask(script):
    run = script("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with stoker.Loader(sources.Indexed(16, sources.pid, sources.SLOW), 4) as loader:
            print(loader.stats()["workers"], len(set(np.concatenate(list(loader)))))
    """)
    assert run.output() == "1 1"


@pytest.mark.parametrize("ranks", [2, 1000])
def test_the_default_pool_is_this_ranks_share(load, monkeypatch, ranks):
    alone = load(Indexed(1), workers=None).stats()["workers"]
    assert 1 <= alone <= CORES
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert load(Indexed(1), workers=None).stats()["workers"] == max(1, alone // ranks)


def test_workers_outlive_the_thread_that_built_the_loader(load, start):
    def build():
        loader = load(Indexed(200), 4, start=start, prefetch=2)
        loader.block_till_ready_async_prefetch()
        return loader, threading.get_native_id()

    with ThreadPoolExecutor(1) as pool:
        loader, thread = pool.submit(build).result()
    wait_until(lambda: not os.path.exists(f"/proc/self/task/{thread}"), "the thread to end")
    assert flat(loader) == list(range(200))
    assert loader.stats()["restarts"] == 0


def test_executors_hold_no_descriptor_of_other_loaders_or_executors(load):
    def held(workers):
        executors = set(flat(load(Indexed(16, pid, SLOW), 8, workers=workers, steps=2)))
        # An executor that is at work opens its own files in /proc now and then, to see how it has grown.
        return max(
            sum(
                not ("memfd:" in target or target.startswith(f"/proc/{each}/"))
                for _, target in descriptors(each)
            )
            for each in executors
        )

    alone = held(1)
    assert [held(4), held(4), held(1)] == [alone] * 3


def test_a_spawned_loader_does_not_keep_the_trainers_pipe_open(load):
    reader, writer = os.pipe()
    os.set_inheritable(writer, True)
    loader = load(Indexed(8), start="spawn", steps=math.inf)
    next(iter(loader))
    os.close(writer)
    at_end = select.select([reader], [], [], 5)[0]
    os.close(reader)
    assert at_end


def test_forks_do_not_repeat_the_trainers_output_or_exit_handlers(script, journal):
    run = script("""
        import atexit
        atexit.register(journal.note, "exit handler")
        print("still in the buffer")

        def sample(index):
            print("sample", flush=True)

        with stoker.Loader(sources.Indexed(1, sample), sampler=[0], workers=2) as loader:
            list(loader)
    """)
    assert sorted(run.output().splitlines()) == ["sample", "still in the buffer"]
    assert journal.values("exit handler") == [run.process.pid]


def test_executors_do_not_run_the_trainers_signal_handlers(script, journal):
    run = script("""
        import signal
        signal.signal(signal.SIGTERM, lambda *_: journal.note("checkpoint"))

        def sample(index):
            if journal.first_time("signal"):
                signal.raise_signal(signal.SIGTERM)
            return index

        print(*np.concatenate(list(stoker.Loader(sources.Indexed(4, sample), 2, workers=2))))
    """)
    assert run.output() == "0 1 2 3"
    assert journal.count("checkpoint") == 0


@pytest.mark.parametrize(("asked", "nicer"), [(None, 5), ("0", 0), ("7", 7)])
@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.long_after_first
def test_executors_give_way_to_the_trainer(load, start, asked, nicer):
    own, env = os.nice(0), {} if asked is None else {"STOKER_NICE": asked}
    assert list(load(Indexed(1, lambda _: os.nice(0)), None, start=start, env=env)) == [min(19, own + nicer)]
    assert os.nice(0) == own


def test_a_session_that_linux_will_not_lower_yet_is_lowered_later(load, monkeypatch):
    class Session:
        niceness, writes = "0", 0

        def read_text(self):
            return f"/autogroup-1 nice {self.niceness}\n"

        def write_text(self, text):
            self.writes += 1
            if self.writes == 1:
                raise BlockingIOError
            self.niceness = text

    monkeypatch.setattr("stoker_worker.process.priority._SESSION", session := Session())
    source = Indexed(8, lambda _: (session.niceness, session.writes))
    assert list(load(source, None, start="fork", workers=1, prefetch=1))[-1] == ("5", 2)


def test_a_niceness_that_is_no_number_is_refused(load, monkeypatch):
    monkeypatch.setenv("STOKER_NICE", "-1")
    with pytest.raises(stoker.SourceError, match="STOKER_NICE must be a number from 0 to 19, not '-1'"):
        list(load(Indexed(1)))
