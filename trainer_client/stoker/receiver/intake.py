"""The receiver's side of one feed: joins a scheduler to its ring, its trainer and its worker."""

import itertools
import logging
import os
import time
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from stoker.receiver import rules
from stoker.receiver.homes import Homes
from stoker.receiver.messages import (
    TRANSPORTS,
    Full,
    Gauge,
    Seek,
    Settings,
    Supply,
    Took,
    ToReceiver,
    ToTrainer,
    Waiting,
    waited_seconds,
)
from stoker.receiver.plans import Counted, Supplied
from stoker.receiver.reusing import ReusingScheduler
from stoker.receiver.scheduler import Scheduler
from stoker.receiver.streams import StreamScheduler
from stoker_protocol import shared_memory
from stoker_protocol.drift import drift
from stoker_protocol.messages import (
    Broken,
    Done,
    Fault,
    Kind,
    Layout,
    Lost,
    Notice,
    Ready,
    Report,
    Returned,
    Slot,
    SourceInfo,
    Task,
)
from stoker_protocol.ring_file import RingFile

_feeds = itertools.count()
_MOST_WARNINGS = 100
_CHEAP_LEAF_SECONDS = 10e-6  # ten times what the Python loops spend on one


class Worker(Protocol):
    """Where tasks go. Each comes back through `Intake.from_worker` as a Done, Lost or Returned."""

    def submit(self, task: Task) -> None: ...
    def cancel(self, feed: int) -> None: ...
    def oldest_running(self, feed: int) -> tuple[Task, int, float] | None: ...


class Intake:
    """Call `advance` after one or more events. `ring_fd` stays the caller's."""

    def __init__(
        self, settings: Settings, ring_fd: int, worker: Worker, send: Callable[[ToTrainer], None]
    ) -> None:
        self.feed = next(_feeds)
        self.scheduler: Scheduler | None = None
        self.homes: Homes | None = None  # for a scheduler that has a use for them
        self._settings = settings
        self._worker = worker
        self._send = send
        self.file = RingFile(ring_fd, settings.memory)
        self._ring = self.file.books
        self._gauges = shared_memory.map_file(ring_fd, shared_memory.PAGE).cast("q")
        self._supplied = Supplied()
        self._transferring = self._overflowed = False
        self._waited = 0.0  # by the trainer, when that was noted
        self._warned: set[str] = set()
        self._told_full = 0, 0  # the run, and its deliveries by then
        self._early: list[ToReceiver] = []  # from before the end of set-up

    def from_trainer(self, message: ToReceiver) -> None:
        scheduler = self.scheduler
        if not isinstance(message, Seek | Supply | Took):
            task, row, seconds = self._worker.oldest_running(self.feed) or (None, 0, 0.0)
            self._send(Waiting(task.order, task.row_at(row), seconds, not task.brisk) if task else Waiting())
        elif scheduler is None:
            self._early = [message] if isinstance(message, Seek) else [*self._early, message]
        elif isinstance(message, Took):
            scheduler.took(message.count, message.released)
        elif isinstance(message, Supply):
            self._supplied.supply(message)
        else:
            scheduler.seek(message.run, message.cursor)
            self._worker.cancel(self.feed)

    def from_worker(self, report: Report, fds: list[int]) -> None:
        scheduler = self.scheduler
        if isinstance(report, Ready):
            if notice := drift(self._settings.variables, report.variables):
                self._send(notice)
            self._ready(report.info, live=report.live)
        elif not isinstance(report, Done | Lost | Returned):
            self._send(report)
        elif scheduler is None:
            raise AssertionError("a result came before any task")
        elif isinstance(report, Done):
            for text in report.warnings:
                self.warn_once(text)
            if fds and scheduler.postpone(report):
                os.close(fds[0])
                return
            if fds:
                report.blob = self.room_for(report.task, report.size)
                self.file.move_in(fds[0], report.size, report.blob)
            if report.python_loops:
                self._count_slowed(report, scheduler.forecast.layout)
            scheduler.done(report)
        elif isinstance(report, Lost):
            scheduler.lost(report)
            self._gauges[Gauge.RESTARTS] = scheduler.restarts
        else:
            scheduler.returned(report.task)

    def note_transfer(self, transferring: bool) -> None:
        """Call it whenever results may have begun or ceased to be under way."""
        waited = waited_seconds(self._gauges)
        if self._transferring and waited > self._waited:
            self._gauges[Gauge.WAITED_FOR_NETWORK] += int((waited - self._waited) * 1e9)
        self._transferring, self._waited = transferring, max(waited, self._waited)

    def note_transport(self, transport: str) -> None:
        self._gauges[Gauge.TRANSPORT] = TRANSPORTS.index(transport)

    def room_for(self, task: int, size: int) -> Slot:
        """For a blob that outgrew what its task had."""
        assert self.scheduler
        slot = self.scheduler.spill_slot(task, size)
        self.file.fit()
        return slot

    def advance(self) -> None:
        scheduler, gauges = self.scheduler, self._gauges
        if scheduler is None:
            return
        tasks, deliveries = scheduler.advance()
        self.file.fit()
        if self.file.overflow:
            if not self._overflowed:
                self._overflowed = True
                self._send(Broken(self.file.overflow))
            return
        gauges[Gauge.WINDOW] = scheduler.forecast.window
        gauges[Gauge.RING_BYTES] = self._ring.used + self._ring.warm
        gauges[Gauge.DELIVERED] = scheduler.delivered
        gauges[Gauge.RUN] = scheduler.run
        for task in tasks:
            self._worker.submit(task)
        if deliveries and self.file.punched:
            deliveries[0].shed = list(self.file.punched)
            self.file.punched.clear()
        for delivery in deliveries:
            self._send(delivery)
        if scheduler.stalled and self._told_full != (scheduler.run, scheduler.delivered):
            self._told_full = scheduler.run, scheduler.delivered
            if not deliveries:
                self._send(Full(scheduler.run))

    def _count_slowed(self, done: Done, layout: Layout | None) -> None:
        leaves = 1 + (len(layout.widths) if layout else 1)  # the sample itself costs as much as one
        if done.seconds < done.count * leaves * _CHEAP_LEAF_SECONDS:
            self._gauges[Gauge.SLOWED_SAMPLES] += done.count

    def warn_once(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(text)
            self._send(Notice(logging.WARNING, text))

    def _ready(self, info: SourceInfo, *, live: bool) -> None:
        settings = replace(self._settings, live=live)
        if objection := rules.late_objection(settings, info):
            self._send(Broken(Fault(f"does not fit this loader: {objection}")))
            return
        plan = self._supplied if settings.supplied else Counted(settings, info)
        if info.kind is Kind.STREAMS:
            self.scheduler = StreamScheduler(self.feed, settings, info.streams, self._ring)
        elif info.cached or settings.share:
            self.homes = Homes()
            self.scheduler = ReusingScheduler(self.feed, settings, plan, self._ring, info, self.homes)
        else:
            self.scheduler = Scheduler(self.feed, settings, plan, self._ring, splittable=not info.whole)
        self._gauges[Gauge.READY_AT] = time.monotonic_ns()
        self._send(Ready(info, live=live))
        while self._early:
            self.from_trainer(self._early.pop(0))
