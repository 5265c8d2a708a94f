"""A line to a worker on another machine: ZeroMQ under CURVE for control, and then an inlet for data."""

import contextlib
import functools
from collections.abc import Sequence

import zmq

from stoker.receiver.messages import ClusterSettings
from stoker.receiver.remote.inlet import Inlet
from stoker.receiver.remote.line import Owner, Problem, Way, hello, probe
from stoker.receiver.remote.transfer import Transfer
from stoker.receiver.remote.ucx_inlet import UcxInlet
from stoker.receiver.remote.zmq_inlet import ZmqInlet
from stoker_protocol import sockets, wire
from stoker_protocol.addresses import Place
from stoker_protocol.channel import decode, encode
from stoker_protocol.loop import Loop
from stoker_protocol.sockets import NOBLOCK, Reader
from stoker_protocol.ucx import devices

# A worker with two tokens shows each connection one of its two keys, by chance. With two tokens here too,
# a right one fails this many times running once in 10**8.
_KEY_TRIES = 64
# For the control connection to tell whether UCX has failed only because the worker is gone.
_GRACE_SECONDS = 0.25

_context = functools.cache(sockets.new_context)
_keys = functools.cache(sockets.curve_keys)


class TcpLine:
    """`ucx_failure` is why an earlier attempt could not link over UCX."""

    def __init__(
        self, loop: Loop, owner: Owner, place: Place, settings: ClusterSettings, ucx_failure: str
    ) -> None:
        self.inlet: Inlet | None = None
        self.way: Way | None = None  # once the inlet is linked
        self.ucx_failure = ""
        self._loop = loop
        self._owner = owner
        self._place = place
        self._tokens = settings.tokens
        self._encrypt = settings.encrypt
        self._asked = settings.transport
        self._why = ucx_failure  # "auto" takes ZeroMQ
        self._tries = 0
        self._shaken = self._greeted = self._linked = self._up = self._closed = False
        self._control: Reader | None = None
        self._welcome: wire.Welcome | None = None
        self._messages: list[wire.ToWorker] = []
        self._early: list[wire.FromWorker] = []
        loop.in_thread(lambda: probe(place), self._probed)

    def stuck_at(self) -> Problem:
        """Why it is not up yet."""
        if self._welcome and self._welcome.ucx:
            return self._no_link("timed out")._replace(kind="later")
        if self._welcome:
            return self._no_data(self._welcome)
        return Problem("does not answer: it is frozen or down, or a firewall drops the port")

    def send(self, message: wire.ToWorker, fds: Sequence[int] = ()) -> None:
        self._messages.append(message)
        self._loop.soon(self._flush)

    def expect(self, transfer: Transfer) -> None:
        assert self.inlet
        self.inlet.expect(transfer)

    def close(self) -> None:
        self._closed = True
        for part in (self._control, self.inlet):
            if part:
                part.close()

    def _probed(self, found: str | Problem) -> None:
        if isinstance(found, Problem):
            self._down(found)
        elif not self._closed:
            self._place = Place(found, self._place.port)
            self._try_a_key()

    def _try_a_key(self) -> None:
        token = self._tokens[self._tries % len(self._tokens)]
        self._tries += 1
        socket = sockets.new_socket(_context(), zmq.DEALER, sockets.CONTROL_FRAME)
        socket.ipv6 = ":" in self._place.host
        socket.curve_serverkey = _keys(token, b"worker")[0]
        socket.curve_publickey, socket.curve_secretkey = _keys(token, b"trainer")
        self._control = Reader(self._loop, socket, self._read_control)
        self._control.monitor(sockets.FAILED | zmq.EVENT_HANDSHAKE_SUCCEEDED, self._control_event)
        socket.connect(str(self._place))

    def _control_event(self, event: int) -> None:
        assert self._control
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._shaken = True
            self._choose()
        elif self._shaken or event == zmq.EVENT_CLOSED:
            self._control.drain()  # its last words
            self._down(Problem("hung up"))
        elif self._tries >= _KEY_TRIES:
            self._down(Problem("did not accept the token: give both sides the same STOKER_TOKEN", "auth"))
        else:
            self._control.close()
            self._try_a_key()

    def _flush(self) -> None:
        messages, self._messages = self._messages, []
        if self._control and not self._closed:
            with contextlib.suppress(zmq.Again):  # the connection is gone, which the monitor reports
                self._control.socket.send_multipart(sockets.frames_of(encode(messages)), NOBLOCK)
            self._control.check()

    def _read_control(self) -> None:
        assert self._control
        packet = b"".join(self._control.socket.recv_multipart(NOBLOCK))
        try:
            messages: list[wire.FromWorker] = decode(wire.FromWorker, packet)
        except ValueError as error:
            self._down(Problem(f"sent {error}"))
            return
        for message in messages:
            if self._closed:
                return
            if isinstance(message, wire.Refusal):
                self._down(Problem(message.reason, message.kind))
            elif self._up:
                self._owner.line_message(message, [])
            elif isinstance(message, wire.Welcome) and self._welcome is None:
                self._open_data(message)
            elif self._linked:
                self._early.append(message)
            elif isinstance(message, wire.Linked) and self._welcome:
                self._linked = True
                self._come_up()

    def _choose(self) -> None:
        auto = self._asked == "auto"
        if auto and self._encrypt:
            self._why = "UCX does not encrypt"
        elif auto and (obstacle := devices.obstacle(needs_rdma=True)):
            self._why = f"on this machine {obstacle}"
        if self._asked == "zmq" or (auto and self._why):
            self._greet(None)
        else:
            inlet = self.inlet = UcxInlet(self._loop, self._acknowledge, self._ucx_broke)
            inlet.link.open(self._greet, needs_rdma=auto)

    def _greet(self, ucx: wire.UcxEnd | None) -> None:
        greeting = hello(encrypt=self._encrypt)
        greeting.ucx, self._greeted = ucx, True
        self.send(greeting)

    def _open_data(self, welcome: wire.Welcome) -> None:
        if self._encrypt and len(welcome.key) != 32:
            self._down(Problem("does not encrypt, though encrypt=True asks for it", "mismatch"))
            return
        self._welcome = welcome
        if isinstance(self.inlet, UcxInlet):
            if welcome.ucx:
                self.inlet.link.join(welcome.ucx, self._ucx_linked)
                return
            reason = welcome.no_ucx or "Stoker is of a release without UCX: upgrade it"
            if not self._go_without_ucx(f"on the worker {reason}"):
                return
        self.way = Way("zmq", why=self._why)
        place = Place(self._place.host, welcome.data_port)
        self.inlet = ZmqInlet(self._loop, self._acknowledge, self._zmq_broke, place, welcome)

    def _ucx_linked(self, over: str) -> None:
        self.way = Way("ucx", over, "both ends have an RDMA device" if self._asked == "auto" else "")
        self._come_up()

    def _come_up(self) -> None:
        if self._linked and self.way and self._welcome:
            self._up = True
            self._owner.line_up(self._welcome)
            while self._early and not self._closed:
                self._owner.line_message(self._early.pop(0), [])

    def _go_without_ucx(self, why: str) -> bool:
        assert self.inlet
        self.inlet.close()
        self.inlet, self._why = None, why
        if self._asked == "ucx":
            self._down(Problem(f'cannot be reached with transport="ucx", since {why}', "mismatch"))
        return not self._closed

    def _acknowledge(self, total: int) -> None:
        self.send(wire.Got(total))

    def _zmq_broke(self, problem: Problem) -> None:
        assert self._welcome
        self._down(problem if self._up else self._no_data(self._welcome))

    def _ucx_broke(self, problem: Problem) -> None:
        if self._up:
            self._down(problem)
            return
        assert isinstance(self.inlet, UcxInlet)
        reason = self.inlet.failure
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
        reason = (self.inlet and self.inlet.failure) or "timed out"
        return Problem(
            f"answers, but its data port {welcome.data_port} cannot be reached ({reason}): "
            "fix that port with --data-port, and open it in the firewall"
        )

    def _down(self, problem: Problem) -> None:
        if not self._closed:
            self.close()
            self._owner.line_down(problem)
