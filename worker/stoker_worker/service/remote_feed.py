"""One loader of one trainer, as the worker sees it."""

import itertools
import logging
import os
from collections.abc import Callable, Sequence
from typing import Protocol

from stoker_protocol.limits import MAX_BATCH_BYTES, MAX_BATCH_SIZE
from stoker_protocol.messages import wire
from stoker_protocol.messages.orders import Read
from stoker_protocol.messages.tasks import Done, Lost, Notice, Ready, Report, Returned, Task
from stoker_protocol.messages.windows import Chore, Items
from stoker_protocol.shipping.differences import drift
from stoker_worker.server.core import Server
from stoker_worker.service.data_sender import DataSender
from stoker_worker.service.jobs import Jobs
from stoker_worker.service.result_ring import Budget, ResultRing
from stoker_worker.service.standby import ids
from stoker_worker.service.usage import Usage, is_profilers

_MAX_TASKS = 1 << 16


class Peer(Protocol):
    """The feed's session."""

    trainer: str
    usage: Usage
    budget: Budget
    data_sender: DataSender | None  # None on ipc://

    def send(self, message: wire.FromWorker, fds: Sequence[int] = ()) -> None: ...


class RemoteFeed:
    """Takes over `ring`, the trainer's own, which it has only on ipc://."""

    preloads = False

    def __init__(
        self, peer: Peer, server: Server, jobs: Jobs, executors: int, opened: wire.Open, ring: int | None
    ) -> None:
        self.id = next(ids)
        self.owed: set[int] = set()  # tasks
        self._peer = peer
        self._server = server
        self._jobs = jobs
        self._opened = opened
        self._ring = ring
        self._submitted: dict[int, Task] = {}
        self._result_ring = peer.data_sender and ResultRing(
            opened.feed, peer.budget, peer.data_sender, self._submit, self._tell
        )
        loader = opened.loader or wire.Loader(opened.manifest.name)
        self.priority = loader.priority
        self.author = opened.manifest.author or peer.trainer.rpartition(":")[0]  # release 0.1 has only a host
        self._job = jobs.join(opened.manifest, opened.max_age, self, opened.stamps)
        fd = self._result_ring.view.fd if self._result_ring else -1 if ring is None else ring
        timeout = opened.sample_timeout
        server.open_feed(self.id, self._job.id, fd, executors, timeout, self._report, id(peer), self.priority)
        self.account = peer.usage.open(self.id, peer.trainer, loader, opened.manifest.name)
        self.profiling = is_profilers(opened.manifest.name)

    def shipped(self, fd: int, env: dict[str, str]) -> None:
        self._jobs.shipped(self._job, fd, env)

    def supplied(self, packages: wire.Packages, fd: int) -> None:
        self._job.packages.supplied(self, packages, fd)

    def run(self, run: wire.Run, take_upload: Callable[[int], int]) -> None:
        task = run.task
        _check(task)
        if (
            task.id in self.owed
            or len(self.owed) >= _MAX_TASKS
            or not (self._result_ring or self._ring is not None)
        ):
            raise ValueError("a task that was sent twice, without credit, or without a ring")
        self.owed.add(task.id)
        if self._result_ring:
            self._result_ring.run(run, {offset: take_upload(upload) for offset, upload in run.uploads})
        else:
            self._submit(task)

    def cancel(self) -> None:
        if self._result_ring:
            self._result_ring.cancel()
        self._server.cancel(self.id)

    def forget(self, before: int) -> None:
        if self._result_ring:
            self._result_ring.forget(before)

    def close(self) -> None:
        self._server.close_feed(self.id)
        self._peer.usage.close(self.id)
        self._jobs.leave(self._job, self)
        if self._result_ring:
            self._result_ring.close()
        if self._ring is not None:
            os.close(self._ring)

    # As a user of its job.

    def send_job(self) -> None:
        self._peer.send(wire.Want(self._opened.feed, self._jobs.memory))

    @property
    def has_any_installed(self) -> bool:
        return bool(self._opened.installed)

    def has_installed(self, module: str) -> bool:
        return module.partition(".")[0] in self._opened.installed

    def send_packages(self, need: wire.Need, most: int) -> None:
        self._peer.send(wire.Want(self._opened.feed, most, need))

    def notice(self, notice: Notice) -> None:
        self._tell(notice)

    def retired(self) -> None:
        pass

    def _submit(self, task: Task) -> None:
        task.feed = self.id
        self._submitted[task.id] = task
        self._server.submit(task)

    def _report(self, report: Report, fds: list[int]) -> None:
        if isinstance(report, Done | Lost | Returned):
            task = self._submitted.pop(report.task)
            if isinstance(report, Done):
                self.account.done(task, report)
            if self._result_ring:
                self._result_ring.ended(report, report.task, fds)
                return
        if isinstance(report, Ready):
            self._compare(report)
            report = Ready(report.info, live=report.live, packages=self._job.packages.stamps)
        self._tell(report, fds)

    def _compare(self, ready: Ready) -> None:
        """Names what could make this worker's batches differ from the trainer's own."""
        libraries, variables = self._opened.manifest.libraries, self._opened.manifest.variables
        versions = [
            f"{n} {v}, not {libraries[n]}" for n, v in ready.libraries.items() if libraries.get(n, v) != v
        ]
        if versions:
            self._tell(
                Notice(logging.WARNING, f"its libraries differ from the trainer's: {'; '.join(versions)}")
            )
        if notice := drift(variables, ready.variables):
            self._tell(notice)

    def _tell(self, report: Report | wire.Sending, fds: Sequence[int] = ()) -> None:
        if isinstance(report, wire.Sending):
            self.owed.discard(report.done.task)
            self._peer.send(report)
            return
        if isinstance(report, Done | Lost | Returned):
            self.owed.discard(report.task)
        self._peer.send(wire.About(self._opened.feed, report), fds)


def _check(task: Task) -> None:
    """Before any memory is reserved for it."""
    layout = task.layout
    sizes = [task.spare.size if task.spare else 0, *(layout.widths if layout else ())]
    if not 0 <= task.first < task.stop <= task.order.rows <= MAX_BATCH_SIZE or min(sizes) < 0:
        raise ValueError("a task with impossible rows")
    if layout and (layout.row_bytes != sum(layout.widths) or layout.size(task.order.rows) > MAX_BATCH_BYTES):
        raise ValueError("a task with an impossible layout")
    if task.rows and not (
        len(task.rows) == task.stop - task.first
        and all(low < high for low, high in itertools.pairwise((-1, *task.rows, task.order.rows)))
    ):
        raise ValueError("a task with impossible rows")
    if task.share and (task.parts is not None or isinstance(task.order, Read | Chore | Items)):
        raise ValueError("a task that cannot be shared")
    if sizes[0] > 2 * MAX_BATCH_BYTES or not 0 <= (task.seconds or 0) < 1e9:
        raise ValueError("a task of an impossible size")
