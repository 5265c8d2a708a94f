"""Looks at the main thread's stack a few hundred times a second.

Tracing each call would slow Python code down severalfold. A thread that looked would see only the places
that let go of the GIL.
"""

import faulthandler
import functools
import inspect
import re
import signal
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from stoker_protocol.faults import clipped
from stoker_worker.profiling.events import Frame, Stack
from stoker_worker.profiling.timers import Timer

TICK_SECONDS = 0.005
_MAX_FRAMES = 40
_METHODS = ("__getitem__", "__next__", "__iter__", "__call__")
# Both are ignored by default, so a library that resets handlers is not killed.
_TICK, _DUMP = signal.SIGURG, signal.SIGWINCH


class Sampler:
    """A native call that does not come back has its stack dumped to `fd`, every `patience` seconds."""

    def __init__(self, on_tick: Callable[[FrameType | None, float], None], fd: int, patience: float) -> None:
        self._on_tick = on_tick
        self._patience = patience
        self._part = 0.0  # of a tick, which had passed at the last stop
        self._last = 0.0
        self._running = self._ticking = False
        self._timer, self._watchdog = Timer(_TICK), Timer(_DUMP)
        signal.signal(_TICK, self._tick)
        signal.siginterrupt(_TICK, False)
        faulthandler.register(_DUMP, fd, all_threads=False)

    def start(self) -> None:
        """It goes on in the period where it stopped, or tasks shorter than a tick would never be seen."""
        self._last, self._running = time.monotonic() - self._part, True
        self._watchdog.set(self._patience, self._patience)
        self._timer.set(TICK_SECONDS - self._part, TICK_SECONDS)

    def stop(self) -> None:
        self._running = False
        self._timer.set(0)
        self._watchdog.set(0)
        self._part = min(time.monotonic() - self._last, 0.99 * TICK_SECONDS)

    def close(self) -> None:
        signal.signal(_TICK, signal.SIG_DFL)
        faulthandler.unregister(_DUMP)
        self._timer.close()
        self._watchdog.close()

    def _tick(self, number: int, frame: FrameType | None) -> None:
        if self._ticking or not self._running:
            return
        self._ticking = True
        try:
            now = time.monotonic()
            # Python handles a signal only once native code has returned, so one tick may stand for many.
            seconds, self._last = now - self._last, now
            self._on_tick(frame, seconds)
            self._watchdog.set(self._patience, self._patience)
        finally:
            self._ticking = False


def stack_of(frame: FrameType | None) -> Stack:
    """The frames below Stoker's innermost one."""
    if frame and frame.f_lineno == frame.f_code.co_firstlineno and frame.f_lasti <= 4:
        frame = frame.f_back  # just entered: the time went into an operator of its caller's
    frames = []
    while frame and "/stoker_worker/" not in (file := frame.f_code.co_filename):
        if not file.startswith("<frozen importlib") and "/stoker_protocol/" not in file:
            frames.append(Frame(frame.f_code.co_qualname, _as_shipped(file), frame.f_lineno or 0))
        frame = frame.f_back
    if len(frames) > _MAX_FRAMES:
        del frames[_MAX_FRAMES // 2 : -_MAX_FRAMES // 2]
    return tuple(reversed(frames))


def entry_of(callback: Any) -> Stack:
    """The stack at the first line of a function, or of the method by which an object gives samples."""
    methods = (getattr(type(callback), name, None) for name in _METHODS)
    codes = (getattr(each, "__code__", None) for each in (callback, *methods) if inspect.isroutine(each))
    code = next(filter(None, codes), None)
    return (Frame(code.co_qualname, _as_shipped(code.co_filename), code.co_firstlineno),) if code else ()


@functools.cache
def _as_shipped(file: str) -> str:
    """Each worker unpacks the user's modules to a folder of its own."""
    return clipped(re.sub(r"^.*/stoker-worker-[^/]+/\d+/", "", file))
