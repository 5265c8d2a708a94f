"""One loader's workers, as its intake sees them: many pods, and perhaps local executors, behind one face."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from stoker.receiver.intake import Intake, Worker
from stoker.receiver.messages import Remote, Settings, ToTrainer, Waiting
from stoker.receiver.remote.arrivals import Arrivals
from stoker.receiver.remote.blame import blamed
from stoker.receiver.remote.homing import CANNOT_SHARE, LOCAL, MOST_HOMES, homes_among
from stoker.receiver.remote.members import Members
from stoker.receiver.remote.pod import Pod
from stoker.receiver.remote.pulse import Pulse
from stoker.receiver.remote.roster import Roster
from stoker.receiver.remote.router import Assignment, Router
from stoker.receiver.remote.transfer import Transfer
from stoker_protocol import wire
from stoker_protocol.addresses import Place
from stoker_protocol.labels import label
from stoker_protocol.loop import Loop
from stoker_protocol.messages import (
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
from stoker_protocol.orders import Read
from stoker_protocol.parcel import Parcel
from stoker_protocol.shared_memory import RingView

_TICK_SECONDS = 0.25
# A task that has been on this many pods as they died is taken to kill them.
_MAX_DEATHS = 8


class Fleet:
    """`advance_soon` must lead to a call of `advance`. `ring_fd` stays the caller's."""

    def __init__(
        self,
        loop: Loop,
        cluster: Members,
        parcel: Parcel,
        opened: tuple[Settings, Remote, int],
        send: Callable[[ToTrainer], None],
        advance_soon: Callable[[], None],
    ) -> None:
        self._settings, remote, ring_fd = opened
        self.parcel = parcel
        self.intake = Intake(self._settings, ring_fd, self, send)
        self.local: Worker | None = None
        self._loop = loop
        self._cluster = cluster
        self._send = send
        self._advance_soon = advance_soon
        self._ring = RingView(os.dup(ring_fd))
        self._refreshed_at = time.monotonic() if remote.fresh else None
        self._router = Router()
        self._pulse = Pulse(ring_fd)
        rank = 0 if self._settings.cached else self._settings.recipe.rank
        self._roster = Roster(loop, cluster, self, rank, self._open_feed, self._tell)
        if self._settings.cached:
            self._roster.size = MOST_HOMES
        self._cancelled: set[int] = set()  # tasks on direct pods
        self._deaths: Counter[int] = Counter()
        self._arrivals = Arrivals(
            self.intake,
            self._ring,
            self._router,
            self._settings.largest_batch,
            self._finished,
            advance_soon,
            lambda: self._over,
        )
        self._logged_ways: set[str] = set()
        self._over = False
        parcel.listeners.append(self._parcel_changed)
        cluster.join(self)
        loop.soon(self._parcel_changed)
        loop.later(_TICK_SECONDS, self._tick)

    def use_local(self, worker: Worker) -> Callable[[Report, list[int]], None]:
        """Returns where its reports go."""
        self.local, self._roster.has_local = worker, True
        return lambda report, fds: self.reported(LOCAL, report, fds)

    def advance(self) -> None:
        router = self._router
        while not self._over:
            scheduler = self.intake.scheduler
            if scheduler:
                scheduler.resize(*router.capacity())
            self.intake.advance()
            assignments, abandoned = router.route(time.monotonic())
            for assignment in assignments:
                self._assign(assignment)
            if scheduler is None:
                return
            for each in abandoned:
                self._arrivals.fence(each.task)
                self._cancelled.discard(each.task)
                scheduler.abandoned(each.task, unsafe=each.unsafe, parts_lost=each.parts_lost)
            for pod in router.forget(scheduler.oldest_number):
                if isinstance(pod, Pod) and not pod.direct:
                    pod.send(wire.Forget(self._roster.leases[pod].feed, scheduler.oldest_number))
            if not abandoned:
                return

    @property
    def transferring(self) -> bool:
        return self._router.transferring

    def close(self) -> None:
        if self._parcel_changed in self.parcel.listeners:
            self.parcel.listeners.remove(self._parcel_changed)
        self._report_waiting()
        self._over, self._router = True, Router()
        self._arrivals.close()
        self.intake.file.drop_windows()
        for pod, lease in self._roster.leases.items():
            pod.close_feed(lease.feed)
        self._roster.leases.clear()
        self._cluster.leave(self)
        self._ring.close()

    # As the intake's worker.

    def submit(self, task: Task) -> None:
        self._router.submit(task)

    def cancel(self, feed: int) -> None:
        returned = self._router.cancel()
        self._arrivals.fence_all()
        for task in returned:
            self.intake.from_worker(Returned(task), [])
        self._cancelled = set(self._router.tasks())
        for pod, lease in self._roster.leases.items():
            if lease.ready:
                pod.send(wire.Cancel(lease.feed))
        if self.local:
            self.local.cancel(feed)

    def oldest_running(self, feed: int) -> tuple[Task, int, float] | None:
        task, pod, since = self._router.oldest() or (None, None, 0.0)
        if task is None or pod is None:
            return None
        if not isinstance(pod, Pod):
            return self.local.oldest_running(feed) if self.local else None
        running = pod.running.get(self._roster.leases[pod].feed)
        return (
            (task, *running[1:])
            if running and running[0] == task.id
            else (task, IDLE, time.monotonic() - since)
        )

    def explain(self, waiting: Waiting) -> Waiting:
        _, pod, _ = self._router.oldest() or (None, None, 0.0)
        if not self._router.capacity()[0] and (problems := self._cluster.problems()):
            return replace(waiting, where="; ".join(problems[:5]), outage=True)
        return replace(waiting, where=str(pod or ""))

    # As a user of the cluster.

    def wanted(self, places: list[Place]) -> list[Place]:
        """A pod that is no longer listed stays until it has finished what it has."""
        busy = [pod.place for pod in self._roster.leases if self._router.owes(pod)]
        return self._roster.chosen(places) + busy

    def changed(self, pod: Pod | None) -> None:
        roster, router = self._roster, self._router
        if pod and pod in roster.leases and roster.leases[pod].welcome is not pod.welcome:
            self._lose(pod)
        chosen = roster.chosen(self._cluster.places)
        for each in roster.leases:
            router.set_quiet(each, each.quiet)
            router.set_draining(each, each.draining or each.place not in chosen)
        roster.open_where_due()
        if self.intake.homes:
            self.intake.homes.set(homes_among(self._cluster, roster))
        self._judge()

    # As a pod's tenant.

    def reported(self, pod: Pod | str, report: Report, fds: list[int]) -> None:
        router = self._router
        match report:
            case Done() if task := self._answered(pod, report.task):
                held = report.form is Form.SAMPLES and report.blob is None and not fds
                if held:
                    report.blob = task.spare
                self._warn_if_empty(pod, task, report)
                self._finished(pod, report, fds, held=held)
                return
            case Lost() if router.failed(pod, report.task, retry=False):
                self.intake.from_worker(replace(report, how=f"{report.how} (on {pod})"), [])
            case Returned() if router.failed(pod, report.task, retry=report.task not in self._cancelled):
                self.intake.from_worker(report, [])
            case Ready() if self._roster.ready(pod, report):
                self._ready(pod, report)
            case Broken() if isinstance(pod, Pod):
                router.remove(pod)
                self._arrivals.fence_all()
                self._roster.broken(pod, report.fault)
                self._judge()
            case Broken():
                self._tell(report)
            case Notice():
                self._send(replace(report, text=f"{pod}: {report.text}"))
        for fd in fds:
            os.close(fd)
        self._advance_soon()

    def sending(self, pod: Pod, sending: wire.Sending) -> Transfer | None:
        task = self._answered(pod, sending.done.task)
        self._advance_soon()  # the pod has room for another task
        if task is None or self._over:
            return None
        return self._arrivals.place(pod, task, sending)

    def _answered(self, pod: Pod | str, task_id: int) -> Task | None:
        task = self._router.answered(pod, task_id)
        return task if self._arrivals.fence(task_id) else None

    def _finished(self, pod: Pod | str, done: Done, fds: list[int], *, held: bool = False) -> None:
        self._router.finished(done.task, time.monotonic(), held=held, seconds=done.spent)
        self._cancelled.discard(done.task)
        if done.fault:
            done.fault = blamed(done.fault, pod)
        self.intake.from_worker(done, fds)
        self._advance_soon()

    def _warn_if_empty(self, pod: Pod | str, task: Task, done: Done) -> None:
        """One worker that lacks the data would cost only its own streams, which nothing else shows."""
        empty = isinstance(task.order, Read) and not task.order.start and done.ended and not done.count
        if empty and isinstance(pod, Pod) and len(self._roster.leases) > 1:
            self.intake.warn_once(
                f"a stream is empty on {pod}. If it should not be, check that this worker has the data, at "
                "the same absolute path"
            )

    def _assign(self, assignment: Assignment) -> None:
        pod, task, hold, held = assignment
        if not self._arrivals.fence(task.id):  # a direct pod takes the place of a transfer
            self._router.failed(pod, task.id, retry=False)
            return
        if task.home and task.home != str(pod):
            task = replace(task, keep=False)
        if not isinstance(pod, Pod):
            assert self.local
            self.local.submit(task)
            return
        slots = [part.blob for part in task.parts or () if isinstance(part.blob, Slot)]
        if task.slot and any(part.form is Form.ROWS for part in task.parts or ()):
            slots.append(task.slot)
        reads = (
            {} if pod.direct else {s.offset: self._ring.view(s) for s in slots if s.offset not in dict(held)}
        )
        pod.run(wire.Run(replace(task, feed=self._roster.leases[pod].feed), hold, held), reads)

    def _ready(self, pod: Pod | str, ready: Ready) -> None:
        if isinstance(pod, Pod):
            self._router.add(pod, self._roster.leases[pod].welcome.executors, direct=pod.direct)
            self._note_transport()
            if self._settings.share and not self._roster.leases[pod].welcome.shares:
                self._send(Notice(logging.WARNING, f"{pod} {CANNOT_SHARE}"))
            if pod.way and pod.way.why and (way := str(pod.way)) not in self._logged_ways:
                self._logged_ways.add(way)
                self._send(Notice(logging.INFO, f"gets batches from {pod} over {way}"))
        else:
            self._router.add(pod, self._settings.workers, direct=True)
        if self.intake.scheduler is None:
            self.intake.from_worker(ready, [])
        self.changed(None)

    def _note_transport(self) -> None:
        used = {pod.way.transport for pod, lease in self._roster.leases.items() if lease.ready and pod.way}
        if used:
            self.intake.note_transport("ucx" if "ucx" in used else "zmq")

    def _lose(self, pod: Pod) -> None:
        lease = self._roster.leases.pop(pod)
        tasks = self._router.remove(pod)
        self._arrivals.fence_all()
        self._note_transport()
        if lease.ready and pod.problem:
            self._send(
                Notice(logging.WARNING if tasks else logging.INFO, f"lost {pod}, which {pod.problem.text}")
            )
        self._deaths = Counter(
            {task: self._deaths[task] for task in self._router.tasks() if task in self._deaths}
        )
        for task in tasks:
            self._deaths[task.id] += 1
            if self._deaths[task.id] >= _MAX_DEATHS and self._router.withdraw(task.id):
                summary = f"starts a task that was on {_MAX_DEATHS} workers as they died, perhaps of memory"
                self.intake.from_worker(Done(task.id, fault=Fault(summary, row=task.row_at(task.first))), [])

    def _open_feed(self, pod: Pod) -> int:
        max_age = None if self._refreshed_at is None else time.monotonic() - self._refreshed_at
        settings = self._settings
        loader = wire.Loader(label(settings.name), self.intake.feed, settings.recipe.rank)
        return pod.open_feed(self, max_age, settings.sample_timeout, self._ring.fd, loader)

    def _report_waiting(self) -> None:
        leases = self._roster.leases.items()
        self._pulse.report({pod: lease.feed for pod, lease in leases if not (pod.quiet or lease.fault)})

    def _parcel_changed(self) -> None:
        if self._over:
            return
        if self.parcel.fault:
            self._tell(Broken(self.parcel.fault))
            return
        self._cluster.review()
        for pod in self._roster.leases:
            pod.ship_wanted()
        self.changed(None)

    def _judge(self) -> None:
        if not self._over:
            serving = bool(self._router.capacity()[0])
            self._pulse.set_serving(serving)
            self._roster.judge(serving=serving)
            self._advance_soon()

    def _tell(self, report: Notice | Broken) -> None:
        if not self._over:
            self._send(report)
            self._over = isinstance(report, Broken)

    def _tick(self) -> None:
        if self._over:
            return
        self._loop.later(_TICK_SECONDS, self._tick)
        if not self._settings.cached:
            self._roster.resize(self.intake.scheduler, self._router)
        self._cluster.review()
        self.changed(None)
        if self._pulse.due:
            self._report_waiting()
