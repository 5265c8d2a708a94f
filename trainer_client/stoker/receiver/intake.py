"""The receiver's side of one feed: joins a scheduler to the loader's ring and to its trainer.

It knows nothing of where tasks run. Whoever runs them calls `advance` for tasks, and `from_worker` with
results.
"""

import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from stoker.receiver.gauges import TRANSPORTS, Gauge, waited_seconds
from stoker.receiver.messages import Count, Full, Seek, Settings, Supply, Took, ToTrainer
from stoker.receiver.pipelines.pipeline_scheduler import PipelineScheduler
from stoker.receiver.scheduling import source_rules
from stoker.receiver.scheduling.credit import Distance
from stoker.receiver.scheduling.homes import Homes
from stoker.receiver.scheduling.plans import Counted, Supplied
from stoker.receiver.scheduling.reuse_scheduler import ReusingScheduler
from stoker.receiver.scheduling.scheduler import Scheduler, Workload
from stoker.receiver.scheduling.stream_scheduler import StreamScheduler
from stoker_protocol.messages.tasks import (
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
from stoker_protocol.ring import memfd
from stoker_protocol.ring.file import RingFile
from stoker_protocol.shipping.differences import drift

_feeds = itertools.count()
_MOST_WARNINGS = 100
_CHEAP_LEAF_SECONDS = 10e-6  # ten times what the Python loops spend on one


class Intake:
    """Call `advance` after one or more events. `file` stays the caller's."""

    def __init__(self, settings: Settings, file: RingFile, send: Callable[[ToTrainer], None]) -> None:
        self.feed = next(_feeds)
        self.settings = settings
        self._file = file
        self._send = send
        self._scheduler: Scheduler | None = None  # until set-up has ended
        self._homes = Homes()
        self._gauges = memfd.map_file(file.fd, memfd.PAGE).cast("q")
        self._supplied = Supplied()
        self._transferring = self._overflowed = False
        self._waited = 0.0  # by the trainer, when that was noted
        self._warned: set[str] = set()
        self._told_full = 0, 0  # the run, and its deliveries by then
        self._early: list[Seek | Supply | Took | Count] = []  # from before the end of set-up

    @property
    def ready(self) -> bool:
        """Whether set-up has ended."""
        return self._scheduler is not None

    @property
    def has_homes(self) -> bool:
        """Whether it matters which worker runs a task."""
        return isinstance(self._scheduler, ReusingScheduler | PipelineScheduler)

    @property
    def has_windows(self) -> bool:
        return isinstance(self._scheduler, PipelineScheduler)

    @property
    def workload(self) -> Workload | None:
        return self._scheduler.workload if self._scheduler else None

    @property
    def oldest_batch(self) -> int:
        """No batch with a lower number is in the making."""
        return self._scheduler.oldest_number if self._scheduler else 0

    def from_trainer(self, message: Seek | Supply | Took | Count) -> None:
        """After a Seek, the caller cancels the tasks that it has."""
        scheduler = self._scheduler
        if scheduler is None:
            self._early = [message] if isinstance(message, Seek) else [*self._early, message]
        elif isinstance(message, Took):
            scheduler.took(message.count, message.released)
        elif isinstance(message, Supply):
            self._supplied.supply(message)
        elif isinstance(message, Count):
            assert isinstance(scheduler, PipelineScheduler)
            scheduler.count()
        else:
            scheduler.seek(message.run, message.cursor)

    def from_worker(self, report: Report, fds: list[int]) -> None:
        scheduler = self._scheduler
        if isinstance(report, Ready):
            if notice := drift(self.settings.variables, report.variables):
                self._send(notice)
            self._ready(report.info, live=report.live)
        elif not isinstance(report, Done | Lost | Returned):
            self._send(report)
        elif scheduler is None:
            raise AssertionError("a result came before any task")
        elif isinstance(report, Done):
            for text in report.warnings:
                self.warn_once(text)
            for text in report.retried:
                self._send(Notice(logging.WARNING, text))
            if fds:
                if (slot := self.room_for(report, report.size)) is None:
                    os.close(fds[0])
                    return
                report.blob = slot
                self._file.move_in(fds[0], report.size, slot)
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
        far = bool(self._scheduler and self._scheduler.waits_for_round_trips)
        self._transferring, self._waited = transferring or far, max(waited, self._waited)

    def note_transport(self, transport: str) -> None:
        self._gauges[Gauge.TRANSPORT] = TRANSPORTS.index(transport)

    def room_for(self, done: Done, size: int) -> Slot | None:
        """For a blob that outgrew its task's slot. With None, drop the result: the task will be given
        again."""
        assert self._scheduler
        if self._scheduler.postpone(done):
            return None
        slot = self._scheduler.spill_slot(done.task, size)
        self._file.fit()
        return slot

    def abandon(self, task: int, *, unsafe: bool, parts_lost: bool) -> None:
        assert self._scheduler
        self._scheduler.abandoned(task, unsafe=unsafe, parts_lost=parts_lost)

    def resize(self, executors: int, largest_worker: int) -> None:
        if self._scheduler:
            self._scheduler.resize(executors, largest_worker)

    def set_distance(self, distance: Distance) -> None:
        if self._scheduler:
            self._scheduler.forecast.distance = distance

    def await_homes(self) -> None:
        """A pipeline asks for no window until it has some."""
        self._homes.awaited = True

    def set_homes(self, names: Iterable[str]) -> None:
        self._homes.set(names)

    def held_up(self) -> tuple[int, float] | None:
        """A batch that keeps executors idle, and the seconds after which to call `widen` for it."""
        if self._scheduler and (number := self._scheduler.held_up_by()) is not None:
            return number, self._scheduler.forecast.patience
        return None

    def widen(self, number: int) -> bool:
        """Widens the window if that batch still holds it up. False if the window is at its limit."""
        assert self._scheduler
        return self._scheduler.held_up_by() != number or self._scheduler.forecast.widen()

    def advance(self, submit: Callable[[Task], None]) -> None:
        """Gives out new tasks, and sends the trainer the batches that are finished."""
        scheduler, gauges = self._scheduler, self._gauges
        if scheduler is None:
            return
        tasks, deliveries = scheduler.advance()
        if isinstance(scheduler, PipelineScheduler):
            self._pass_on(scheduler)
        self._file.fit()
        if self._file.overflow:
            if not self._overflowed:
                self._overflowed = True
                self._send(Broken(self._file.overflow))
            return
        gauges[Gauge.WINDOW] = scheduler.forecast.window
        gauges[Gauge.RING_BYTES] = self._file.allocator.used + self._file.allocator.warm
        gauges[Gauge.DELIVERED] = scheduler.delivered
        gauges[Gauge.RUN] = scheduler.run
        for task in tasks:
            submit(task)
        if deliveries and self._file.punched:
            deliveries[0].shed = list(self._file.punched)
            self._file.punched.clear()
        for delivery in deliveries:
            self._send(delivery)
        if scheduler.stalled and self._told_full != (scheduler.run, scheduler.delivered):
            self._told_full = scheduler.run, scheduler.delivered
            if not deliveries:
                self._send(Full(scheduler.run))

    def _pass_on(self, scheduler: PipelineScheduler) -> None:
        for text in scheduler.take_warnings():
            self.warn_once(text)
        if scheduler.failure:
            self._send(Broken(scheduler.failure))
        if scheduler.counted:
            self._send(scheduler.counted)
        scheduler.failure = scheduler.counted = None

    def _count_slowed(self, done: Done, layout: Layout | None) -> None:
        leaves = 1 + (len(layout.widths) if layout else 1)  # the sample itself costs as much as one
        if done.seconds < done.count * leaves * _CHEAP_LEAF_SECONDS:
            self._gauges[Gauge.SLOWED_SAMPLES] += done.count

    def warn_once(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(text)
            self._send(Notice(logging.WARNING, text))

    def _ready(self, info: SourceInfo, *, live: bool) -> None:
        settings = replace(self.settings, live=live)
        if objection := source_rules.late_objection(settings, info):
            self._send(Broken(Fault(f"does not fit this loader: {objection}")))
            return
        plan = self._supplied if settings.supplied else Counted(settings, info)
        ring = self._file.allocator
        if info.kind is Kind.STREAMS:
            self._scheduler = StreamScheduler(self.feed, settings, info.streams, ring)
        elif info.kind is Kind.PIPELINE:
            self._scheduler = PipelineScheduler(self.feed, settings, ring, info, self._homes)
        elif info.cached or settings.share:
            self._scheduler = ReusingScheduler(self.feed, settings, plan, ring, info, self._homes)
        else:
            self._scheduler = Scheduler(
                self.feed,
                settings,
                plan,
                ring,
                splittable=not (info.whole or info.unsplit),
                in_flight=info.in_flight,
            )
        self._gauges[Gauge.READY_AT] = time.monotonic_ns()
        self._send(Ready(info, live=live))
        while self._early:
            self.from_trainer(self._early.pop(0))
