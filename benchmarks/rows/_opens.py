"""Tells which files any process opens, by inotify."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.tree import LIBC

IN_OPEN, IN_Q_OVERFLOW, IN_ISDIR = 0x20, 0x4000, 0x40000000
EVENT = struct.Struct("iIII")  # the watch, the mask, a cookie and the length of the name


@contextlib.contextmanager
def watching(folders: Sequence[Path]) -> Iterator[Callable[[], int]]:
    """Gives a function that counts the distinct files in `folders` that were opened so far."""
    opened = set()

    def count() -> int:
        events, at = queue.readall() or b"", 0
        while at < len(events):
            watch, mask, _, length = EVENT.unpack_from(events, at)
            at += EVENT.size + length
            if mask & IN_Q_OVERFLOW:
                raise OverflowError("more files were opened than inotify's queue holds")
            if not mask & IN_ISDIR:
                opened.add((watch, events[at - length : at]))
        return len(opened)

    with open(_checked(LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)), "rb", buffering=0) as queue:
        for folder in folders:
            _checked(LIBC.inotify_add_watch(queue.fileno(), os.fsencode(folder), IN_OPEN))
        yield count


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"inotify: {os.strerror(ctypes.get_errno())}")
    return result
