"""The cache's file, with writers that die or stop at the worst moments."""

import contextlib
import os
import signal

import numpy as np
import pytest

from stoker_protocol import shared_memory
from stoker_protocol.naming import name_of_key
from stoker_worker import cache as module
from stoker_worker.cache import Cache

MEMORY = 256 << 10


@pytest.fixture
def fd():
    return shared_memory.create("cache", 1 << 30)


@pytest.fixture
def cache(fd):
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


def signalled_in_write(number, signal_number, cache):
    """A writer of key 1, whose first write is the sample, and whose second is made under the lock."""

    def work():
        writes, write_at = iter(range(2)), module.write_at

        def half(fd, data, offset):
            if next(writes) == number:
                write_at(fd, data[: len(data) // 2], offset)
                os.kill(os.getpid(), signal_number)
            write_at(fd, data, offset)

        module.write_at = half
        put(cache, 1)

    pid = in_fork(work)
    os.waitpid(pid, os.WUNTRACED)
    return pid


def test_writers_side_by_side_fill_it_and_no_more(cache, fd):
    writers = [in_fork(lambda n=n: [put(cache, key) for key in range(n, 400, 4)]) for n in range(4)]
    for pid in writers:
        os.waitpid(pid, 0)
    kept = sum(1000 + key for key in range(400) if has(cache, key))
    assert 0.95 * MEMORY < kept < os.fstat(fd).st_blocks * 512 <= MEMORY


@pytest.mark.parametrize("write", [0, 1])
def test_a_killed_writer_leaves_no_entry_and_no_lock(cache, write):
    put(cache, 0)
    signalled_in_write(write, signal.SIGKILL, cache)
    assert has(cache, 0) and not has(cache, 1)
    put(cache, 1)
    assert has(cache, 1)


def test_a_stopped_writer_holds_nobody_up(cache):
    put(cache, 0)
    pid = signalled_in_write(1, signal.SIGSTOP, cache)
    put(cache, 2)
    found = [has(cache, key) for key in range(3)]
    os.kill(pid, signal.SIGCONT)
    os.waitpid(pid, 0)
    assert found == [True, False, False] and has(cache, 1)
