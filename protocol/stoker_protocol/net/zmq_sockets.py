"""ZeroMQ on the event loop."""

import itertools
import struct
from collections.abc import Callable

import zmq
from zmq.utils import z85

from stoker_protocol.net import auth
from stoker_protocol.system import malloc
from stoker_protocol.system.loop import Loop

# A stranger can make a socket hold one frame of a handshake, so keep them small. Long packets are split.
CONTROL_FRAME = 256 << 10
NOBLOCK = int(zmq.NOBLOCK)
MORE = int(zmq.NOBLOCK | zmq.SNDMORE)
FAILED = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
# TCP keep-alive, so that no NAT or firewall forgets an idle connection: seconds until the first probe and
# between probes, and how many may go unanswered.
KEEP_ALIVE = 30, 10, 6
_READS_A_TURN = 64

_monitors = itertools.count()

Socket = zmq.Socket[bytes]


def new_context(threads: int = 1) -> zmq.Context[Socket]:
    malloc.keep_freed_memory()  # ZeroMQ allocates each frame
    context: zmq.Context[Socket] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 1 << 14)
    context.set(zmq.IO_THREADS, threads)
    return context


def new_socket(context: zmq.Context[Socket], kind: int, largest_frame: int) -> Socket:
    """Credit bounds what is sent, so no high-water mark gets to drop or block it."""
    socket = context.socket(kind)
    socket.linger = 0
    socket.sndhwm = 0
    socket.rcvhwm = 256
    socket.maxmsgsize = largest_frame + 1024
    socket.reconnect_ivl = -1  # a new connection is a new session, so the dialler makes it
    socket.handshake_ivl = 10_000
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = KEEP_ALIVE
    return socket


def curve_keys(token: str, role: bytes) -> tuple[bytes, bytes]:
    """The public and the secret key, in Z85."""
    secret = z85.encode(auth.secret(token, role + b" key"))
    return zmq.curve_public(secret), secret


def frames_of(packet: bytes) -> list[bytes]:
    return [packet[start : start + CONTROL_FRAME] for start in range(0, len(packet), CONTROL_FRAME)]


class ZmqReader:
    """Calls `read` until it raises zmq.Again, whenever the socket may have something.

    ZeroMQ's descriptor signals an edge, which a send may swallow: call `check` after sending.
    """

    def __init__(self, loop: Loop, socket: Socket, read: Callable[[], None]) -> None:
        self.socket = socket
        self._loop = loop
        self._read = read
        self._fd = int(socket.getsockopt(zmq.FD))
        self._monitor: ZmqReader | None = None
        loop.watch(self._fd, lambda _: self.drain())
        self.check()

    def check(self) -> None:
        self._loop.soon(self.drain)

    def drain(self) -> None:
        try:
            for _ in range(_READS_A_TURN):
                if self.socket.closed:
                    return
                self._read()
        except zmq.Again:
            return
        self._loop.later(0, self.drain)

    def monitor(self, events: int, on_event: Callable[[int], None]) -> None:
        """Call it before the socket binds or connects."""
        pair = self.socket.get_monitor_socket(events, f"inproc://monitor-{next(_monitors)}")
        pair.linger = 0
        self._monitor = ZmqReader(
            self._loop, pair, lambda: on_event(struct.unpack_from("=H", pair.recv_multipart(NOBLOCK)[0])[0])
        )

    def close(self, linger: int = 0) -> None:
        if not self.socket.closed:
            if self._monitor:
                self.socket.disable_monitor()
                self._monitor.close()
            self._loop.forget(self._fd)
            self.socket.close(linger)
