"""One worker, as a receiver sees it: dialled until it answers, and again whenever it is lost."""

import functools
import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from stoker.receiver.messages import ClusterSettings
from stoker.receiver.remote.transports.base import DIAL_SECONDS, DataPath, Problem, WorkerConnection
from stoker.receiver.remote.transports.ipc import IpcConnection
from stoker.receiver.remote.transports.transfer import Transfer
from stoker.receiver.remote.transports.uploads import Uploads
from stoker_protocol.messages import mismatch, wire
from stoker_protocol.messages.tasks import Broken, Fault, Manifest, Notice, Ready, Report
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.printable import label
from stoker_protocol.ring import memfd
from stoker_protocol.shipping.snapshot_link import SnapshotLink
from stoker_protocol.system.loop import Loop
from stoker_protocol.system.syscalls import memfd_create
from stoker_protocol.version import RELEASE

if TYPE_CHECKING:
    from stoker.receiver.remote.transports.tcp import TcpConnection
    from stoker_protocol.shipping.parcels import Parcel

QUIET_SECONDS = 1.0
LOST_SECONDS = 10.0
_TICK_SECONDS = 0.1
_PING_SECONDS = 5.0
_ECHO_SECONDS = 0.5  # between pings, while a feed is open
_ECHOES = 5
_REDIAL_SECONDS = 0.1, 1.0  # at first, and at most
_REDIAL_AFTER_REFUSAL_SECONDS = 5.0


class FeedOwner(Protocol):
    """Whoever has a feed open on a worker."""

    snapshot: SnapshotLink

    def reported(self, worker: "RemoteWorker", report: Report, fds: list[int]) -> None: ...

    def sending(self, worker: "RemoteWorker", sending: wire.Sending) -> Transfer | None:
        """None to drop the bytes unread."""


class RemoteWorker:
    """`changed` is called when it comes up, goes down, falls quiet or is heard again, or begins to drain."""

    def __init__(
        self,
        loop: Loop,
        endpoint: Endpoint,
        settings: ClusterSettings,
        changed: Callable[["RemoteWorker"], None],
    ) -> None:
        self.endpoint = endpoint
        self.direct = endpoint.port is None  # on ipc://, so that it writes into the ring itself
        self.home = f"worker {endpoint}"  # frozen: the homes of cached samples are hashed from it
        self.welcome: wire.Welcome | None = None  # while it is up
        self.problem: Problem | None = None  # None while it is up, or being dialled for the first time
        self.quiet = self.draining = False
        self.running: dict[int, tuple[int, int, float]] = {}  # by feed: a task, its row, its seconds there
        self._loop = loop
        self._settings = settings
        self._changed = changed
        self._connection: WorkerConnection | None = None
        self._tcp: TcpConnection | None = None
        self._closed = False
        self._ucx_failure = ""  # in the last attempt, so that "auto" goes without it in the next
        self._delay = _REDIAL_SECONDS[0]
        self._heard = self._pinged = self._ticked = 0.0
        self._round_trips: deque[float] = deque(maxlen=_ECHOES)
        self._ids = itertools.count()
        self._owners: dict[int, FeedOwner] = {}
        # What each feed was opened with, until its job is known to have this trainer's packages.
        self._opened: dict[int, tuple[wire.Open, list[int]]] = {}
        self._wanted: dict[int, int] = {}  # feeds whose job is not packed yet, and the bytes that it may have
        self._inquiries: dict[int, Callable[[wire.Status | None], None]] = {}
        self._uploads = Uploads(self.send)
        self._dial()

    @property
    def data_path(self) -> DataPath | None:
        """While it is up, unless it is direct."""
        return self._tcp.data_path if self._tcp else None

    @property
    def round_trip(self) -> float:
        """The least of the last few, since either end may be busy. 0 for a worker of release 0.1."""
        return min(self._round_trips, default=0.0)

    def __str__(self) -> str:
        return f"worker {self.endpoint}"

    def send(self, message: wire.ToWorker, *fds: int) -> None:
        if self._connection:
            self._connection.send(message, [os.dup(fd) for fd in fds])

    def open_feed(
        self,
        owner: FeedOwner,
        max_age: float | None,
        timeout: float | None,
        ring: int | None,
        loader: wire.Loader | None = None,
    ) -> int:
        """The feed lasts until `close_feed`, or until the worker goes down."""
        feed = next(self._ids)
        self._owners[feed] = owner
        assert owner.snapshot.manifest
        rings = [ring] if self.direct and ring is not None else []
        opened = wire.Open(feed, owner.snapshot.manifest, max_age, timeout, loader)
        if self.welcome and self.welcome.packages:
            opened.installed = owner.snapshot.installed
            self._opened[feed] = opened, rings
        elif self.welcome and (named := ", ".join(opened.manifest.packages)):
            text = (
                f"its job goes without the trainer's {named}: Stoker {self.welcome.release} takes no packages"
            )
            self._loop.soon(lambda: self.received(wire.About(feed, Notice(logging.WARNING, text)), []))
        self.send(opened, *rings)
        return feed

    def close_feed(self, feed: int) -> None:
        self._wanted.pop(feed, None)
        self._opened.pop(feed, None)
        if self._owners.pop(feed, None):
            self.send(wire.Close(feed))

    def run(self, run: wire.Run, reads: dict[int, memoryview]) -> None:
        """`reads` has the slots that the task needs from the ring, by offset."""
        if not reads:
            self.send(run)
            return
        # A copy, since a cancelled task's slots may be reused before they have been sent.
        run.uploads = tuple(
            (offset, self._uploads.add(memoryview(bytes(view)))) for offset, view in reads.items()
        )
        self._uploads.then(lambda: self.send(run))

    def inquire(self, evict: Manifest | None, then: Callable[[wire.Status | None], None]) -> None:
        """`then` gets None if the worker goes down first."""
        inquiry = next(self._ids)
        self._inquiries[inquiry] = then
        self.send(wire.Inquire(inquiry, evict))

    def ship_wanted(self) -> None:
        """Call it when an owner's snapshot has been packed."""
        for feed in list(self._wanted):
            snapshot = self._owners[feed].snapshot
            if snapshot.payload is None:
                snapshot.ask_for_payload()
                continue
            size, most = os.fstat(snapshot.payload).st_size, self._wanted.pop(feed)
            if size > most:
                sizes = f"it takes {size >> 20:,} MiB, and the worker's --memory is {most >> 20:,} MiB"
                fault = Fault(f"cannot be shipped: {sizes}. Raise that, or load less")
                self._loop.soon(functools.partial(self.received, wire.About(feed, Broken(fault)), []))
            elif self.direct:
                self.send(wire.Ship(feed, None, snapshot.env), snapshot.payload)
            else:
                content = memfd.map_file(snapshot.payload, size)
                ship = wire.Ship(feed, self._uploads.add(content), snapshot.env)
                self._uploads.then(functools.partial(self.send, ship))

    def close(self) -> None:
        self._closed = True
        self.disconnected(Problem("has left the cluster"))

    # As the owner of its connection.

    def connected(self, welcome: wire.Welcome) -> None:
        if welcome.version not in wire.VERSIONS:
            theirs = f"runs Stoker {welcome.release[:20]} with protocol {welcome.version}"
            text = f"{theirs}, which the trainer's Stoker {RELEASE} lacks: {mismatch.ADVICE}"
            self.disconnected(Problem(text, "mismatch"))
            return
        self.welcome, self.problem, self._delay = welcome, None, _REDIAL_SECONDS[0]
        self._heard = self._ticked = time.monotonic()
        self._round_trips.clear()
        self._ping()
        self._ucx_failure = ""
        self._tick(welcome)
        self._changed(self)

    def disconnected(self, problem: Problem) -> None:
        if self._connection:
            self._connection.close()
        if self._tcp:
            self._ucx_failure = self._tcp.ucx_failure or self._ucx_failure
        self._connection = self._tcp = self.welcome = None
        self.problem, self.quiet, self.draining = problem, False, False
        self._owners.clear()
        self._wanted.clear()
        self._opened.clear()
        self._uploads = Uploads(self.send)
        while self._inquiries:
            self._inquiries.popitem()[1](None)
        self._loop.later(
            self._delay if problem.kind == "later" else _REDIAL_AFTER_REFUSAL_SECONDS, self._dial
        )
        self._delay = min(2 * self._delay, _REDIAL_SECONDS[1])
        self._changed(self)

    def received(self, message: wire.FromWorker, fds: list[int]) -> None:
        self._heard = time.monotonic()
        match message:
            case wire.About(report=Ready(packages=shipped)) if self._reopened(message.feed, shipped):
                pass
            case wire.About(report=Notice(packages=shipped)) if shipped:
                if message.feed not in self._opened:  # or else its Ready has them too
                    self._reopened(message.feed, shipped)
            case wire.About() if message.feed in self._owners:
                self._owners[message.feed].reported(self, message.report, fds)
                return
            case wire.Sending() if self._tcp:
                self._expect(self._tcp, message)
            case wire.Ping(echo=float(sent)):
                self._round_trips.append(min(max(0.0, self._heard - sent), QUIET_SECONDS))
            case wire.Ping():
                self.running = {each[0]: each[1:] for each in message.running}
            case wire.Want(need=wire.Need() as need) if message.feed in self._owners:
                from stoker.receiver.remote import package_sender

                folders = self._owners[message.feed].snapshot.package_folders
                then = functools.partial(self._ship_packages, message.feed)
                package_sender.pack(self._loop, folders, need, message.most, then)
            case wire.Refusal():
                self.disconnected(Problem(message.reason, message.kind))
            case wire.Want() if message.feed in self._owners:
                self._wanted[message.feed] = message.most
                self.ship_wanted()
            case wire.Stored():
                self._uploads.stored(message.total)
            case wire.Status() if message.id in self._inquiries:
                self._inquiries.pop(message.id)(message)
            case wire.Draining():
                self.draining = True
                self._changed(self)
        for fd in fds:
            os.close(fd)

    def _ship_packages(self, feed: int, parcel: "Parcel") -> None:
        if feed not in self._owners:
            return
        if self.direct:
            with open(memfd_create("stoker-packages"), "wb") as file:
                file.write(parcel)
                file.flush()
                self.send(wire.Ship(feed, None, {}, parcel.answer), file.fileno())
        else:
            ship = wire.Ship(feed, self._uploads.add(memoryview(parcel)), {}, parcel.answer)
            self._uploads.then(functools.partial(self.send, ship))

    def _reopened(self, feed: int, shipped: dict[str, str]) -> bool:
        """A warm job may have its packages from before the trainer's were upgraded. It is then rebuilt, once.
        After that they are another trainer's, of the same job."""
        first = self._opened.pop(feed, None)
        if not shipped or feed not in self._owners:
            return False
        from stoker.receiver.remote import package_sender

        stamps = package_sender.differing(self._owners[feed].snapshot.package_folders, shipped)
        if stamps and first:
            self.send(wire.Close(feed))
            self.send(replace(first[0], stamps=stamps), *first[1])
        elif stamps:
            text = (
                f"its job has another trainer's copy of {label(', '.join(stamps), 200)}, which differs from "
                "this one's. To have a job with your own, name its module in `ship`"
            )
            self._owners[feed].reported(self, Notice(logging.WARNING, text), [])
        return bool(stamps and first)

    def _expect(self, connection: "TcpConnection", sending: wire.Sending) -> None:
        owner = self._owners.get(sending.feed)
        try:
            transfer = owner.sending(self, sending) if owner else None
        except ValueError as error:
            self.disconnected(Problem(f"announced {error}"))
            return
        connection.expect(transfer or Transfer(sending.spans or [sending.row_bytes + sending.blob_bytes]))

    def _dial(self) -> None:
        if self._closed:
            return
        settings = self._settings
        if self.direct:
            connection: WorkerConnection = IpcConnection(self._loop, self, self.endpoint, settings.tokens)
        else:
            from stoker.receiver.remote.transports.tcp import (
                TcpConnection,  # ZeroMQ, which ipc:// can do without
            )

            connection = self._tcp = TcpConnection(
                self._loop, self, self.endpoint, settings, self._ucx_failure
            )
        self._connection = connection
        self._loop.later(2 * DIAL_SECONDS, lambda: self._give_up(connection))

    def _give_up(self, connection: WorkerConnection) -> None:
        if self._connection is connection and self.welcome is None:
            self.disconnected(self._tcp.stuck_at() if self._tcp else Problem("does not answer: it is frozen"))

    def _ping(self) -> None:
        self._pinged = time.monotonic()
        self.send(wire.Ping(echo=self._pinged))

    def _tick(self, welcome: wire.Welcome) -> None:
        if self.welcome is not welcome:
            return
        now = time.monotonic()
        # Time for which this process stood still is not the worker's silence.
        awake_since = now if now - self._ticked > QUIET_SECONDS else 0.0
        self._heard, self._ticked = max(self._heard, awake_since), now
        silence = now - self._heard
        if self._tcp and (data_reader := self._tcp.data_reader) and data_reader.expecting:
            data_reader.progress_at = max(data_reader.progress_at, awake_since)
            # Progress shows only as a frame ends. Copying a slow link's tasks would slow it further.
            silence = max(
                silence, now - data_reader.progress_at - min(2 * data_reader.frame_seconds, LOST_SECONDS)
            )
        if silence > LOST_SECONDS:
            self.disconnected(
                Problem(f"has been silent for {LOST_SECONDS:.0f} s: it is frozen, or its link is cut")
            )
            return
        self._loop.later(_TICK_SECONDS if self._owners else wire.PING_SECONDS, lambda: self._tick(welcome))
        if now - self._pinged > (_ECHO_SECONDS if self._owners else _PING_SECONDS):
            self._ping()
        if self.quiet != (silence > QUIET_SECONDS):
            self.quiet = not self.quiet
            self._changed(self)
