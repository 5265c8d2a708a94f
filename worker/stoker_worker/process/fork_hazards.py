"""Finds the threads and sockets that a fork would break."""

import concurrent.futures
import contextlib
import io
import logging
import os
import socket
import stat
import threading
from typing import Any

from stoker_protocol.arguments import show
from stoker_protocol.determinism import object_walk
from stoker_protocol.inspection import origins
from stoker_protocol.messages.tasks import Notice
from stoker_protocol.system import native_threads, syscalls
from stoker_worker.process import connections, multiprocessing_hooks
from stoker_worker.process.after_fork import descriptors

Held = list[tuple[str, Any]]  # what `object_walk.walk` found


class Census:
    """What this process has before set-up."""

    def __init__(self) -> None:
        self._sockets = _sockets()
        self._threads = native_threads.ids()

    def left_by_set_up(self) -> str | None:
        """Words for what set-up has left running in this process, if anything."""
        for thread in threading.enumerate():
            # tqdm's monitor only redraws bars.
            if thread is not threading.current_thread() and type(thread).__name__ != "TMonitor":
                return f"the thread {show(thread.name)} running"
        if lost := native_threads.lost_in_a_fork(native_threads.ids() - self._threads):
            return f"threads of {native_threads.described(lost)} running"
        if _sockets() - self._sockets:
            connections.drop_idle_http()
        return "a socket open" if _sockets() - self._sockets else None


def _sockets() -> set[int]:
    managers = multiprocessing_hooks.connections_to_managers()
    return {os.fstat(fd).st_ino for fd, mode in descriptors() if stat.S_ISSOCK(mode) and fd not in managers}


def files_among(held: Held) -> set[int]:
    kinds = (io.FileIO, io.BufferedRandom, io.TextIOWrapper)
    found = set()
    for _, value in held:
        if type(value) in kinds:
            with contextlib.suppress(OSError, ValueError):
                found.add(value.fileno())
    return found - {0, 1, 2}


def broken_among(held: Held) -> Held:
    """The threads and connections that a source brought from the trainer."""
    streams = connections.streams()
    return [
        (path, value)
        for path, value in held
        if type(value) not in object_walk.DATA and _is_broken(value, streams)
    ]


def warning_of(broken: Held) -> Notice:
    path, value = broken[0]
    what = f"a {type(value).__name__} ({show(path)})"
    return Notice(
        logging.WARNING, f"the source holds {what}, which does not work after a fork: make it in worker_init"
    )


def _is_broken(value: Any, streams: set[int]) -> bool:
    cls = type(value)
    if issubclass(cls, socket.socket):
        return bool(value.fileno() >= 0)
    if issubclass(cls, threading.Thread | concurrent.futures.Executor):
        return not getattr(value, "_shutdown", False)
    # A database's client may keep its socket in C.
    if streams and hasattr(cls, "fileno") and not _is_left_unasked(cls):
        with contextlib.suppress(Exception):
            return value.fileno() in streams and syscalls.has_named_peer(value.fileno())  # unlike a Pipe
    return False


def _is_left_unasked(cls: type) -> bool:
    """The user's code is not run, and asking a file may make it."""
    return origins.is_users(cls.__module__) or issubclass(cls, io.IOBase)
