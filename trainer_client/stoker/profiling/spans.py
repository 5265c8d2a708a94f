"""Puts the events of all logbooks together as trees of spans, on the trainer's clock."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import msgspec

from stoker_worker.profiling.events import Began, Ended, Event, Label, Pickling, Stack, Ticks, Work

E = TypeVar("E")

HERE = "this machine"
FRESH = "a fresh interpreter"
_PLACED = (Work.SAMPLE, Work.COLLATE, Work.OPEN)
# A running process reports ten times a second. Up to this long, its silence may be a queue for a core.
_SILENCE_SECONDS = 2.0
_decode = msgspec.json.Decoder(Event).decode


class Process(NamedTuple):
    machine: str
    pid: int


@dataclass(eq=False, slots=True)
class Span:
    """Until it has finished, it is taken to last until the log's `settle`. For the rest, see Ended."""

    work: Work
    name: Label
    process: Process
    parent: "Span | None"
    position: int | None
    stream: int | None
    start: float
    end: float
    seconds: float = 0.0
    cpu: float = 0.0
    queued: float = 0.0
    count: int = 0
    size: int = 0
    error: str | None = None
    finished: bool = False
    children: list["Span"] = field(default_factory=list)
    stacks: list[tuple[Stack, float]] = field(default_factory=list)
    latest: Stack = ()
    heard: float = 0.0  # when `latest` was seen

    @property
    def own_seconds(self) -> float:
        return max(0.0, self.seconds - sum(child.seconds for child in self.children))

    def lineage(self) -> list["Span"]:
        """From its root down to itself."""
        found = [self]
        while parent := found[-1].parent:
            found.append(parent)
        return found[::-1]

    def family(self) -> Iterator["Span"]:
        waiting = [self]
        while waiting:
            yield (span := waiting.pop())
            waiting += reversed(span.children)


class Log:
    def __init__(self) -> None:
        self.roots: dict[Process, list[Span]] = defaultdict(list)
        self.failed: list[Span] = []  # innermost first
        self.dumps: dict[str, list[str]] = defaultdict(list)  # each machine's last stack dump
        self.unheard: set[str] = set()  # machines whose logbook could not be read
        self._lines: dict[str, deque[bytes]] = defaultdict(deque)
        self._notes: list[Event] = []
        self._open: dict[Process, Span] = {}
        self._partial: dict[str, bytes] = defaultdict(bytes)
        # A crash, or a slow worker, has a sample run again. This has the run that counts.
        self._attempts: dict[tuple[Work, int | None, int | None], Span] = {}
        self._lost: set[Process] = set()
        self._settled: set[Process] = set()

    def feed(self, machine: str, data: bytes, clock_offset: float) -> None:
        """After Ctrl-C, the next call goes on with the lines that are left."""
        self.unheard.discard(machine)
        *lines, self._partial[machine] = (self._partial[machine] + data).split(b"\n")
        waiting = self._lines[machine]
        waiting.extend(filter(None, lines))
        while waiting:
            line = waiting.popleft()
            if line.startswith(b"["):
                with contextlib.suppress(msgspec.DecodeError):  # its writer was killed as it wrote
                    self._take(machine, _decode(line), clock_offset)
            elif line.startswith(b"Stack"):
                self.dumps[machine].clear()
            else:
                self.dumps[machine].append(line.decode(errors="replace"))

    def notes(self, cls: type[E]) -> list[E]:
        return [note for note in self._notes if isinstance(note, cls)]

    def spans(self, work: Work) -> list[Span]:
        return [s for roots in self.roots.values() for root in roots for s in root.family() if s.work is work]

    def calls(self, work: Work) -> list[Span]:
        """One for each place in the pass, in order."""
        found = [span for (kind, *_), span in self._attempts.items() if kind is work]
        return sorted(found, key=lambda span: (span.position, span.stream or 0))

    def running(self) -> list[Span]:
        """The innermost span of each process, but for those that may have died."""
        return [span for process, span in self._open.items() if self._is_alive(process)]

    def retrying(self) -> bool:
        """Whether a call that a process did not finish is still unfinished."""
        lost = [self._open[process] for process in self._lost if process.machine not in self.unheard]
        attempts = [self._attempts.get((span.work, span.position, span.stream)) for span in lost]
        return any(attempt and not attempt.finished for attempt in attempts)

    def settle(self, at: float | None = None) -> None:
        """Ends the spans that are open, by default now. Their processes are not heard any further."""
        at = time.monotonic() if at is None else at
        for process in list(self._open):
            self._cut_off(process, at if self._is_alive(process) else 0.0)

    def _is_alive(self, process: Process) -> bool:
        return process not in self._lost and process.machine not in self.unheard

    def _cut_off(self, process: Process, at: float) -> None:
        self._settled.add(process)
        self._lost.discard(process)
        innermost = self._open.pop(process)
        heard = max(innermost.start, innermost.heard, *(child.end for child in innermost.children[-1:]))
        end = max(at, heard)
        counted = heard if innermost.work is Work.SAMPLE and end - heard < _SILENCE_SECONDS else end
        for span in innermost.lineage():
            span.end, span.seconds = end, max(0.0, counted - span.start - span.queued)

    def _take(self, machine: str, event: Event, offset: float) -> None:
        process = Process(machine, event.pid)
        if process in self._settled:
            return
        span = self._open.get(process)
        if isinstance(event, Began):
            at = event.at + offset
            self._begin(Span(event.work, event.name, process, span, event.position, event.stream, at, at))
        elif isinstance(event, Ticks) and span:
            span.stacks += event.stacks
            span.latest, span.heard = event.latest, event.at + offset
            for each, queued in zip(span.lineage(), event.queued, strict=False):
                each.queued = queued
        elif isinstance(event, Ended) and span:
            self._end(span, event, offset)
        else:
            self._notes.append(event)
        if isinstance(event, Pickling) and event.problem:
            for other, innermost in list(self._open.items()):
                if other.machine == machine and innermost.work is Work.PICKLE:
                    self._cut_off(other, event.at + offset)

    def _begin(self, span: Span) -> None:
        (span.parent.children if span.parent else self.roots[span.process]).append(span)
        self._open[span.process] = span
        if span.work in _PLACED:
            place = span.work, span.position, span.stream
            earlier = self._attempts.get(place)
            if earlier is None or not earlier.finished:
                self._attempts[place] = span
                if earlier and earlier.process != span.process:
                    self._lost.add(earlier.process)

    def _end(self, span: Span, ended: Ended, offset: float) -> None:
        span.end, span.finished, span.error = max(span.start, ended.at + offset), True, ended.error
        span.seconds, span.cpu, span.queued = ended.seconds, ended.cpu, ended.queued
        span.count, span.size = ended.count, ended.size
        self._lost.discard(span.process)
        if span.error:
            self.failed.append(span)
        if span.parent:
            self._open[span.process] = span.parent
        else:
            del self._open[span.process]
