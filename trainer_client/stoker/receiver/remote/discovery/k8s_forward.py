"""Tunnels to a pod's ports through the API server: `pods/portforward`, with a WebSocket for each connection.

Under `v4.channel.k8s.io` the first byte of a message names its channel: 0 for the port's bytes, and 1 for an
error. The first message on each channel holds only the port's number. The `kubernetes` client's own
forwarding buffers without bound, and fails on descriptors past 1023.
"""

import contextlib
import secrets
import select
import socket
import ssl
import threading
import urllib.parse
from collections.abc import Callable

import websocket

from stoker.receiver.remote.discovery.k8s_api import FORBIDDEN, UNAUTHORIZED, Api, message_in
from stoker.receiver.remote.transports.base import DIAL_SECONDS, Problem, greet
from stoker_protocol.net import auth
from stoker_protocol.net.addresses import Service

_PROTOCOL = "v4.channel.k8s.io"
_DATA, _ERROR = 0, 1
_CHUNK = 32 << 10
_MESSAGES_A_TURN = 8
_STALL_SECONDS = 30.0


class Forwarder:
    """Has the credentials for all of a Service's tunnels. Any thread may call it."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._lock = threading.Lock()
        self._api: Api | None = None
        self._closed = False

    def api(self) -> Api:
        with self._lock:
            api = self._api = self._api or Api(self.service)
        if self._closed:
            self._api = None
        return api

    def close(self) -> None:
        """The keys go with the last thread that uses them."""
        self._closed, self._api = True, None

    def open(self, pod: str, port: int) -> websocket.WebSocket:
        api = self.api()
        path = f"/api/v1/namespaces/{self.service.namespace}/pods/{urllib.parse.quote(pod, '')}/portforward"
        stream = websocket.WebSocket(enable_multithread=False)
        try:
            stream.connect(  # type: ignore[no-untyped-call]
                f"ws{api.host.removeprefix('http')}{path}?ports={port}",
                header=api.headers(),
                socket=api.connect(),
                subprotocols=[_PROTOCOL],
                redirect_limit=0,  # it would show the credentials to another host
            )
        except Exception as error:
            if isinstance(error, ssl.SSLError) or getattr(error, "status_code", None) == UNAUTHORIZED:
                self._api = None  # they may have been renewed
            raise
        return stream

    def explain(self, error: Exception) -> Problem:
        if not isinstance(error, websocket.WebSocketBadStatusException):
            return Problem(f"cannot be reached ({type(error).__name__}: {error})")
        words = f"{error.status_code} {message_in(error.resp_body or b'')}".strip()
        if error.status_code == FORBIDDEN:
            return Problem(
                f"may not be reached ({words}): ask for the verbs get and create on pods/portforward in the "
                f"namespace {self.service.namespace}"
            )
        return Problem(
            f"cannot be reached ({words})" + ": log in again" * (error.status_code == UNAUTHORIZED)
        )


class PodTunnel:
    """For one attempt to reach a pod. Each connection has a thread, which ends with either side."""

    def __init__(self, forwarder: Forwarder, pod: str) -> None:
        self.server = forwarder.api().host
        self.failure: Problem | None = None
        self._forwarder = forwarder
        self._pod = pod

    def probe(self, port: int) -> Problem | None:
        """Why no Stoker worker greets there. It blocks."""
        with self.dial(port) as peer:
            peer.settimeout(DIAL_SECONDS + 2)  # so that a silent API server is blamed first
            problem = greet(peer)
        return self.failure or problem

    def dial(self, port: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        theirs.setblocking(False)
        _start(lambda: self._carry(ours, port))
        return theirs

    def address(self, port: int) -> str:
        """ZeroMQ takes no connected socket. An abstract one leaves no file, and is gone after one caller."""
        name = f"stoker-tunnel-{secrets.token_hex(16)}"
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"\0{name}")
        listener.listen()
        listener.settimeout(DIAL_SECONDS)
        _start(lambda: self._admit(listener, port))
        return f"ipc://@{name}"

    def _admit(self, listener: socket.socket, port: int) -> None:
        try:
            with listener:
                while not auth.is_same_user(caller := listener.accept()[0]):
                    caller.close()
        except OSError:
            return
        self._carry(caller, port)

    def _carry(self, local: socket.socket, port: int) -> None:
        with local:  # its other end must find `failure` set when it sees the hang-up
            local.setblocking(True)
            relay = _Relay(local)
            try:
                relay.run(self._forwarder.open(self._pod, port))
            except Exception as error:
                if not relay.heard:
                    self.failure = self._forwarder.explain(error)


class _Relay:
    """Waits while either side is full, so it holds no more than a turn's messages."""

    def __init__(self, local: socket.socket) -> None:
        self.heard = False  # from the pod
        self._local = local
        self._begun: set[int] = set()  # channels

    def run(self, stream: websocket.WebSocket) -> None:
        """Returns when our side hangs up, and raises when the other does."""
        assert stream.sock
        with contextlib.closing(stream.sock):
            poller = select.poll()
            for each in (stream.sock, self._local):
                poller.register(each.fileno(), select.POLLIN)
            stream.settimeout(0)
            while True:
                drained = self._pass_down(stream)
                if self._local.fileno() in dict(poller.poll(None if drained else 0)):
                    chunk = b""
                    with contextlib.suppress(ConnectionError):
                        chunk = self._local.recv(_CHUNK)
                    if not chunk:
                        return
                    stream.settimeout(_STALL_SECONDS)
                    stream.send_binary(bytes([_DATA]) + chunk)
                    stream.settimeout(0)

    def _pass_down(self, stream: websocket.WebSocket) -> bool:
        """Whether it has read all that has come. TLS holds bytes that `poll` cannot see."""
        parts = []
        try:
            for _ in range(_MESSAGES_A_TURN):
                kind, message = stream.recv_data()
                if kind == websocket.ABNF.OPCODE_CLOSE:
                    raise ConnectionError("Kubernetes has closed the tunnel")
                if not message:
                    continue
                channel, content = message[0], memoryview(message)[1:]
                if channel not in self._begun:
                    self._begun.add(channel)
                    content = content[2:]
                if content and channel == _ERROR:
                    raise ConnectionError(str(content[:500], errors="replace"))
                if content and channel == _DATA:
                    parts.append(content)
        except (BlockingIOError, ssl.SSLWantReadError):  # the library keeps what it has of a message
            return True
        finally:
            if parts:
                self.heard = True
                self._local.sendall(b"".join(parts), socket.MSG_NOSIGNAL)
        return False


def _start(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()
