"""The methods of a `stoker.Cluster`, carried out: wait for a first pod, list pods, warm a job, evict one.

A "glance", for `stoker top`, lists pods without waiting for those that have fallen quiet.
"""

import os
import time
from collections.abc import Callable

from stoker.receiver.messages import Answer, Errand, PodStatus
from stoker.receiver.remote import members
from stoker.receiver.remote.blame import blamed
from stoker.receiver.remote.members import Members
from stoker.receiver.remote.pod import Pod
from stoker_protocol import wire
from stoker_protocol.addresses import Place
from stoker_protocol.loop import Link, Loop
from stoker_protocol.messages import Broken, Notice, Ready, Report
from stoker_protocol.parcel import Parcel

# Containers often have the same pids.
_SALT = f"{os.uname().nodename} {os.getpid()}"


class Desk:
    """The receiver's end of one Cluster, which has one errand at a time. A new one replaces the last."""

    def __init__(self, loop: Loop, cluster: Members, fd: int, on_closed: Callable[[], object]) -> None:
        self.parcel: Parcel  # of the errand, if it has one
        self._loop = loop
        self._cluster = cluster
        self._on_closed = on_closed
        self._link: Link[Errand] = Link(loop, fd, Errand, lambda *_: None, self._close)
        self._errand: Errand | None = None
        self._answer = Answer(0)
        self._asked: set[Pod] = set()
        self._awaited: dict[Pod, int | None] = {}  # with the feed that warms it
        self._deadline = 0.0
        self._wants_all = False
        cluster.join(self)

    def wanted(self, places: list[Place]) -> list[Place]:
        return places if self._wants_all else members.subset(places, _SALT, members.FIRST_SUBSET)

    def changed(self, pod: Pod | None) -> None:
        if pod and not pod.welcome:
            self._asked.discard(pod)  # ask again if it comes back
            if self._awaited.pop(pod, None) is not None:
                self._wait_anew()
        self._proceed()

    def reported(self, pod: Pod, report: Report, fds: list[int]) -> None:
        if isinstance(report, Notice):
            self._link.send(Notice(report.level, f"{pod}: {report.text}"))
        elif isinstance(report, Ready | Broken) and (feed := self._awaited.pop(pod, None)) is not None:
            pod.close_feed(feed)
            if isinstance(report, Broken):
                self._answer.failure = Broken(blamed(report.fault, pod))
            self._proceed()

    def sending(self, pod: Pod, sending: wire.Sending) -> None:
        return None

    def begin(self, errand: Errand, parcel: Parcel | None) -> None:
        self._finish(send=False)
        self._errand, self._answer = errand, Answer(errand.id)
        self._wait_anew()
        if parcel:
            self.parcel = parcel
            self.parcel.listeners.append(self._proceed)
        self._wants_all = errand.verb != "connect"
        self._cluster.review()
        self._proceed()

    def _wait_anew(self) -> None:
        timeout = self._cluster.settings.timeout
        self._deadline = time.monotonic() + timeout
        self._loop.later(min(timeout, 1e6), self._proceed)

    def _proceed(self) -> None:
        errand, cluster = self._errand, self._cluster
        if errand is None:
            return
        warming = errand.verb == "warm"
        up = [pod for pod in cluster.pods.values() if pod.welcome and not (warming and pod.draining)]
        overdue = time.monotonic() >= self._deadline
        if errand.job is not None and self.parcel.fault:
            self._answer.failure = Broken(self.parcel.fault)
        elif not up and not self._awaited and errand.verb not in ("workers", "glance"):
            if not cluster.refused and not overdue:
                return
            waited = f"has had no worker for {cluster.settings.timeout:g} s"
            self._answer.failure = cluster.failure("cannot be used" if cluster.refused else waited)
        elif errand.verb != "connect":
            if errand.job is not None and self.parcel.manifest is None:
                return
            for pod in up:
                self._ask(pod, errand)
                pod.ship_wanted()
            awaited = [pod for pod in self._awaited if not (pod.quiet and errand.verb == "glance")]
            if awaited or not (cluster.settled or overdue):
                return
        self._finish(send=True)

    def _ask(self, pod: Pod, errand: Errand) -> None:
        welcome = pod.welcome
        if pod in self._asked or welcome is None:
            return
        self._asked.add(pod)
        if errand.verb == "warm":
            self._awaited[pod] = pod.open_feed(self, None, None, None)
            return

        way = str(pod.way or "shared memory")

        def heard(status: wire.Status | None) -> None:
            if self._errand is errand:
                self._awaited.pop(pod, None)
                if status:
                    self._answer.pods.append(PodStatus(str(pod.place), welcome, pod.draining, status, way))
                self._proceed()

        self._awaited[pod] = None
        pod.inquire(self.parcel.manifest if errand.verb == "evict" else None, heard)

    def _finish(self, *, send: bool) -> None:
        errand, self._errand = self._errand, None
        if send:
            self._answer.problems = self._cluster.problems()
            self._link.send(self._answer)
        if errand and errand.job is not None and self._proceed in self.parcel.listeners:
            self.parcel.listeners.remove(self._proceed)
        for pod, feed in self._awaited.items():
            if feed is not None:
                pod.close_feed(feed)
        self._awaited.clear()
        self._asked.clear()

    def _close(self) -> None:
        self._finish(send=False)
        self._cluster.leave(self)
        self._on_closed()
