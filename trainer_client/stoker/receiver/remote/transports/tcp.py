"""A connection to a worker on another machine: ZeroMQ under CURVE for control, and a second one for data."""

import contextlib
import functools
import ipaddress
import logging
import time
from collections.abc import Sequence

from msgspec import Struct

from stoker.receiver.messages import ClusterSettings
from stoker.receiver.remote.transports.base import (
    DIAL_SECONDS,
    HUNG_UP,
    ConnectionOwner,
    DataPath,
    Problem,
    RoutedEndpoint,
    Tunnel,
    hello,
    probe,
)
from stoker.receiver.remote.transports.curve_link import WRONG_TOKEN, CurveLink
from stoker.receiver.remote.transports.curve_reader import CurveDataReader
from stoker.receiver.remote.transports.data_reader import DataReader
from stoker.receiver.remote.transports.transfer import Transfer
from stoker.receiver.remote.transports.ucx_reader import UcxDataReader
from stoker.receiver.remote.transports.zmq_reader import ZmqDataReader
from stoker_protocol.messages import mismatch, wire
from stoker_protocol.messages.tasks import Notice
from stoker_protocol.net import tickets
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.net.ucx import devices
from stoker_protocol.net.zmq_sockets import CONTROL_FRAME
from stoker_protocol.system.channel import decode, encode
from stoker_protocol.system.loop import Loop
from stoker_protocol.version import RELEASE

# For the control connection to tell whether UCX has failed only because the worker is gone.
_GRACE_SECONDS = 0.25
# Tunnels break together, so their ends are told on a common beat. Told one by one, a task would go from each
# to the next, and be taken to kill workers.
_BEAT_SECONDS = 0.25

_warned_of: set[str] = set()  # the API servers and clusters whose slow way a loader has been told of


class _AnyWelcome(Struct, array_like=True, tag="Welcome"):
    """How the Welcome of every protocol begins."""

    version: int
    release: str


class TcpConnection:
    """`ucx_failure` is why an earlier attempt could not link over UCX."""

    def __init__(
        self,
        loop: Loop,
        owner: ConnectionOwner,
        endpoint: Endpoint,
        settings: ClusterSettings,
        ucx_failure: str,
    ) -> None:
        self.data_reader: DataReader | None = None
        self.data_path: DataPath | None = None  # once the data reader is linked
        self.ucx_failure = ""
        self._loop = loop
        self._owner = owner
        self._endpoint = endpoint
        self._tokens = settings.tokens
        self._encrypt = settings.encrypt
        self._asked = settings.transport
        self._why = ucx_failure  # "auto" takes ZeroMQ
        self._cluster = settings.address
        self._tunnel: Tunnel | None = None
        self._no_data_port = ""  # why the data connection goes to the listen port
        self._slow: tuple[str, str] | None = None  # what makes this a slow way, and the warning
        self._greeted = self._linked = self._up = self._closed = False
        self._control: CurveLink | None = None
        self._welcome: wire.Welcome | None = None
        self._messages: list[wire.ToWorker] = []
        self._early: list[wire.FromWorker] = []
        routed = isinstance(endpoint, RoutedEndpoint) and endpoint.find_way
        loop.in_thread(routed or functools.partial(probe, endpoint), self._found_way)

    def stuck_at(self) -> Problem:
        """Why it is not up yet."""
        if self._welcome and self._welcome.ucx:
            return self._no_link("timed out")._replace(kind="later")
        if self._welcome:
            return self._no_data(self._welcome)
        if self._greeted:
            return Problem(
                f"took the token, but not the greeting of Stoker {RELEASE}: it has frozen, or runs a release "
                f"with another protocol. If it does, {mismatch.ADVICE}"
            )
        if self._control and self._control.doubts_token:
            return WRONG_TOKEN
        return Problem("does not answer: it is frozen or down, or a firewall drops the port")

    def send(self, message: wire.ToWorker, fds: Sequence[int] = ()) -> None:
        self._messages.append(message)
        self._loop.soon(self._flush)
        if self._slow and isinstance(message, wire.Open):
            self._loop.soon(functools.partial(self._warn, message.feed, *self._slow))

    def expect(self, transfer: Transfer) -> None:
        assert self.data_reader
        self.data_reader.expect(transfer)

    def close(self) -> None:
        self._closed = True
        for part in (self._control, self.data_reader):
            if part:
                part.close()

    def _found_way(self, found: str | Tunnel | Problem) -> None:
        if isinstance(found, Problem):
            self._down(found)
        elif not self._closed:
            if isinstance(found, str):
                self._endpoint = Endpoint(found, self._endpoint.port)
            else:
                self._tunnel = found
            self._dial()

    def _dial(self) -> None:
        self._control = CurveLink(
            self._loop, self._address, self._tokens, CONTROL_FRAME, self._choose, self._read, self._broke
        )
        self._control.dial()

    def _address(self) -> str | Problem:
        if self._tunnel is None:
            return str(self._endpoint)
        return self._tunnel.failure or self._tunnel.address(self._endpoint.port or 0)

    def _warn(self, feed: int, cause: str, text: str) -> None:
        """A feed is the way to a trainer's log."""
        if not self._closed and cause not in _warned_of:
            _warned_of.add(cause)
            self._owner.received(wire.About(feed, Notice(logging.WARNING, text)), [])

    def _flush(self) -> None:
        messages, self._messages = self._messages, []
        if self._control and messages:
            self._control.send(encode(messages))

    def _read(self, packet: bytes) -> None:
        try:
            messages: list[wire.FromWorker] = decode(wire.FromWorker, packet)
        except ValueError as error:
            release = self._welcome.release if self._welcome else ""
            with contextlib.suppress(ValueError, IndexError):
                release = decode(_AnyWelcome, packet)[0].release
            self._mismatch(release, f"sent {error}")
            return
        for message in messages:
            if self._closed:
                return
            if isinstance(message, wire.Refusal):
                self._down(Problem(message.reason, message.kind))
            elif self._up:
                self._owner.received(message, [])
            elif isinstance(message, wire.Welcome) and self._welcome is None:
                self._open_data(message)
            elif self._linked:
                self._early.append(message)
            elif isinstance(message, wire.Linked) and self._welcome:
                self._linked = True
                self._come_up()

    def _choose(self) -> None:
        auto = self._asked == "auto"
        if self._tunnel:  # which UCX cannot pass
            self._greet(None)
            return
        if auto and self._encrypt:
            self._why = "UCX does not encrypt"
        elif auto and (obstacle := devices.obstacle(needs_rdma=True)):
            self._why = f"on this machine {obstacle}"
        if self._asked == "zmq" or (auto and self._why):
            self._greet(None)
        else:
            data_reader = self.data_reader = UcxDataReader(self._loop, self._acknowledge, self._ucx_broke)
            data_reader.link.open(self._greet, needs_rdma=auto)

    def _greet(self, ucx: wire.UcxEnd | None) -> None:
        greeting = hello(encrypt=self._encrypt)
        greeting.ucx, self._greeted = ucx, True
        self.send(greeting)

    def _open_data(self, welcome: wire.Welcome) -> None:
        if welcome.version not in wire.VERSIONS:
            self._mismatch(welcome.release, f"speaks protocol {welcome.version}")
            return
        if self._encrypt and len(welcome.key) != 32:
            self._down(Problem("does not encrypt, though encrypt=True asks for it", "mismatch"))
            return
        self._welcome = welcome
        if isinstance(self.data_reader, UcxDataReader):
            if welcome.ucx:
                self.data_reader.link.join(welcome.ucx, self._ucx_linked)
                return
            if not self._go_without_ucx(f"on the worker {welcome.no_ucx}"):
                return
        reporting = self._loop, self._acknowledge, self._zmq_broke
        if tunnel := self._tunnel:
            self.data_path = DataPath("zmq", "through the Kubernetes API server")
            self.data_reader = ZmqDataReader(*reporting, tunnel.dial(welcome.data_port), welcome)
            text = (
                f"there is a tunnel to it through the Kubernetes API server {tunnel.server}, as to any pod "
                "that has no route from here. That is slower: for full speed, run the trainer in the cluster"
            )
            self._slow = tunnel.server, text
        elif self._no_data_port and tickets.opens_listen_port(welcome.ticket):
            self.data_path = DataPath("zmq", "through the listen port", self._no_data_port)
            self.data_reader = CurveDataReader(*reporting, self._address, self._tokens, welcome)
            if not ipaddress.ip_address(self._endpoint.host).is_loopback:  # there it is a forward
                text = (
                    f"{self._no_data_port}, so batches take the listen port. That is slower: open that port"
                )
                self._slow = self._cluster, text
        else:
            self.data_path = DataPath("zmq", why=self._why)
            endpoint = Endpoint(self._endpoint.host, welcome.data_port)
            self.data_reader = ZmqDataReader(*reporting, endpoint, welcome)
            self._loop.later(DIAL_SECONDS, lambda: self._try_listen_port(welcome))

    def _try_listen_port(self, welcome: wire.Welcome) -> None:
        """If the worker allows it. That takes a new session, since a stranger may have been shown this
        ticket."""
        waiting = self._welcome is welcome and not (self._up or self._closed)
        if not waiting or self._tunnel or self._no_data_port or not tickets.opens_listen_port(welcome.ticket):
            return
        assert self._control and self.data_reader
        reason = self.data_reader.failure or "timed out"
        self._no_data_port = f"its data port {welcome.data_port} cannot be reached ({reason})"
        self._control.close()
        self.data_reader.close()
        self.data_reader = self.data_path = self._welcome = None
        self._greeted = False
        self._dial()

    def _ucx_linked(self, over: str) -> None:
        self.data_path = DataPath(
            "ucx", over, "both ends have an RDMA device" if self._asked == "auto" else ""
        )
        self._come_up()

    def _come_up(self) -> None:
        if self._linked and self.data_path and self._welcome:
            self._up = True
            self._owner.connected(self._welcome)
            while self._early and not self._closed:
                self._owner.received(self._early.pop(0), [])

    def _go_without_ucx(self, why: str) -> bool:
        assert self.data_reader
        self.data_reader.close()
        self.data_reader, self._why = None, why
        if self._asked == "ucx":
            self._down(Problem(f'cannot be reached with transport="ucx", since {why}', "mismatch"))
        return not self._closed

    def _acknowledge(self, total: int) -> None:
        self.send(wire.Got(total))

    def _zmq_broke(self, problem: Problem) -> None:
        assert self._welcome
        if self._up:
            self._broke(problem)
            return
        self._try_listen_port(self._welcome)
        if self._welcome:  # it is still the same session
            self._down(self._no_data(self._welcome))

    def _ucx_broke(self, problem: Problem) -> None:
        if self._up:
            self._down(problem)
            return
        assert isinstance(self.data_reader, UcxDataReader)
        reason = self.data_reader.failure
        if self._greeted:
            self._loop.later(
                _GRACE_SECONDS, lambda: None if self._closed else self._down(self._no_link(reason))
            )
        elif self._go_without_ucx(f"on this machine UCX does not start: {reason}. See UCX_NET_DEVICES"):
            self._greet(None)

    def _no_link(self, reason: str) -> Problem:
        self.ucx_failure = f"UCX could not link to the worker ({reason})"
        return Problem(
            f"answers, but UCX cannot link to it ({reason}): check UCX_NET_DEVICES and UCX_TLS on both "
            "sides, and that no firewall is between them",
            "mismatch" if self._asked == "ucx" else "later",
        )

    def _no_data(self, welcome: wire.Welcome) -> Problem:
        reason = (self.data_reader and self.data_reader.failure) or "timed out"
        if self._tunnel:
            text = self._tunnel.failure.text if self._tunnel.failure else f"cannot be reached ({reason})"
            return Problem(f"answers through the API server, but its data port {welcome.data_port} {text}")
        if self._no_data_port:
            return Problem(
                f"answers, but {self._no_data_port}, and its listen port takes no data connection "
                f"({reason}): give each worker an address of its own, with no load balancer between"
            )
        return Problem(
            f"answers, but its data port {welcome.data_port} cannot be reached ({reason}): fix that port "
            f"with --data-port, and open it in the firewall. It runs Stoker {welcome.release[:20]}, so a "
            "forward must keep that port's number"
        )

    def _mismatch(self, release: str, what: str) -> None:
        theirs = f"Stoker {release[:20]}" if release else "another release"
        text = f"runs {theirs}, which this trainer's Stoker {RELEASE} cannot read (it {what})"
        self._down(Problem(f"{text}: {mismatch.ADVICE}", "mismatch"))

    def _broke(self, problem: Problem) -> None:
        if self._tunnel and self._up and problem == HUNG_UP:
            cut = Problem("hung up, or its tunnel was cut")
            self._loop.later(-time.monotonic() % _BEAT_SECONDS, lambda: self._down(cut))
        else:
            self._down((self._tunnel and self._tunnel.failure) or problem)

    def _down(self, problem: Problem) -> None:
        if not self._closed:
            self.close()
            self._owner.disconnected(problem)
