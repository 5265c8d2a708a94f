"""The cache's file, with writers that die or stop at the worst moments."""

import contextlib
import os
import signal

import numpy as np
import pytest

from stoker_protocol.determinism.cache_keys import name_of_key
from stoker_protocol.messages.tasks import ALIGNMENT, aligned
from stoker_protocol.ring import memfd
from stoker_worker.executor import cache as module
from stoker_worker.executor.cache import Cache
from stoker_worker.process.cache_header import halt

MEMORY = 256 << 10


@pytest.fixture
def fd():
    return memfd.create("cache", 1 << 30)


@pytest.fixture
def cache(fd, monkeypatch):
    monkeypatch.setattr(module, "_ENOUGH_BUCKETS", 1)
    with contextlib.closing(Cache(fd, MEMORY, 3)) as cache:  # few buckets, and so long chains
        yield cache


def put(cache, key):
    cache.put(name_of_key(key), np.full(1000 + key, key % 251, np.uint8))


def has(cache, key):
    found = cache.get(name_of_key(key))
    assert found is None or found.tolist() == [key % 251] * (1000 + key)
    return found is not None


def in_fork(work):
    if not (pid := os.fork()):
        try:
            work()
        finally:
            os._exit(0)
    return pid


def signalled(moment, signal_number, write):
    """A writer that gets the signal with half of its sample written, or while it holds the lock."""

    def work():
        write_at, find = module.write_at, Cache._find

        def half(fd, data, offset):
            write_at(fd, data[: len(data) // 2], offset)
            os.kill(os.getpid(), signal_number)
            module.write_at = write_at
            write_at(fd, data, offset)

        if moment == "writing":
            module.write_at = half
        else:
            Cache._find = lambda *arguments: os.kill(os.getpid(), signal_number) or find(*arguments)
        write()

    pid = in_fork(work)
    os.waitpid(pid, os.WUNTRACED)
    return pid


def resume(pid):
    os.kill(pid, signal.SIGCONT)
    os.waitpid(pid, 0)


def test_writers_side_by_side_fill_it_and_no_more(cache, fd):
    writers = [in_fork(lambda n=n: [put(cache, key) for key in range(n, 400, 4)]) for n in range(4)]
    for pid in writers:
        os.waitpid(pid, 0)
    kept = sum(ALIGNMENT + aligned(1000 + key) for key in range(400) if has(cache, key))  # with their heads
    assert 0.99 * MEMORY < kept < os.fstat(fd).st_blocks * 512 <= MEMORY


@pytest.mark.parametrize("moment", ["writing", "locked"])
def test_a_killed_writer_leaves_no_entry_and_no_lock(cache, moment):
    put(cache, 0)
    signalled(moment, signal.SIGKILL, lambda: put(cache, 1))
    assert has(cache, 0) and not has(cache, 1)
    put(cache, 1)
    assert has(cache, 1)


def test_a_writer_that_is_stopped_with_the_lock_holds_nobody_up(cache):
    put(cache, 0)
    pid = signalled("locked", signal.SIGSTOP, lambda: put(cache, 1))
    put(cache, 2)
    found = [has(cache, key) for key in range(3)]
    resume(pid)
    assert found == [True, False, False] and has(cache, 1)


def test_a_halted_cache_keeps_what_it_has_and_takes_nothing(cache, fd):
    for key, halted in enumerate([False, True, False]):
        halt(fd, halted)
        put(cache, key)
    assert [has(cache, key) for key in range(3)] == [True, False, True]


def test_far_more_keys_than_the_source_has_items_are_found_in_about_one_read(fd, monkeypatch):
    reads, pread = [], os.pread
    with contextlib.closing(Cache(fd, None, 2)) as cache:
        for key in range(200):
            put(cache, key)
        monkeypatch.setattr(os, "pread", lambda *arguments: reads.append(1) or pread(*arguments))
        assert all(has(cache, key) for key in range(200))
    assert 200 <= len(reads) < 220


def test_large_samples_are_written_side_by_side(cache):
    pid = signalled("writing", signal.SIGSTOP, lambda: put(cache, 70_000))
    put(cache, 80_000)
    found = has(cache, 70_000), has(cache, 80_000)
    resume(pid)
    assert found == (False, True) and has(cache, 70_000) and has(cache, 80_000)
