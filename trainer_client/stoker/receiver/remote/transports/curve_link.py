"""One connection to a worker's listen port, under CURVE: tries the token's keys until one fits."""

import contextlib
import functools
import time
from collections.abc import Callable

import zmq

from stoker.receiver.remote.transports.base import HUNG_UP, Problem
from stoker_protocol.net import zmq_sockets
from stoker_protocol.net.zmq_sockets import NOBLOCK, ZmqReader
from stoker_protocol.system.loop import Action, Loop

WRONG_TOKEN = Problem("did not accept the token: give both sides the same STOKER_TOKEN", "auth")
# A worker with two tokens shows each connection one of its two keys, by chance. With two tokens here too,
# a right one fails this many times running once in 10**8.
_KEY_TRIES = 64
# Kubernetes takes a second to pass a hang-up on. A try that slow is followed by two, and counts double.
_SLOW_SECONDS = 0.5

_context = functools.cache(zmq_sockets.new_context)
_keys = functools.cache(zmq_sockets.curve_keys)


class CurveLink:
    """`address` is asked anew for each try. After `close` it calls nobody."""

    def __init__(
        self,
        loop: Loop,
        address: Callable[[], str | Problem],
        tokens: tuple[str, ...],
        largest_frame: int,
        opened: Action,
        received: Callable[[bytes], None],
        broke: Callable[[Problem], None],
    ) -> None:
        self._loop = loop
        self._address = address
        self._tokens = tokens
        self._largest_frame = largest_frame
        self._opened = opened
        self._received = received
        self._broke = broke
        self._tries = self._spent = 0
        self._trying: list[ZmqReader] = []
        self._reader: ZmqReader | None = None
        self._closed = False

    @property
    def is_open(self) -> bool:
        return self._reader is not None

    @property
    def doubts_token(self) -> bool:
        return not self.is_open and self._spent >= _KEY_TRIES // 2

    def dial(self) -> None:
        if self._closed:
            return
        address = self._address()
        if isinstance(address, Problem):
            self._fail(address)
            return
        token = self._tokens[self._tries % len(self._tokens)]
        self._tries += 1
        socket = zmq_sockets.new_socket(_context(), zmq.DEALER, self._largest_frame)
        socket.ipv6 = "[" in address
        socket.curve_serverkey = _keys(token, b"worker")[0]
        socket.curve_publickey, socket.curve_secretkey = _keys(token, b"trainer")
        reader = ZmqReader(self._loop, socket, functools.partial(self._read, socket))
        reader.monitor(
            zmq_sockets.FAILED | zmq.EVENT_HANDSHAKE_SUCCEEDED,
            functools.partial(self._event, reader, time.monotonic()),
        )
        self._trying.append(reader)
        socket.connect(address)

    def send(self, packet: bytes) -> None:
        if self._reader and not self._closed:
            with contextlib.suppress(zmq.Again):  # the connection is gone, which the monitor reports
                self._reader.socket.send_multipart(zmq_sockets.frames_of(packet), NOBLOCK)
            self._reader.check()

    def close(self) -> None:
        self._closed = True
        self._stop_trying()
        if self._reader:
            self._reader.close()

    def _read(self, socket: zmq_sockets.Socket) -> None:
        self._received(b"".join(socket.recv_multipart(NOBLOCK)))

    def _event(self, reader: ZmqReader, began: float, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._trying.remove(reader)
            self._stop_trying()
            self._reader = reader
            self._opened()
        elif reader is self._reader or event == zmq.EVENT_CLOSED:
            reader.drain()  # its last words
            self._fail(HUNG_UP)
        else:
            self._trying.remove(reader)
            reader.close()
            self._try_again(2 if time.monotonic() - began > _SLOW_SECONDS else 1)

    def _try_again(self, cost: int) -> None:
        self._spent += cost
        if self._spent >= _KEY_TRIES:
            self._fail(WRONG_TOKEN)
        for _ in range(cost):
            if self._spent + cost * len(self._trying) < _KEY_TRIES:
                self.dial()

    def _stop_trying(self) -> None:
        while self._trying:
            self._trying.pop().close()

    def _fail(self, problem: Problem) -> None:
        if not self._closed:
            self.close()
            self._broke(problem)
