"""Looks at the main thread's stack a few hundred times a second.

Tracing each call would slow Python code down severalfold. A thread that looked would see only the places
that let go of the GIL.
"""

import faulthandler
import functools
import re
import signal
import time
from collections.abc import Callable
from types import FrameType

from stoker_protocol.faults import clipped
from stoker_worker.profiling.events import Frame, Stack
from stoker_worker.profiling.timers import Timer

_TICK_SECONDS = 0.005
_IDLE_TICKS = 200
_MAX_FRAMES = 40
_OURS = re.compile("/stoker_worker/|^<stoker_worker ")
# Both are ignored by default, so a library that resets handlers is not killed.
_TICK, _DUMP = signal.SIGURG, signal.SIGWINCH


class Sampler:
    """`on_tick(frame, seconds)` says whether anything is being timed.

    Native code that does not come back for `patience` seconds has its stack dumped to `fd`.
    """

    def __init__(self, on_tick: Callable[[FrameType | None, float], bool], fd: int, patience: float) -> None:
        self._on_tick = on_tick
        self._patience = patience
        self._idle = _IDLE_TICKS
        self._last = 0.0
        self._ticking = False
        self._timer, self._watchdog = Timer(_TICK), Timer(_DUMP)
        signal.signal(_TICK, self._tick)
        signal.siginterrupt(_TICK, False)
        faulthandler.register(_DUMP, fd, all_threads=False)

    def wake(self) -> None:
        if self._idle >= _IDLE_TICKS:
            self._idle, self._last = 0, time.monotonic()
            self._timer.set(_TICK_SECONDS, repeat=True)
            self._watchdog.set(self._patience)

    def close(self) -> None:
        signal.signal(_TICK, signal.SIG_DFL)
        faulthandler.unregister(_DUMP)
        self._timer.close()
        self._watchdog.close()

    def _tick(self, number: int, frame: FrameType | None) -> None:
        if self._ticking:
            return
        self._ticking = True
        try:
            now = time.monotonic()
            # Python handles a signal only once native code has returned, so one tick may stand for many.
            timing, self._last = self._on_tick(frame, now - self._last), now
            self._idle = 0 if timing else self._idle + 1
            if self._idle >= _IDLE_TICKS:
                self._timer.set(0)
            self._watchdog.set(self._patience if timing else 0)
        finally:
            self._ticking = False


def stack_of(frame: FrameType | None) -> Stack:
    """The frames below Stoker's innermost one."""
    if frame and frame.f_lineno == frame.f_code.co_firstlineno and frame.f_lasti <= 4:
        frame = frame.f_back  # just entered: the time went into an operator of its caller's
    frames = []
    while frame and not _OURS.search(file := frame.f_code.co_filename):
        if not file.startswith("<frozen importlib") and "/stoker_protocol/" not in file:
            frames.append(Frame(frame.f_code.co_qualname, _as_shipped(file), frame.f_lineno or 0))
        frame = frame.f_back
    if len(frames) > _MAX_FRAMES:
        del frames[_MAX_FRAMES // 2 : -_MAX_FRAMES // 2]
    return tuple(reversed(frames))


@functools.cache
def _as_shipped(file: str) -> str:
    """Each worker unpacks the user's modules to a folder of its own."""
    return clipped(re.sub(r"^.*/stoker-worker-[^/]+/\d+/", "", file))
