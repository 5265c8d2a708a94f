"""A line to a worker over ZeroMQ: the control connection under CURVE, and then the data connection."""

import contextlib
import functools
import time
from collections.abc import Sequence

import zmq

from stoker.receiver.remote.inflow import Inflow, Transfer
from stoker.receiver.remote.line import Owner, Problem, hello, probe
from stoker_protocol import sockets, wire
from stoker_protocol.addresses import Place
from stoker_protocol.channel import decode, encode
from stoker_protocol.loop import Loop
from stoker_protocol.sockets import NOBLOCK, Reader

# A worker with two tokens shows each connection one of its two keys, by chance. With two tokens here too,
# a right one fails this many times running once in 10**8.
_KEY_TRIES = 64
_FAILED = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED

_context = functools.cache(sockets.new_context)
_keys = functools.cache(sockets.curve_keys)


class TcpLine:
    def __init__(
        self, loop: Loop, owner: Owner, place: Place, tokens: tuple[str, ...], *, encrypt: bool
    ) -> None:
        self.progress_at = 0.0  # of the transfers that are under way
        self._loop = loop
        self._owner = owner
        self._place = place
        self._tokens = tokens
        self._encrypt = encrypt
        self._tries = 0
        self._shaken = self._up = self._closed = False
        self._control: Reader | None = None
        self._data: Reader | None = None
        self._welcome: wire.Welcome | None = None
        self._inflow: Inflow | None = None
        self._messages: list[wire.ToWorker] = []
        loop.in_thread(lambda: probe(place), self._probed)

    @property
    def expecting(self) -> bool:
        return self._inflow is not None and self._inflow.expecting

    def stuck_at(self) -> Problem:
        """Why it is not up yet."""
        if self._welcome:
            return self._no_data(self._welcome)
        return Problem("does not answer: it is frozen or down, or a firewall drops the port")

    def send(self, message: wire.ToWorker, fds: Sequence[int] = ()) -> None:
        self._messages.append(message)
        self._loop.soon(self._flush)

    def expect(self, transfer: Transfer) -> None:
        assert self._inflow and self._data
        if not self.expecting:
            self.progress_at = time.monotonic()
        self._inflow.expect(transfer)
        self._data.check()

    def close(self) -> None:
        self._closed = True
        for reader in (self._control, self._data):
            if reader:
                reader.close()

    def _probed(self, found: str | Problem) -> None:
        if isinstance(found, Problem):
            self._down(found)
        elif not self._closed:
            self._place = Place(found, self._place.port)
            self._try_a_key()

    def _try_a_key(self) -> None:
        token = self._tokens[self._tries % len(self._tokens)]
        self._tries += 1
        socket = self._socket(sockets.CONTROL_FRAME)
        socket.curve_serverkey = _keys(token, b"worker")[0]
        socket.curve_publickey, socket.curve_secretkey = _keys(token, b"trainer")
        self._control = Reader(self._loop, socket, self._read_control)
        self._control.monitor(_FAILED | zmq.EVENT_HANDSHAKE_SUCCEEDED, self._control_event)
        socket.connect(str(self._place))

    def _socket(self, largest_frame: int) -> sockets.Socket:
        socket = sockets.new_socket(_context(), zmq.DEALER, largest_frame)
        socket.ipv6 = ":" in self._place.host
        return socket

    def _control_event(self, event: int) -> None:
        assert self._control
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._shaken = True
            self.send(hello(encrypt=self._encrypt))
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
            elif isinstance(message, wire.Linked) and self._welcome:
                self._up = True
                self._owner.line_up(self._welcome)

    def _open_data(self, welcome: wire.Welcome) -> None:
        if self._encrypt and len(welcome.key) != 32:
            self._down(Problem("does not encrypt, though encrypt=True asks for it", "mismatch"))
            return
        self._welcome = welcome
        self._inflow = Inflow(welcome.key, lambda total: self.send(wire.Got(total)))
        socket = self._socket(wire.DATA_FRAME)
        socket.rcvhwm = 2 * wire.DATA_WINDOW // wire.DATA_FRAME
        socket.plain_username, _, socket.plain_password = welcome.ticket.partition(b":")
        self._data = Reader(self._loop, socket, self._read_data)
        self._data.monitor(
            _FAILED, lambda _: self._down(Problem("hung up") if self._up else self._no_data(welcome))
        )
        socket.connect(str(Place(self._place.host, welcome.data_port)))
        socket.send(b"", NOBLOCK)  # tells the worker which connection is this session's

    def _read_data(self) -> None:
        assert self._data and self._inflow
        if not self._inflow.expecting:
            self._data.socket.getsockopt(
                zmq.EVENTS
            )  # quietens the descriptor; the frames wait for their word
            raise zmq.Again
        frame = self._data.socket.recv(NOBLOCK, copy=False)
        self.progress_at = time.monotonic()
        try:
            self._inflow.take(frame.buffer)
        except ValueError as error:
            self._down(Problem(f"has a data connection that cannot be trusted: {error}"))

    def _no_data(self, welcome: wire.Welcome) -> Problem:
        return Problem(
            f"answers, but its data port {welcome.data_port} cannot be reached: "
            "fix that port with --data-port, and open it in the firewall"
        )

    def _down(self, problem: Problem) -> None:
        if not self._closed:
            self.close()
            self._owner.line_down(problem)
