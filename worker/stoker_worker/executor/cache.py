"""A job's cache: one `memfd` that all its executors read and add to. Nothing is ever taken out.

    | header | buckets | entry | entry | ...

A bucket has the offset of the first entry of a chain. An entry is written in space that only its writer
knows of, and then linked in by one store of a word. So readers take no lock and never see half an entry.
Writers take a record lock, which the kernel gives up when they die.
"""

import contextlib
import fcntl
import os
import struct
import time
from collections.abc import Iterator

import numpy as np

from stoker_protocol.arrays import Array
from stoker_protocol.messages.tasks import ALIGNMENT, aligned
from stoker_protocol.ring import memfd
from stoker_protocol.ring.memfd import PAGE, write_at
from stoker_worker.process.cache_header import FIRST_BUCKET, FREE, HALTED, WORD

_ENTRY = struct.Struct("<qq16s")  # the next entry of the chain, the bytes that follow, and the name
_HEAD = aligned(_ENTRY.size)
_BYTES_A_BUCKET = 1024  # at least, so that the buckets take under 1% of the memory
_ENOUGH_BUCKETS = 1 << 20  # for a short source, whose sampler may have far more keys than it has items
# A writer holds the lock for microseconds, unless it is stopped. A sample is not worth waiting for that.
_LOCK_TRIES, _LOCK_PAUSE = 1000, 0.0001
_LINKING, _WRITING = range(2)  # the bytes that stand for the two locks
_WORTH_MAPPING = 64 << 10
_WORTH_BORROWING = 4 << 20  # half a megabyte is as cheap to copy as to map


def blank(size: int) -> Array:
    """Aligned as an entry is, since some libraries' rounding depends on where their input lies."""
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.__array_interface__["data"][0] % ALIGNMENT
    return memory[start : start + size]


class Cache:
    """Takes over `fd`, whose size is the most that the worker allows. All its users pass the same numbers."""

    def __init__(self, fd: int, memory: int | None, length: int | None) -> None:
        room = os.fstat(fd).st_size
        self._fd = fd
        self._limit = min(room, memory or room // 3) // PAGE * PAGE
        self._buckets = max(
            1, min(self._limit // _BYTES_A_BUCKET, max(length or self._limit, _ENOUGH_BUCKETS))
        )
        self._start = aligned(WORD.size * (FIRST_BUCKET + self._buckets))
        self._words = memfd.map_file(fd, self._start).cast("q") if self._limit else None

    def get(self, name: bytes) -> Array | None:
        """It is the caller's to change. A large one is copied on write, so a crop reads only its part."""
        offset, size = self._find(name)
        if not offset:
            return None
        if size >= _WORTH_BORROWING:
            start = offset % PAGE + _HEAD
            with contextlib.suppress(OSError):  # as when the callback keeps tens of thousands of them
                view = memfd.map_file(self._fd, start + size, offset - offset % PAGE, private=True)
                return np.frombuffer(view, np.uint8, size, start)
        memory, read = blank(size), 0
        while read < size:
            read += os.preadv(self._fd, [memory.data[read:]], offset + _HEAD + read)
        return memory

    def put(self, name: bytes, memory: Array) -> None:
        """Does nothing if there is no room. A writer that dies leaves its space unused."""
        words, size = self._words, _HEAD + aligned(len(memory))
        if words is None or words[HALTED] or max(words[FREE], self._start) + size > self._limit:
            return
        with contextlib.suppress(OSError):  # the lock's holder is stopped, or the machine is out of memory
            with self._locked():
                offset = max(words[FREE], self._start)
                if offset + size > self._limit or self._find(name)[0]:
                    return
                words[FREE] = offset + size
            bucket = self._bucket(name)
            self._write(memory.data, offset + _HEAD)
            while True:
                following = words[bucket]
                write_at(self._fd, _ENTRY.pack(following, len(memory), name), offset)
                with self._locked():
                    if words[bucket] == following:
                        words[bucket] = offset
                        return

    def close(self) -> None:
        fd, self._fd, self._words = self._fd, -1, None
        if fd >= 0:
            os.close(fd)

    def _bucket(self, name: bytes) -> int:
        return FIRST_BUCKET + int.from_bytes(name[: WORD.size], "little") % self._buckets

    def _find(self, name: bytes) -> tuple[int, int]:
        offset = 0 if self._words is None else self._words[self._bucket(name)]
        while offset:
            following, size, found = _ENTRY.unpack(os.pread(self._fd, _ENTRY.size, offset))
            if found == name:
                return offset, size
            offset = following
        return 0, 0

    def _write(self, data: memoryview, offset: int) -> None:
        """A write costs half of what a mapping does, but the kernel runs one at a time for each file."""
        if len(data) < _WORTH_MAPPING:
            write_at(self._fd, data, offset)
        elif self._try_lock(_WRITING):
            try:
                write_at(self._fd, data, offset)
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, _WRITING)
        else:
            start = offset % PAGE
            view = memfd.map_file(self._fd, start + len(data), offset - start)
            memfd.populate(view)
            view[start:] = data

    def _try_lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        for _ in range(_LOCK_TRIES):
            if self._try_lock(_LINKING):
                break
            time.sleep(_LOCK_PAUSE)
        else:
            raise TimeoutError
        try:
            yield
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, _LINKING)
