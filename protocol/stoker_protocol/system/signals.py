"""Schedulers send a signal to every process of a job. What it means is for the trainer alone to decide."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Iterable, Iterator
from types import FrameType

from stoker_protocol.system.syscalls import libc

_SIGACTION_BYTES = 256  # more than any architecture's

# A trainer may begin to handle these after its loader was made. If it does not, its end ends the rest.
JOB_WIDE = frozenset({signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2})
# Stoker's own, for executors: to write their stack and die, to end after this sample, and to leave it.
DUMP, FINISH, UNWIND = (signal.SIGRTMIN + number for number in (7, 8, 9))
# Those that say what the process itself has done, or that cannot be caught.
_OWN = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT, signal.SIGTRAP}
_OWN |= {signal.SIGSYS, signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGKILL, signal.SIGSTOP}
ALL = frozenset(map(int, signal.valid_signals()))
FROM_OUTSIDE = ALL - _OWN - {DUMP, FINISH, UNWIND}
NOT_FROM_OUTSIDE = ALL - FROM_OUTSIDE


def handled() -> list[int]:
    """Or ignored, by this process."""
    return [number for number in FROM_OUTSIDE if signal.getsignal(number) is not signal.SIG_DFL]


@contextlib.contextmanager
def blocked(numbers: Iterable[int]) -> Iterator[None]:
    """In this thread, and so in the processes that it starts."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Runs Python's handlers afterwards, so that Ctrl-C cannot cut short work that is sure to end soon."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: each for number in FROM_OUTSIDE if callable(each := signal.getsignal(number))}
    # A library may have put a handler in C over Python's, which `signal.signal` cannot put back.
    actions = {number: ctypes.create_string_buffer(_SIGACTION_BYTES) for number in handlers}
    for number, action in actions.items():
        libc.sigaction(number, None, action)
    caught: dict[int, FrameType | None] = {}
    over = False

    def note(number: int, frame: FrameType | None) -> None:
        if over:  # it has not been put back, since another signal's handler raised first
            handlers[number](number, frame)
        else:
            caught[number] = frame

    try:
        for number in handlers:
            signal.signal(number, note)
        yield
    finally:
        over = True
        for number, handler in handlers.items():
            signal.signal(number, handler)
            libc.sigaction(number, actions[number], None)
        for number, frame in caught.items():
            handlers[number](number, frame)
