"""Finds the threads and sockets that a fork would break."""

import concurrent.futures
import contextlib
import io
import os
import socket
import stat
import threading
from typing import Any

from stoker_protocol.arguments import show
from stoker_worker.inheritance import descriptors

Held = list[tuple[str, Any]]  # what `holdings.walk` found

_BROKEN_BY_FORK = (threading.Thread, concurrent.futures.Executor, socket.socket)


def sockets() -> set[int]:
    return {os.fstat(fd).st_ino for fd, mode in descriptors() if stat.S_ISSOCK(mode)}


def left_by_set_up(sockets_before: set[int]) -> str | None:
    """Words for what set-up has left running in this process, if anything."""
    for thread in threading.enumerate():
        # tqdm's monitor only redraws bars.
        if thread is not threading.current_thread() and type(thread).__name__ != "TMonitor":
            return f"the thread {show(thread.name)} running"
    return "a socket open" if sockets() - sockets_before else None


def files_among(held: Held) -> set[int]:
    kinds = (io.FileIO, io.BufferedRandom, io.TextIOWrapper)
    found = set()
    for _, value in held:
        if type(value) in kinds:
            with contextlib.suppress(OSError, ValueError):
                found.add(value.fileno())
    return found - {0, 1, 2}


def broken_among(held: Held) -> str | None:
    """Words for a thread or socket that a source brought from the trainer, if any."""
    for path, value in held:
        cls = type(value)
        if issubclass(cls, _BROKEN_BY_FORK):
            closed = issubclass(cls, socket.socket) and value.fileno() < 0
            if not closed and not getattr(value, "_shutdown", False):
                return f"a {cls.__name__} ({show(path)})"
    return None
