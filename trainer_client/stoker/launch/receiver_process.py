"""Starts the receiver: as a fork of the trainer where that is safe and cheap, or as a fresh interpreter.

A fork is ready in a tenth of the time. But it keeps the trainer's memory as it was for as long as it lives,
so it is only for a small trainer. It serves a cluster only if no thread can have held a network library's
lock as it was made, and never over UCX, whose state does not survive a fork.
"""

import contextlib
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from stoker.launch import snapshot
from stoker.receiver import process
from stoker_protocol.ring import memfd
from stoker_protocol.system import native_threads, signals
from stoker_worker.process import after_fork, environment, lifetime

_MOST_KEPT_KIB = 1 << 20
_PATCHING = ("gevent.monkey", "eventlet")  # they replace what the receiver's loop is made of


class Forked:
    """As much of `subprocess.Popen` as the receiver needs."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        try:
            if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                self.returncode = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:  # the user's code reaps children too
            self.returncode = 0
        return self.returncode

    def wait(self, timeout: float = float("inf")) -> None:
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("receiver", timeout)
            time.sleep(snapshot.POLL_SECONDS)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def start(channel_fd: int, memory_budget: int, *, fork: bool) -> "subprocess.Popen[bytes] | Forked":
    """`channel_fd` stays the caller's. Signals stay blocked in it for good: it ends when the trainer does."""
    numbers = channel_fd, os.getpid(), memory_budget
    if fork:
        lifetime.flush_output()
        return Forked(snapshot.fork_trainer(lambda: _run_in_fork(*numbers)))
    script = Path(process.__file__).with_name("__main__.py")
    with signals.blocked(signals.FROM_OUTSIDE):
        return subprocess.Popen(
            [sys.executable, "-P", script, *map(str, numbers), *environment.import_path()],
            stdin=subprocess.DEVNULL,
            pass_fds=[channel_fd],
            start_new_session=True,
        )


def may_be_a_fork() -> bool:
    return _is_small() and sys.modules.keys().isdisjoint(_PATCHING)


def is_alone() -> bool:
    """Whether this thread is the only one that may be in a network library."""
    return threading.active_count() == 1 and not native_threads.lost_in_a_fork(native_threads.ids())


def _is_small() -> bool:
    with contextlib.suppress(OSError):
        sizes = re.findall(rb"Rss(?:Anon|Shmem):\s*(\d+)", Path("/proc/self/status").read_bytes())
        return len(sizes) == 2 and sum(map(int, sizes)) < _MOST_KEPT_KIB
    return False


def _run_in_fork(channel_fd: int, trainer: int, memory_budget: int) -> None:
    os.setsid()
    after_fork.keep_only({1, 2, channel_fd})
    memfd.leave_shared_mappings()
    logging.disable()  # the handlers are the trainer's
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # as in a fresh interpreter
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, signals.FROM_OUTSIDE)
    process.main(channel_fd, trainer, memory_budget)
