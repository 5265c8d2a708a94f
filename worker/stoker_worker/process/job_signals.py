"""What a job's own processes do with signals from outside: they leave them to the trainer."""

import contextlib
import ctypes
import mmap
import os
import signal
import struct
import threading
from collections.abc import Collection, Iterator
from typing import Any

from stoker_protocol.system import signals
from stoker_protocol.system.syscalls import libc

_TIMERS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)
_handled_by_trainer: set[int] = set()
_replaced: dict[int, Any] = {}  # the handlers of the signals that are passed over
_forking = threading.local()
_stacks: list[mmap.mmap] = []
_STACK_BYTES = 1 << 20


def leave_to_trainer(handled: Collection[int]) -> None:
    """`handled` are those that the trainer handles or ignores. They get a handler that does nothing, since a
    program that this process starts would inherit SIG_IGN."""
    widen_signal_stack()
    _handled_by_trainer.update(handled)
    for number in {*handled, *signals.JOB_WIDE} - _replaced.keys():
        if signal.getsignal(number) is not signal.SIG_IGN:
            _replaced[number] = signal.signal(number, _pass_over)
            signal.siginterrupt(number, False)


def widen_signal_stack() -> None:
    """Python's handlers run on faulthandler's stack, if there is one. Signals that come together nest there,
    at 3 to 11 KiB each by the processor's registers, and an overflow is a segmentation fault."""
    if not _stacks:
        _stacks.append(mmap.mmap(-1, _STACK_BYTES, mmap.MAP_PRIVATE))
    address = ctypes.addressof(ctypes.c_char.from_buffer(_stacks[0]))
    libc.sigaltstack(struct.pack("PiN", address, 0, _STACK_BYTES), None)


def enter_executor() -> None:
    """It can be replaced, so it dies of SIGTERM. A timer is a sample's own, and needs its handler."""
    if signal.SIGTERM not in _handled_by_trainer:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number in _TIMERS:
        if callable(_replaced.get(number)) and signal.getsignal(number) is _pass_over:
            signal.signal(number, _replaced[number])


@contextlib.contextmanager
def own_fork() -> Iterator[None]:
    """Any other is the user's, as for a Pool, and must end when it is terminated."""
    _forking.own = True
    try:
        yield
    finally:
        _forking.own = False


def _pass_over(*_: object) -> None:
    pass


def _before_fork() -> None:
    users = _replaced and not getattr(_forking, "own", False)
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _replaced) if users else None


def _in_parent() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    if _forking.mask is not None:
        while _replaced:
            if signal.getsignal(number := _replaced.popitem()[0]) is _pass_over:
                signal.signal(number, signal.SIG_DFL)
        _handled_by_trainer.clear()
    _in_parent()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
