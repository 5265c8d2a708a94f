"""Timers that send a signal of our choice, since `setitimer` and SIGALRM may be in the user's hands."""

import ctypes
import os
import time

from stoker_protocol.system.syscalls import libc

_library = libc if hasattr(libc, "timer_create") else ctypes.CDLL("librt.so.1", use_errno=True)


class _SignalEvent(ctypes.Structure):
    _fields_ = (("value", ctypes.c_void_p), ("signal", ctypes.c_int), ("rest", ctypes.c_int * 14))


class Timer:
    """A fork does not inherit it."""

    def __init__(self, signal: int) -> None:
        self._id = ctypes.c_void_p()
        event = _SignalEvent(signal=signal)
        if _library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._id)):
            raise OSError(ctypes.get_errno(), f"timer_create: {os.strerror(ctypes.get_errno())}")

    def set(self, first: float, period: float = 0) -> None:
        """In seconds. 0 stops it."""
        times = (ctypes.c_long * 4)(*divmod(round(period * 1e9), 10**9), *divmod(round(first * 1e9), 10**9))
        _library.timer_settime(self._id, 0, times, None)

    def close(self) -> None:
        _library.timer_delete(self._id)
