"""Carries out the methods of a `stoker.Cluster`: connect, list the workers, warm a job, or evict one.

A "glance", for `stoker top`, lists workers without waiting for those that have fallen quiet.
"""

import os
import time
from collections.abc import Callable

from stoker.receiver.messages import AdminRequest, Answer, WorkerStatus
from stoker.receiver.remote import worker_set
from stoker.receiver.remote.fault_advice import blamed
from stoker.receiver.remote.remote_worker import RemoteWorker
from stoker.receiver.remote.worker_set import WorkerSet
from stoker_protocol.messages import wire
from stoker_protocol.messages.tasks import Broken, Notice, Ready, Report
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.shipping.snapshot_link import SnapshotLink
from stoker_protocol.system.loop import Link, Loop

# Containers often have the same pids.
_SALT = f"{os.uname().nodename} {os.getpid()}"


class Admin:
    """The receiver's end of one Cluster, which has one request at a time. A new one replaces the last."""

    def __init__(self, loop: Loop, cluster: WorkerSet, fd: int, on_closed: Callable[[], object]) -> None:
        self.snapshot: SnapshotLink  # of the request, if it has one
        self._loop = loop
        self._cluster = cluster
        self._on_closed = on_closed
        self._link: Link[AdminRequest] = Link(loop, fd, AdminRequest, lambda *_: None, self._close)
        self._request: AdminRequest | None = None
        self._answer = Answer(0)
        self._asked: set[RemoteWorker] = set()
        self._awaited: dict[RemoteWorker, int | None] = {}  # with the feed that warms it
        self._deadline = 0.0
        self._wants_all = False
        cluster.join(self)

    def wanted(self, endpoints: list[Endpoint]) -> list[Endpoint]:
        return endpoints if self._wants_all else worker_set.subset(endpoints, _SALT, worker_set.FIRST_SUBSET)

    def changed(self, worker: RemoteWorker | None) -> None:
        if worker and not worker.welcome:
            self._asked.discard(worker)  # ask again if it comes back
            if self._awaited.pop(worker, None) is not None:
                self._wait_anew()
        self._proceed()

    def reported(self, worker: RemoteWorker, report: Report, fds: list[int]) -> None:
        if isinstance(report, Notice):
            self._link.send(Notice(report.level, f"{worker}: {report.text}"))
        elif isinstance(report, Ready | Broken) and (feed := self._awaited.pop(worker, None)) is not None:
            worker.close_feed(feed)
            if isinstance(report, Broken):
                self._answer.failure = Broken(blamed(report.fault, worker))
            self._proceed()

    def sending(self, worker: RemoteWorker, sending: wire.Sending) -> None:
        return None

    def begin(self, request: AdminRequest, snapshot: SnapshotLink | None) -> None:
        self._finish(send=False)
        self._request, self._answer = request, Answer(request.id)
        self._wait_anew()
        if snapshot:
            self.snapshot = snapshot
            self.snapshot.listeners.append(self._proceed)
        self._wants_all = request.verb != "connect"
        self._cluster.review()
        self._proceed()

    def _wait_anew(self) -> None:
        timeout = self._cluster.settings.timeout
        self._deadline = time.monotonic() + timeout
        self._loop.later(min(timeout, 1e6), self._proceed)

    def _proceed(self) -> None:
        request, cluster = self._request, self._cluster
        if request is None:
            return
        warming = request.verb == "warm"
        up = [
            worker
            for worker in cluster.workers.values()
            if worker.welcome and not (warming and worker.draining)
        ]
        overdue = time.monotonic() >= self._deadline
        if request.job is not None and self.snapshot.fault:
            self._answer.failure = Broken(self.snapshot.fault)
        elif not up and not self._awaited and request.verb not in ("workers", "glance"):
            if not cluster.refused and not overdue:
                return
            waited = f"has had no worker for {cluster.settings.timeout:g} s"
            self._answer.failure = cluster.failure("cannot be used" if cluster.refused else waited)
        elif request.verb != "connect":
            if request.job is not None and self.snapshot.manifest is None:
                return
            for worker in up:
                self._ask(worker, request)
                worker.ship_wanted()
            awaited = [worker for worker in self._awaited if not (worker.quiet and request.verb == "glance")]
            if awaited or not (cluster.settled or overdue):
                return
        self._finish(send=True)

    def _ask(self, worker: RemoteWorker, request: AdminRequest) -> None:
        welcome = worker.welcome
        if worker in self._asked or welcome is None:
            return
        self._asked.add(worker)
        if request.verb == "warm":
            self._awaited[worker] = worker.open_feed(self, None, None, None)
            return

        data_path = str(worker.data_path or "shared memory")

        def heard(status: wire.Status | None) -> None:
            if self._request is request:
                self._awaited.pop(worker, None)
                if status:
                    self._answer.workers.append(
                        WorkerStatus(str(worker.endpoint), welcome, worker.draining, status, data_path)
                    )
                self._proceed()

        self._awaited[worker] = None
        worker.inquire(self.snapshot.manifest if request.verb == "evict" else None, heard)

    def _finish(self, *, send: bool) -> None:
        request, self._request = self._request, None
        if send:
            self._answer.problems = self._cluster.problems()
            self._link.send(self._answer)
        if request and request.job is not None and self._proceed in self.snapshot.listeners:
            self.snapshot.listeners.remove(self._proceed)
        for worker, feed in self._awaited.items():
            if feed is not None:
                worker.close_feed(feed)
        self._awaited.clear()
        self._asked.clear()

    def _close(self) -> None:
        self._finish(send=False)
        self._cluster.leave(self)
        self._on_closed()
