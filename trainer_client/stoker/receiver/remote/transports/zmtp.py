"""The dialling end of a ZeroMQ data connection, on a socket of our own: ZMTP 3.0 (ZeroMQ's RFC 23 and 24).

libzmq reads each frame into memory of its own, and the copy out of it costs nearly as much as the kernel's.
With the socket in hand, the kernel writes straight into the ring. The worker's end is libzmq's.
"""

import errno
import os
import socket
from collections.abc import Generator

from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.net.zmq_sockets import KEEP_ALIVE

# Between empty messages on a data connection. Proxies count bytes, and never see TCP's own probes.
KEEP_ALIVE_SECONDS = 15.0
EMPTY_MESSAGE = bytes(2)  # all releases' workers ignore any but the first
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"PLAIN".ljust(52, b"\0")
_LONG, _COMMAND = 2, 4
_LARGEST_COMMAND = 4096

# Yields each buffer that it needs filled from the connection.
Reading = Generator[memoryview, None, int]


def dial(endpoint: Endpoint) -> socket.socket:
    """Does not wait. `endpoint` has a numeric host."""
    family, kind, _, _, address = socket.getaddrinfo(
        endpoint.host, endpoint.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
    )[0]
    connection = socket.socket(family, kind | socket.SOCK_NONBLOCK)
    if (code := connection.connect_ex(address)) not in (0, errno.EINPROGRESS):
        connection.close()
        raise OSError(code, os.strerror(code))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT
    for option, value in zip(options, KEEP_ALIVE, strict=True):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection


def handshake(connection: socket.socket, ticket: bytes) -> Generator[memoryview, None, None]:
    """Raises ConnectionError unless the ticket is accepted. What it sends fits any socket's empty buffer."""
    name, _, password = ticket.partition(b":")
    connection.sendall(_GREETING + _command(b"HELLO", _short(name) + _short(password)))
    yield (greeting := memoryview(bytearray(len(_GREETING))))
    if greeting[0] != 0xFF or greeting[10] < 3 or greeting[12:32] != _GREETING[12:32]:
        raise ConnectionError("it is no worker's data port")
    yield from _expect(b"WELCOME")
    connection.sendall(_command(b"INITIATE", _short(b"Socket-Type") + (6).to_bytes(4) + b"DEALER"))
    yield from _expect(b"READY")
    connection.sendall(EMPTY_MESSAGE)  # tells the worker which connection is this session's


def frame_size(*, command: bool = False) -> Reading:
    """Reads the head of the next frame. Raises ValueError for another kind of frame."""
    head = memoryview(bytearray(9))
    yield head[:2]
    if head[0] & ~_LONG != _COMMAND * command:
        raise ValueError("a frame of the wrong kind")
    if not head[0] & _LONG:
        return head[1]
    yield head[2:]
    return int.from_bytes(head[1:])


def _expect(name: bytes) -> Generator[memoryview, None, None]:
    size = yield from frame_size(command=True)
    if not len(name) < size <= _LARGEST_COMMAND:
        raise ConnectionError("it is no worker's data port")
    yield (body := memoryview(bytearray(size)))
    if body[: len(name) + 1] != _short(name):
        raise ConnectionError("the ticket was refused")


def _command(name: bytes, body: bytes) -> bytes:
    return bytes([_COMMAND]) + _short(_short(name) + body)


def _short(data: bytes) -> bytes:
    return bytes([len(data)]) + data
