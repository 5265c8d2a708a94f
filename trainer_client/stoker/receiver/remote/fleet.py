"""Runs one feed's tasks on the workers of a cluster, and perhaps on the embedded worker too."""

import functools
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from stoker.receiver.embedded import EmbeddedWorker
from stoker.receiver.intake import Intake
from stoker.receiver.messages import ToTrainer, Waiting
from stoker.receiver.remote.arrivals import Arrivals
from stoker.receiver.remote.fault_advice import blamed
from stoker.receiver.remote.job_placement import JobPlacement
from stoker.receiver.remote.remote_worker import RemoteWorker
from stoker.receiver.remote.router import Assignment, Router
from stoker.receiver.remote.transports.transfer import Transfer
from stoker.receiver.remote.wait_reports import WaitReporter
from stoker.receiver.remote.worker_set import WorkerSet
from stoker.receiver.scheduling.credit import Distance
from stoker_protocol.messages import wire
from stoker_protocol.messages.orders import Read
from stoker_protocol.messages.tasks import (
    IDLE,
    Broken,
    Done,
    Fault,
    Form,
    Lost,
    Notice,
    Ready,
    Report,
    Returned,
    Slot,
    Task,
)
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.printable import label
from stoker_protocol.ring.file import RingFile
from stoker_protocol.ring.memfd import RingView
from stoker_protocol.shipping.snapshot_link import SnapshotLink
from stoker_protocol.system.loop import Loop

_TICK_SECONDS = 0.25
# A task that has been on this many workers as they died is taken to kill them.
_MAX_DEATHS = 8
# All ranks of a Cached or a pipeline use the same workers, up to this many, so that their memory adds up.
_MOST_HOMES = 256
_HOMES_SECONDS = 2.0


AnyWorker = RemoteWorker | EmbeddedWorker


class Fleet:
    """`send` reaches the trainer, and `advance_soon` must lead to a call of `advance`."""

    def __init__(
        self,
        loop: Loop,
        cluster: WorkerSet,
        local: EmbeddedWorker | None,
        snapshot: SnapshotLink,
        intake: Intake,
        file: RingFile,
        send: Callable[[ToTrainer], None],
        advance_soon: Callable[[], None],
        *,
        fresh: bool,
    ) -> None:
        self.snapshot = snapshot
        self._loop = loop
        self._cluster = cluster
        self._local = local
        self._intake = intake
        self._settings = settings = intake.settings
        self._send = send
        self._advance_soon = advance_soon
        self._refreshed_at = time.monotonic() if fresh else None
        self._router = Router()
        self._ring = RingView(os.dup(file.fd))
        self._wait_reporter = WaitReporter(file.fd)
        self._homed = settings.cached or settings.windowed
        self._first_ready_at = math.inf
        intake.await_homes()
        rank = 0 if self._homed else settings.recipe.rank
        self._placement = JobPlacement(loop, cluster, self, rank, self._open_feed, self._tell)
        self._placement.has_local = local is not None
        if self._homed:
            self._placement.size = _MOST_HOMES
        self._cancelled: set[int] = set()  # tasks on direct workers
        self._deaths: Counter[int] = Counter()
        self._arrivals = Arrivals(intake, file, self._ring, self._router, self._arrived, advance_soon)
        self._logged_paths: set[str] = set()
        self._over = False

        snapshot.listeners.append(self._snapshot_changed)
        cluster.join(self)
        loop.soon(self._snapshot_changed)
        loop.later(_TICK_SECONDS, self._tick)
        if local:
            local.open(functools.partial(self.reported, local))

    # As the intake's task sink.

    @property
    def transferring(self) -> bool:
        return self._router.transferring

    def advance(self) -> None:
        router, intake = self._router, self._intake
        while not self._over:
            intake.resize(*router.capacity())
            intake.advance(router.submit)
            assignments, abandoned = router.route(time.monotonic())
            for assignment in assignments:
                self._assign(assignment)
            for each in abandoned:
                self._arrivals.fence(each.task)
                self._cancelled.discard(each.task)
                intake.abandon(each.task, unsafe=each.unsafe, parts_lost=each.parts_lost)
            for worker in router.forget(intake.oldest_batch):
                if isinstance(worker, RemoteWorker) and not worker.direct:
                    worker.send(wire.Forget(self._placement.jobs[worker].feed, intake.oldest_batch))
            if not abandoned:
                break
        intake.note_transfer(router.transferring)

    def cancel(self) -> None:
        returned = self._router.cancel()
        self._arrivals.fence_all()
        for task in returned:
            self._intake.from_worker(Returned(task), [])
        self._cancelled = set(self._router.tasks())
        for worker, job in self._placement.jobs.items():
            if job.ready:
                worker.send(wire.Cancel(job.feed))
        if self._local:
            self._local.cancel()

    def waiting(self) -> Waiting:
        task, worker, since = self._router.oldest() or (None, None, 0.0)
        waiting = worker.waiting() if isinstance(worker, EmbeddedWorker) else Waiting()
        if task and isinstance(worker, RemoteWorker):
            running = worker.running.get(self._placement.jobs[worker].feed)
            row, seconds = (
                running[1:] if running and running[0] == task.id else (IDLE, time.monotonic() - since)
            )
            waiting = Waiting(task.order, task.row_at(row), seconds)
        if not self._router.capacity()[0] and (problems := self._cluster.problems()):
            return replace(waiting, where="; ".join(problems[:5]), outage=True)
        return replace(waiting, where=str(worker or ""))

    def close(self) -> None:
        if self._local:
            self._local.close()
        if self._snapshot_changed in self.snapshot.listeners:
            self.snapshot.listeners.remove(self._snapshot_changed)
        self._report_waiting()
        self._over, self._router = True, Router()
        self._arrivals.close()
        for worker, job in self._placement.jobs.items():
            worker.close_feed(job.feed)
        self._placement.jobs.clear()
        self._cluster.leave(self)
        self._ring.close()

    # As a user of the worker set.

    def wanted(self, endpoints: list[Endpoint]) -> list[Endpoint]:
        """A worker that is no longer listed stays until it has finished what it has."""
        busy = [worker.endpoint for worker in self._placement.jobs if self._router.owes(worker)]
        return self._placement.chosen(endpoints) + busy

    def changed(self, worker: RemoteWorker | None) -> None:
        placement, router = self._placement, self._router
        if worker and worker in placement.jobs and placement.jobs[worker].welcome is not worker.welcome:
            self._lose(worker)
        chosen = placement.chosen(self._cluster.endpoints)
        for each in placement.jobs:
            router.set_quiet(each, each.quiet)
            router.set_draining(each, each.draining or each.endpoint not in chosen)
        placement.open_where_due()
        self._note_distance()
        if self._intake.has_homes:
            self._intake.set_homes(self._homes())
        self._judge()

    # As the owner of a feed on each worker.

    def reported(self, worker: AnyWorker, report: Report, fds: list[int]) -> None:
        router = self._router
        match report:
            case Done() if task := self._answered(worker, report.task):
                held = report.form is Form.SAMPLES and report.blob is None and not fds
                if held:
                    report.blob = task.spare
                self._warn_if_empty(worker, task, report)
                self._finished(worker, report, fds, held=held)
                return
            case Lost() if router.failed(worker, report.task, retry=False):
                self._intake.from_worker(replace(report, how=f"{report.how} (on {worker})"), [])
            case Returned() if router.failed(worker, report.task, retry=report.task not in self._cancelled):
                self._intake.from_worker(report, [])
            case Ready() if self._placement.ready(worker, report):
                self._ready(worker, report)
            case Broken() if isinstance(worker, RemoteWorker):
                router.remove(worker)
                self._arrivals.fence_all()
                self._placement.broken(worker, report.fault)
                self._judge()
            case Broken():
                self._tell(report)
            case Notice():
                self._send(replace(report, text=f"{worker}: {report.text}"))
        for fd in fds:
            os.close(fd)
        self._advance_soon()

    def sending(self, worker: RemoteWorker, sending: wire.Sending) -> Transfer | None:
        task = self._answered(worker, sending.done.task)
        self._advance_soon()  # the worker has room for another task
        if task is None or self._over:
            return None
        return self._arrivals.place(worker, task, sending)

    def _answered(self, worker: AnyWorker, task_id: int) -> Task | None:
        task = self._router.answered(worker, task_id)
        return task if self._arrivals.fence(task_id) else None

    def _arrived(self, worker: RemoteWorker, done: Done) -> None:
        if not self._over:
            self._finished(worker, done, [])

    def _finished(self, worker: AnyWorker, done: Done, fds: list[int], *, held: bool = False) -> None:
        self._router.finished(done.task, time.monotonic(), held=held, seconds=done.spent)
        self._cancelled.discard(done.task)
        if done.fault:
            done.fault = blamed(done.fault, worker)
        self._intake.from_worker(done, fds)
        self._advance_soon()

    def _warn_if_empty(self, worker: AnyWorker, task: Task, done: Done) -> None:
        """One worker that lacks the data would cost only its own streams, which nothing else shows."""
        empty = isinstance(task.order, Read) and not task.order.start and done.ended and not done.count
        if empty and isinstance(worker, RemoteWorker) and len(self._placement.jobs) > 1:
            self._intake.warn_once(
                f"a stream is empty on {worker}. If it should not be, check that this worker has the data, "
                "at the same absolute path"
            )

    def _assign(self, assignment: Assignment) -> None:
        worker, task, hold, held = assignment
        assert isinstance(worker, AnyWorker)
        if not self._arrivals.fence(task.id):  # a direct worker takes the place of a transfer
            self._router.failed(worker, task.id, retry=False)
            return
        if task.home and task.home != worker.home:
            task = replace(task, keep=False)
        if isinstance(worker, EmbeddedWorker):
            worker.submit(task)
            return
        if (
            isinstance(task.order, Read)
            and task.order.chained
            and not self._placement.jobs[worker].welcome.chains
        ):
            missed = Done(task.id, ended=True)  # as a newer worker that lacks the stream would answer
            self._loop.soon(functools.partial(self.reported, worker, missed, []))
            return
        slots = [part.blob for part in task.parts or () if isinstance(part.blob, Slot)]
        if task.slot and any(part.form is Form.ROWS for part in task.parts or ()):
            slots.append(task.slot)
        reads = {
            s.offset: self._ring.view(s) for s in slots if not worker.direct and s.offset not in dict(held)
        }
        worker.run(wire.Run(replace(task, feed=self._placement.jobs[worker].feed), hold, held), reads)

    def _ready(self, worker: AnyWorker, ready: Ready) -> None:
        if isinstance(worker, RemoteWorker):
            executors, path = self._placement.jobs[worker].welcome.executors, worker.data_path
            self._router.add(worker, executors, direct=worker.direct, home=worker.home)
            self._note_transport()
            if path and path.why and str(path) not in self._logged_paths:
                self._logged_paths.add(str(path))
                self._send(Notice(logging.INFO, f"gets batches from {worker} over {path}"))
        else:
            self._router.add(worker, self._settings.workers, direct=True, home=worker.home)
        if not self._intake.ready:
            self._intake.from_worker(ready, [])
        self.changed(None)

    def _homes(self) -> list[str]:
        homes = [*self._placement.homes(), *([self._local.home] if self._local else [])]
        if not self._intake.has_windows:
            return homes
        # A window is needed now, so its home must be ready. But ranks that began with different homes would
        # each have their own make it, so they give the workers a moment.
        ready = [home for home in homes if self._router.serves(home)]
        if len(ready) == len(homes):
            self._first_ready_at = -math.inf
        self._first_ready_at = min(self._first_ready_at, time.monotonic())
        return ready if time.monotonic() - self._first_ready_at > _HOMES_SECONDS else []

    def _note_distance(self) -> None:
        jobs = {worker: job for worker, job in self._placement.jobs.items() if job.ready}
        round_trip = max([worker.round_trip for worker in jobs if not worker.quiet], default=0.0)
        self._router.distance = Distance(round_trip, all(job.welcome.chains for job in jobs.values()))
        self._intake.set_distance(self._router.distance)

    def _note_transport(self) -> None:
        paths = [worker.data_path for worker, job in self._placement.jobs.items() if job.ready]
        if used := {path.transport for path in paths if path}:
            self._intake.note_transport("ucx" if "ucx" in used else "zmq")

    def _lose(self, worker: RemoteWorker) -> None:
        job = self._placement.jobs.pop(worker)
        tasks = self._router.remove(worker)
        self._arrivals.fence_all()
        self._note_transport()
        if job.ready and worker.problem:
            level = logging.WARNING if tasks else logging.INFO
            self._send(Notice(level, f"lost {worker}, which {worker.problem.text}"))
        self._deaths = Counter(
            {task: self._deaths[task] for task in self._router.tasks() if task in self._deaths}
        )
        for task in tasks:
            self._deaths[task.id] += 1
            if self._deaths[task.id] >= _MAX_DEATHS and self._router.withdraw(task.id):
                summary = f"starts a task that was on {_MAX_DEATHS} workers as they died, perhaps of memory"
                self._intake.from_worker(Done(task.id, fault=Fault(summary, row=task.row_at(task.first))), [])

    def _open_feed(self, worker: RemoteWorker) -> int:
        max_age = None if self._refreshed_at is None else time.monotonic() - self._refreshed_at
        settings = self._settings
        loader = wire.Loader(
            label(settings.name),
            self._intake.feed,
            settings.recipe.rank,
            settings.run_name,
            settings.priority,
        )
        return worker.open_feed(self, max_age, settings.sample_timeout, self._ring.fd, loader)

    def _report_waiting(self) -> None:
        jobs = self._placement.jobs.items()
        self._wait_reporter.report(
            {worker: job.feed for worker, job in jobs if not (worker.quiet or job.fault)}
        )

    def _snapshot_changed(self) -> None:
        if self._over:
            return
        if self.snapshot.fault:
            self._tell(Broken(self.snapshot.fault))
            return
        self._cluster.review()
        for worker in self._placement.jobs:
            worker.ship_wanted()
        self.changed(None)

    def _judge(self) -> None:
        if not self._over:
            serving = bool(self._router.capacity()[0])
            self._wait_reporter.set_serving(serving)
            self._placement.judge(serving=serving)
            self._advance_soon()

    def _tell(self, report: Notice | Broken) -> None:
        if not self._over:
            self._send(report)
            self._over = isinstance(report, Broken)

    def _tick(self) -> None:
        if self._over:
            return
        self._loop.later(_TICK_SECONDS, self._tick)
        if not self._homed:
            self._placement.resize(self._intake.workload, self._router.capacity()[0])
        self._cluster.review()
        self.changed(None)
        if self._wait_reporter.due:
            self._report_waiting()
