"""Makes sure that no process outlives its owner, even one that is stuck in native code with the GIL."""

import contextlib
import fcntl
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from stoker_protocol.messages.local import Lifeline
from stoker_protocol.system.channel import Channel, Hangup
from stoker_protocol.system.syscalls import libc
from stoker_worker.process import job_signals, multiprocessing_hooks
from stoker_worker.process.stopping import Stopped

_PR_SET_PDEATHSIG = 1
exit_now = os._exit  # status_page.py replaces the original


def tie_to_server(server: Channel[Any]) -> None:
    """Starts a process group that the kernel kills once the server lets go of a pipe, or dies.

    A pipe with O_ASYNC signals its owner when its last writer closes, and the signal may be SIGKILL. The
    group takes in whatever the user's code starts, and keeps the terminal's Ctrl-C away.
    """
    os.setsid()
    reader, writer = os.pipe()
    fcntl.fcntl(reader, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
    server.send(Lifeline(), fds=[reader, writer])
    os.close(writer)


def fork(body: Callable[[], object]) -> int:
    """Runs `body` in a child that dies with this process.

    Only for a main thread: PR_SET_PDEATHSIG fires when the *thread* that forked ends.
    """
    parent = os.getpid()
    flush_output()
    with job_signals.own_fork():
        pid = os.fork()
    if pid:
        return pid

    def child() -> None:
        libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        if os.getppid() == parent:
            multiprocessing_hooks.after_fork()
            body()

    run_and_exit(child)


def run_and_exit(body: Callable[[], object]) -> NoReturn:
    """A fork must never return into its parent's code, nor run its parent's exit handlers."""
    status = 1
    try:
        with contextlib.suppress(Hangup, Stopped):
            body()
        with contextlib.suppress(Stopped):
            multiprocessing_hooks.before_exit()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        exit_now(status)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
