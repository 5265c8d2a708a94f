"""What the transports have in common: one attempt to reach a worker, and the session that follows."""

import os
import platform
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from stoker_protocol.messages import wire
from stoker_protocol.net.addresses import Endpoint

DIAL_SECONDS = 5.0


class Problem(NamedTuple):
    """`text` goes on a sentence that begins with the worker."""

    text: str
    kind: str = "later"  # as in wire.Refusal


HUNG_UP = Problem("hung up")
REFUSES = Problem("refuses connections: nothing listens there. Start `stoker worker`, or check the port")


class Tunnel(Protocol):
    """A way to one worker's ports through the Kubernetes API server `server`. No method waits."""

    server: str
    failure: Problem | None  # why a connection was not made, once that one has hung up

    def dial(self, port: int) -> socket.socket: ...

    def address(self, port: int) -> str:
        """For one connection of ZeroMQ's."""


class RoutedEndpoint(Endpoint):
    """Equal to the plain one, and so the same worker to all who hash it, but perhaps behind a tunnel."""

    find_way: Callable[[], str | Tunnel | Problem]  # in place of `probe`


class DataPath(NamedTuple):
    """How a session's batches travel between machines."""

    transport: str
    over: str = ""  # UCX's transports and devices, or a detour
    why: str = ""  # if the choice was ours

    def __str__(self) -> str:
        return self.transport + (self.over and f" ({self.over})") + (self.why and f", since {self.why}")


class ConnectionOwner(Protocol):
    def connected(self, welcome: wire.Welcome) -> None: ...
    def disconnected(self, problem: Problem) -> None: ...
    def received(self, message: wire.FromWorker, fds: list[int]) -> None: ...


class WorkerConnection(Protocol):
    """After `disconnected` or `close`, it calls its owner no more."""

    def send(self, message: wire.ToWorker, fds: Sequence[int] = ()) -> None: ...
    def close(self) -> None: ...


def hello(*, encrypt: bool) -> wire.Hello:
    name = f"{socket.gethostname()}:{os.getppid()}"
    return wire.Hello(wire.VERSIONS, platform.python_version(), name, encrypt)


def probe(endpoint: Endpoint) -> str | Problem:
    """The IP address at which a Stoker worker greets, or why none does. It blocks.

    ZeroMQ would only say that a connection failed.
    """
    try:
        with socket.create_connection((endpoint.host, endpoint.port or 0), DIAL_SECONDS) as peer:
            address: str = peer.getpeername()[0]
            return greet(peer) or address
    except socket.gaierror as error:
        return Problem(
            f"has a name that does not resolve ({error.strerror}): check its spelling and your DNS"
        )
    except ConnectionRefusedError:
        return REFUSES
    except TimeoutError:
        return Problem("does not answer: the machine is down, or a firewall drops the port")
    except OSError as error:
        return Problem(f"cannot be reached: {error.strerror}")


def greet(peer: socket.socket) -> Problem | None:
    """Why that is no worker's listen port. It blocks for up to the socket's timeout."""
    greeting = b""
    try:
        peer.sendall(b"\xff" + bytes(8) + b"\x7f\x03")
        while len(greeting) < 32 and (more := peer.recv(32 - len(greeting))):
            greeting += more
    except TimeoutError:
        if not greeting:
            return Problem("accepts connections but does not answer: it is frozen, or not a Stoker worker")
    except ConnectionError:
        pass
    if not greeting:
        return Problem("hangs up at once: it is not a Stoker worker, or a forward whose far end is down")
    if greeting[12:17] == b"PLAIN":
        return Problem("is a data port: give the port of --listen", "mismatch")
    if greeting[:1] != b"\xff" or greeting[12:17] != b"CURVE":
        return Problem("is not a Stoker worker: something else listens on that port")
    return None
