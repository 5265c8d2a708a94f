"""Threads that move batch bytes, with the GIL released, so that connections use several cores."""

import functools
import os
import threading
from typing import NoReturn

from stoker_protocol.system import machine
from stoker_protocol.system.loop import Loop, Post
from stoker_protocol.system.syscalls import name_thread

VARIABLE = "STOKER_DATA_THREADS"
_FEWEST_CORES = 4
_MOST = 8


def asked() -> int | None:
    """Raises ValueError for a setting that is no number."""
    text = os.environ.get(VARIABLE, "")
    if text and not text.isdecimal():
        raise ValueError(f"{VARIABLE} must be a number of threads, not {text!r}")
    return min(int(text), 64) if text else None


@functools.cache
def wanted() -> int:
    """Zero where no core is to spare."""
    if (count := asked()) is not None:
        return count
    cores = machine.core_share()
    return min(cores // 2, _MOST) if cores >= _FEWEST_CORES else 0


class DataThread:
    """A thread with a loop of its own, which lasts as long as the process. Only `post` is for others."""

    def __init__(self, post_back: Post) -> None:
        self.loop = Loop()
        self.post = self.loop.door()
        self.users = 0  # counted by the main thread
        self._post_back = post_back
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        name_thread("stoker-data")
        while True:
            try:
                self.loop.run(lambda: False)
            except Exception as error:  # here it would end the thread unnoticed
                self._post_back(functools.partial(_throw, error))


def _throw(error: Exception) -> NoReturn:
    raise error


@functools.cache
def _threads_of(loop: Loop) -> list[DataThread]:
    return []


def take(loop: Loop) -> DataThread:
    """The thread with the fewest users. Count yourself off when you leave it."""
    threads = _threads_of(loop)
    if all(thread.users for thread in threads) and len(threads) < max(1, wanted()):
        threads.append(DataThread(loop.door()))
    thread = min(threads, key=lambda thread: thread.users)
    thread.users += 1
    return thread
