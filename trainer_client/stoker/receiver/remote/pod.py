"""One worker, as a receiver sees it: dialled until it answers, and again whenever it is lost."""

import functools
import itertools
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from stoker.receiver.messages import ClusterSettings
from stoker.receiver.remote.ipc_line import IpcLine
from stoker.receiver.remote.line import DIAL_SECONDS, Line, Problem, Way
from stoker.receiver.remote.transfer import Transfer
from stoker.receiver.remote.uploads import Uploads
from stoker_protocol import shared_memory, wire
from stoker_protocol.addresses import Place
from stoker_protocol.loop import Loop
from stoker_protocol.messages import Broken, Fault, Manifest, Report
from stoker_protocol.parcel import Parcel

if TYPE_CHECKING:
    from stoker.receiver.remote.tcp_line import TcpLine

QUIET_SECONDS = 1.0
LOST_SECONDS = 10.0
_TICK_SECONDS = 0.1
_PING_SECONDS = 5.0
_REDIAL_SECONDS = 0.1, 1.0  # at first, and at most
_REDIAL_AFTER_REFUSAL_SECONDS = 5.0


class Tenant(Protocol):
    """Whoever has a feed open on a pod."""

    parcel: Parcel

    def reported(self, pod: "Pod", report: Report, fds: list[int]) -> None: ...

    def sending(self, pod: "Pod", sending: wire.Sending) -> Transfer | None:
        """None to drop the bytes unread."""


class Pod:
    """`changed` is called when it comes up, goes down, falls quiet or is heard again, or begins to drain."""

    def __init__(
        self, loop: Loop, place: Place, settings: ClusterSettings, changed: Callable[["Pod"], None]
    ) -> None:
        self.place = place
        self.direct = place.port is None
        self.welcome: wire.Welcome | None = None  # while it is up
        self.problem: Problem | None = None  # None while it is up, or being dialled for the first time
        self.quiet = self.draining = False
        self.running: dict[
            int, tuple[int, int, float]
        ] = {}  # by feed: a task, its row, and its seconds there
        self._loop = loop
        self._settings = settings
        self._changed = changed
        self._line: Line | None = None
        self._tcp: TcpLine | None = None
        self._closed = False
        self._ucx_failure = ""  # in the last attempt, so that "auto" goes without it in the next
        self._delay = _REDIAL_SECONDS[0]
        self._heard = self._pinged = self._ticked = 0.0
        self._ids = itertools.count()
        self._tenants: dict[int, Tenant] = {}
        self._wanted: dict[int, int] = {}  # feeds whose job is not packed yet, and the bytes that it may have
        self._inquiries: dict[int, Callable[[wire.Status | None], None]] = {}
        self._uploads = Uploads(self.send)
        self._dial()

    @property
    def way(self) -> Way | None:
        """While it is up, unless it is direct."""
        return self._tcp.way if self._tcp else None

    def __str__(self) -> str:
        return f"worker {self.place}"

    def send(self, message: wire.ToWorker, *fds: int) -> None:
        if self._line:
            self._line.send(message, [os.dup(fd) for fd in fds])

    def open_feed(
        self,
        tenant: Tenant,
        max_age: float | None,
        timeout: float | None,
        ring: int | None,
        loader: wire.Loader | None = None,
    ) -> int:
        """The feed lasts until `close_feed`, or until the pod goes down."""
        feed = next(self._ids)
        self._tenants[feed] = tenant
        assert tenant.parcel.manifest
        rings = [ring] if self.direct and ring is not None else []
        self.send(wire.Open(feed, tenant.parcel.manifest, max_age, timeout, loader), *rings)
        return feed

    def close_feed(self, feed: int) -> None:
        self._wanted.pop(feed, None)
        if self._tenants.pop(feed, None):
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
        """`then` gets None if the pod goes down first."""
        inquiry = next(self._ids)
        self._inquiries[inquiry] = then
        self.send(wire.Inquire(inquiry, evict))

    def ship_wanted(self) -> None:
        """Call it when a tenant's parcel has been packed."""
        for feed in list(self._wanted):
            parcel = self._tenants[feed].parcel
            if parcel.payload is None:
                parcel.ask_for_payload()
                continue
            size, most = os.fstat(parcel.payload).st_size, self._wanted.pop(feed)
            if size > most:
                sizes = f"it takes {size >> 20:,} MiB, and the worker's --memory is {most >> 20:,} MiB"
                fault = Fault(f"cannot be shipped: {sizes}. Raise that, or load less")
                self._loop.soon(functools.partial(self.line_message, wire.About(feed, Broken(fault)), []))
            elif self.direct:
                self.send(wire.Ship(feed, None, parcel.env), parcel.payload)
            else:
                content = shared_memory.map_file(parcel.payload, size)
                ship = wire.Ship(feed, self._uploads.add(content), parcel.env)
                self._uploads.then(functools.partial(self.send, ship))

    def close(self) -> None:
        self._closed = True
        self.line_down(Problem("has left the cluster"))

    # As the owner of its line.

    def line_up(self, welcome: wire.Welcome) -> None:
        self.welcome, self.problem, self._delay = welcome, None, _REDIAL_SECONDS[0]
        self._heard = self._pinged = self._ticked = time.monotonic()
        self._ucx_failure = ""
        self._tick(welcome)
        self._changed(self)

    def line_down(self, problem: Problem) -> None:
        if self._line:
            self._line.close()
        if self._tcp:
            self._ucx_failure = self._tcp.ucx_failure or self._ucx_failure
        self._line = self._tcp = self.welcome = None
        self.problem, self.quiet, self.draining = problem, False, False
        self._tenants.clear()
        self._wanted.clear()
        self._uploads = Uploads(self.send)
        while self._inquiries:
            self._inquiries.popitem()[1](None)
        self._loop.later(
            self._delay if problem.kind == "later" else _REDIAL_AFTER_REFUSAL_SECONDS, self._dial
        )
        self._delay = min(2 * self._delay, _REDIAL_SECONDS[1])
        self._changed(self)

    def line_message(self, message: wire.FromWorker, fds: list[int]) -> None:
        self._heard = time.monotonic()
        match message:
            case wire.About() if message.feed in self._tenants:
                self._tenants[message.feed].reported(self, message.report, fds)
                return
            case wire.Sending() if self._tcp:
                self._expect(self._tcp, message)
            case wire.Ping():
                self.running = {each[0]: each[1:] for each in message.running}
            case wire.Want() if message.feed in self._tenants:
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

    def _expect(self, line: "TcpLine", sending: wire.Sending) -> None:
        tenant = self._tenants.get(sending.feed)
        try:
            transfer = tenant.sending(self, sending) if tenant else None
        except ValueError as error:
            self.line_down(Problem(f"announced {error}"))
            return
        line.expect(transfer or Transfer(sending.spans or [sending.row_bytes + sending.blob_bytes]))

    def _dial(self) -> None:
        if self._closed:
            return
        settings = self._settings
        if self.direct:
            line: Line = IpcLine(self._loop, self, self.place, settings.tokens)
        else:
            from stoker.receiver.remote.tcp_line import TcpLine  # ZeroMQ, which ipc:// can do without

            line = self._tcp = TcpLine(self._loop, self, self.place, settings, self._ucx_failure)
        self._line = line
        self._loop.later(2 * DIAL_SECONDS, lambda: self._give_up(line))

    def _give_up(self, line: Line) -> None:
        if self._line is line and self.welcome is None:
            self.line_down(self._tcp.stuck_at() if self._tcp else Problem("does not answer: it is frozen"))

    def _tick(self, welcome: wire.Welcome) -> None:
        if self.welcome is not welcome:
            return
        now = time.monotonic()
        # Time for which this process stood still is not the pod's silence.
        awake_since = now if now - self._ticked > QUIET_SECONDS else 0.0
        self._heard, self._ticked = max(self._heard, awake_since), now
        silence = now - self._heard
        if self._tcp and (inlet := self._tcp.inlet) and inlet.expecting:
            inlet.progress_at = max(inlet.progress_at, awake_since)
            # Progress shows only as a frame ends. Copying a slow link's tasks would slow it further.
            silence = max(silence, now - inlet.progress_at - min(2 * inlet.frame_seconds, LOST_SECONDS))
        if silence > LOST_SECONDS:
            self.line_down(
                Problem(f"has been silent for {LOST_SECONDS:.0f} s: it is frozen, or its link is cut")
            )
            return
        self._loop.later(_TICK_SECONDS if self._tenants else wire.PING_SECONDS, lambda: self._tick(welcome))
        if now - self._pinged > _PING_SECONDS:
            self._pinged = now
            self.send(wire.Ping())
        if self.quiet != (silence > QUIET_SECONDS):
            self.quiet = not self.quiet
            self._changed(self)
