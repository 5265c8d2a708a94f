"""A connection to a worker on another machine: ZeroMQ under CURVE for control, and a second one for data."""

import contextlib
import functools
from collections.abc import Sequence

import zmq

from stoker.receiver.messages import ClusterSettings
from stoker.receiver.remote.transports.base import ConnectionOwner, DataPath, Problem, hello, probe
from stoker.receiver.remote.transports.data_reader import DataReader
from stoker.receiver.remote.transports.transfer import Transfer
from stoker.receiver.remote.transports.ucx_reader import UcxDataReader
from stoker.receiver.remote.transports.zmq_reader import ZmqDataReader
from stoker_protocol.messages import wire
from stoker_protocol.net import zmq_sockets
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.net.ucx import devices
from stoker_protocol.net.zmq_sockets import NOBLOCK, ZmqReader
from stoker_protocol.system.channel import decode, encode
from stoker_protocol.system.loop import Loop

# A worker with two tokens shows each connection one of its two keys, by chance. With two tokens here too,
# a right one fails this many times running once in 10**8.
_KEY_TRIES = 64
# For the control connection to tell whether UCX has failed only because the worker is gone.
_GRACE_SECONDS = 0.25

_context = functools.cache(zmq_sockets.new_context)
_keys = functools.cache(zmq_sockets.curve_keys)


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
        self._tries = 0
        self._shaken = self._greeted = self._linked = self._up = self._closed = False
        self._control: ZmqReader | None = None
        self._welcome: wire.Welcome | None = None
        self._messages: list[wire.ToWorker] = []
        self._early: list[wire.FromWorker] = []
        loop.in_thread(lambda: probe(endpoint), self._probed)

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
        assert self.data_reader
        self.data_reader.expect(transfer)

    def close(self) -> None:
        self._closed = True
        for part in (self._control, self.data_reader):
            if part:
                part.close()

    def _probed(self, found: str | Problem) -> None:
        if isinstance(found, Problem):
            self._down(found)
        elif not self._closed:
            self._endpoint = Endpoint(found, self._endpoint.port)
            self._try_a_key()

    def _try_a_key(self) -> None:
        token = self._tokens[self._tries % len(self._tokens)]
        self._tries += 1
        socket = zmq_sockets.new_socket(_context(), zmq.DEALER, zmq_sockets.CONTROL_FRAME)
        socket.ipv6 = ":" in self._endpoint.host
        socket.curve_serverkey = _keys(token, b"worker")[0]
        socket.curve_publickey, socket.curve_secretkey = _keys(token, b"trainer")
        self._control = ZmqReader(self._loop, socket, self._read_control)
        self._control.monitor(zmq_sockets.FAILED | zmq.EVENT_HANDSHAKE_SUCCEEDED, self._control_event)
        socket.connect(str(self._endpoint))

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
                self._control.socket.send_multipart(zmq_sockets.frames_of(encode(messages)), NOBLOCK)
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
        self.data_path = DataPath("zmq", why=self._why)
        endpoint = Endpoint(self._endpoint.host, welcome.data_port)
        self.data_reader = ZmqDataReader(self._loop, self._acknowledge, self._zmq_broke, endpoint, welcome)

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
        self._down(problem if self._up else self._no_data(self._welcome))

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
        return Problem(
            f"answers, but its data port {welcome.data_port} cannot be reached ({reason}): "
            "fix that port with --data-port, and open it in the firewall"
        )

    def _down(self, problem: Problem) -> None:
        if not self._closed:
            self.close()
            self._owner.disconnected(problem)
