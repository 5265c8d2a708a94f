"""Times nested spans of one process's work, and writes them to the logbook as they begin and end."""

import contextlib
import os
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from resource import RUSAGE_CHILDREN, RUSAGE_THREAD, getrusage
from types import FrameType
from typing import NamedTuple

from stoker_protocol.faults import clipped
from stoker_worker.profiling.events import Began, Ended, Label, Stack, Ticks, Work
from stoker_worker.profiling.logbook import Pen
from stoker_worker.profiling.stacks import TICK_SECONDS, Sampler, stack_of

_FLUSH_SECONDS = 0.1
_WAKING_SECONDS = 0.0003
_MAX_BYTES_WITH_STACKS = 128 << 20


class _Start(NamedTuple):
    own: float
    queued: float
    cpu: float
    at: float
    entry: Stack


class _Tick(NamedTuple):
    cpu: float
    queued: float
    sleeps: int
    asleep: bool


class Recorder:
    """Takes over `pen`. With `patience` (see Sampler), it also samples stacks."""

    def __init__(self, pen: Pen, patience: float | None = None) -> None:
        self.pen = pen
        self.pid = os.getpid()
        self._open: list[_Start] = []
        self._own = 0.0  # CPU seconds of the profiler's own work
        self._busy = False
        self._queued_asleep = 0.0
        self._own_asleep = 0.0
        self._last_tick = _Tick(0.0, 0.0, 0, False)
        self._stacks: dict[Stack, float] = defaultdict(float)
        self._latest: Stack = ()
        self._flushed = 0.0
        self._schedstat: int | None = None
        with contextlib.suppress(OSError):
            self._schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._sampler = None if patience is None else Sampler(self._tick, pen.fd, patience)

    def begin(self, work: Work, name: Label = "", *place: int | None, entry: Stack = ()) -> None:
        """`entry` gets the ticks that come only once the call has returned, as from `return a @ b`."""
        self._busy, entered = True, time.thread_time()
        self._flush()
        self.pen.write(Began(self.pid, time.monotonic(), work, name, *place))
        if self._sampler and not self._open:
            self._sampler.start()
        queued, tick = self._queued(), self._last_tick
        self._last_tick = tick._replace(queued=tick.queued if self._open else queued, asleep=False)
        self._own += time.thread_time() - entered
        self._open.append(_Start(self._own, queued, _cpu() - self._own_asleep, time.monotonic(), entry))
        self._busy = False

    def end(self, tally: Callable[[], tuple[int, int]] | None = None, error: str | None = None) -> None:
        """`tally` gives a count and a size in bytes, off the clock."""
        self._busy = True
        now, cpu, entered, queued = time.monotonic(), _cpu(), time.thread_time(), self._queued()
        start = self._open.pop()
        if self._sampler and not self._open:
            self._sampler.stop()
        own = self._own - start.own
        seconds = max(0.0, now - start.at - own)
        cpu = min(seconds, max(0.0, cpu - self._own_asleep - start.cpu - own))
        queued = min(seconds - cpu, max(0.0, queued - start.queued))
        self._flush()
        count, size = tally() if tally else (0, 0)
        self.pen.write(Ended(self.pid, now, seconds - queued, cpu, queued, count, size, error))
        self._own += time.thread_time() - entered
        self._busy = False

    @contextlib.contextmanager
    def span(self, work: Work, name: Label = "", *place: int | None, count: int = 0) -> Iterator[None]:
        self.begin(work, name, *place)
        try:
            yield
        except BaseException as error:
            self.end(error=headline(error))
            raise
        self.end(lambda: (count, 0))

    def close(self) -> None:
        if self._sampler:
            self._sampler.close()
        if self._schedstat is not None:
            os.close(self._schedstat)
        self.pen.close()

    def _queued(self) -> float:
        """How long this thread has waited for a core, so far. A busy machine is no fault of the source."""
        if self._schedstat is None:
            return 0.0
        return int(os.pread(self._schedstat, 64, 0).split()[1]) / 1e9 - self._queued_asleep

    def _tick(self, frame: FrameType | None, seconds: float) -> None:
        if self._busy or not self._open:
            return
        entered, queued, sleeps = time.thread_time(), self._queued(), getrusage(RUSAGE_THREAD).ru_nvcsw
        last = self._last_tick
        # If only ticks have woken it, its sleep went on all the while, and they have delayed nothing.
        waking = _WAKING_SECONDS * max(1.0, min(sleeps - last.sleeps, seconds / TICK_SECONDS) / 4)
        asleep = entered - last.cpu < waking and (last.asleep or sleeps > last.sleeps)
        if asleep:
            self._queued_asleep += queued - last.queued
            queued = last.queued
        self._latest = stack_of(frame) or self._open[-1].entry
        self._stacks[self._latest] += max(0.0, seconds - (queued - last.queued))
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self._flush()
        self._last_tick = _Tick(time.thread_time(), queued, sleeps, asleep)
        if asleep:
            self._own_asleep += self._last_tick.cpu - last.cpu
        else:
            self._own += self._last_tick.cpu - entered

    def _flush(self) -> None:
        if self._stacks:
            self._flushed = time.monotonic()
            if self.pen.size() < _MAX_BYTES_WITH_STACKS:
                total = self._queued()
                queued = [max(0.0, total - start.queued) for start in self._open]
                self.pen.write(
                    Ticks(self.pid, self._flushed, list(self._stacks.items()), self._latest, queued)
                )
            self._stacks.clear()


def _cpu() -> float:
    """Of all threads, and of the children that have been waited for."""
    children = getrusage(RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def headline(error: BaseException) -> str:
    return clipped(traceback.format_exception_only(error)[0].strip(), 300)
