"""The listener for trainers on other machines: a CURVE control socket, and a data socket behind tickets.

A trainer that has no way to the data socket redeems its ticket on a second connection to the control socket.
"""

import contextlib
import hmac
import secrets
import socket
import time
from collections.abc import Sequence

import zmq
from zmq.utils import z85

from stoker_protocol.messages import mismatch, wire
from stoker_protocol.net import data_threads, tickets, zmq_sockets
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.net.ucx import devices
from stoker_protocol.net.ucx.link import UcxLink
from stoker_protocol.net.zmq_sockets import MORE, NOBLOCK, ZmqReader
from stoker_protocol.system.channel import decode, encode
from stoker_protocol.system.loop import Loop
from stoker_protocol.version import RELEASE
from stoker_worker.service.data_sender import DataSender
from stoker_worker.service.log import log, log_refusal
from stoker_worker.service.session import Session
from stoker_worker.service.worker_state import WorkerState

_ZAP_ENFORCE_DOMAIN = 93
_UCX_ADVICE = "Check its UCX_NET_DEVICES and UCX_TLS"
_CLOSING_SECONDS = 2.0


class TcpListener:
    def __init__(
        self, loop: Loop, worker: WorkerState, endpoint: Endpoint, data_port: int, tokens: tuple[str, ...]
    ) -> None:
        self._loop = loop
        self._worker = worker
        self._context = zmq_sockets.new_context(max(1, data_threads.wanted()))
        self._allowed = [z85.decode(zmq_sockets.curve_keys(token, b"trainer")[0]) for token in tokens]
        self._callers: dict[bytes, _Caller] = {}  # by their control connection
        self._by_name: dict[bytes, _Caller] = {}  # by the user name of their ticket
        self._links: set[UcxLink] = set()  # until they have stopped
        zap = self._context.socket(zmq.REP)
        zap.bind("inproc://zeromq.zap.01")
        self._zap = ZmqReader(loop, zap, self._vet)
        self.control = ZmqReader(
            loop, self._guarded(b"control", zmq_sockets.CONTROL_FRAME), self._read_control
        )
        self.control.monitor(
            zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, lambda _: log_refusal("auth", "a handshake with another key")
        )
        self.data = ZmqReader(loop, self._guarded(b"data", 0), self._read_data)

        # A listener has one CURVE key. During a rotation there is one for each token, on the same port: the
        # kernel picks one for each connection, and trainers try until they get theirs.
        self.control.socket.curve_server = True
        if len(tokens) > 1:
            with _listening(
                endpoint
            ) as probe:  # for SO_REUSEPORT would also share the port with another worker
                endpoint = Endpoint(endpoint.host, probe.getsockname()[1])
        for token in tokens:
            self.control.socket.curve_secretkey = zmq_sockets.curve_keys(token, b"worker")[1]
            self.endpoint = _bind(self.control.socket, endpoint, shared=len(tokens) > 1)
        # The receiver's own ZMTP reads single frames: no heartbeats and no multipart messages on this socket.
        self.data.socket.plain_server = True
        self.data_port = _bind(self.data.socket, Endpoint(endpoint.host, data_port), shared=False).port or 0

    def close(self) -> None:
        self.control.close(linger=500)
        self.data.close()
        self._zap.close()
        self._context.term()
        for link in self._links:
            self._close_link(link)
        deadline = time.monotonic() + _CLOSING_SECONDS  # UCX's threads must be done before its library goes
        self._loop.later(_CLOSING_SECONDS, lambda: None)  # wakes the loop
        self._loop.run(lambda: not self._links or time.monotonic() >= deadline)

    def _guarded(self, domain: bytes, largest_frame: int) -> zmq_sockets.Socket:
        router = zmq_sockets.new_socket(self._context, zmq.ROUTER, largest_frame)
        router.router_mandatory = True
        router.zap_domain = domain
        router.setsockopt(_ZAP_ENFORCE_DOMAIN, 1)  # without a handler, refuse
        return router

    def _vet(self) -> None:
        """Answers ZeroMQ's question whether to let a connection in."""
        version, request, domain, _, _, mechanism, *credentials = self._zap.socket.recv_multipart(NOBLOCK)
        name = b""
        if (domain, mechanism) == (b"control", b"CURVE"):
            allowed = any(hmac.compare_digest(key, credentials[0]) for key in self._allowed)
        elif (domain, mechanism) == (b"data", b"PLAIN") and (caller := self._by_name.get(credentials[0])):
            allowed, name = caller.redeem(credentials[1]), credentials[0]
        else:
            allowed = False
        if not allowed:
            log_refusal("auth", f"a stranger on the {domain.decode()} port")
        self._zap.socket.send_multipart([version, request, b"200" if allowed else b"400", b"", name, b""])

    def _read_control(self) -> None:
        route, *frames = self.control.socket.recv_multipart(NOBLOCK)
        caller, packet = self._callers.get(route), b"".join(frames)
        if packet.startswith(tickets.DATA_LINK) and not caller:
            self._link_here(route, packet.removeprefix(tickets.DATA_LINK))
            return
        try:
            messages: list[wire.ToWorker] = decode(wire.ToWorker, packet)
        except ValueError as error:
            log_refusal("malformed", str(error))
            reason = f"runs Stoker {RELEASE}, and cannot read what this trainer sent ({error})"
            self.send_packet(route, [wire.Refusal(f"{reason}: {mismatch.ADVICE}", "mismatch")])
            if caller:
                caller.session.close(f"it sent {error}")
            return
        if caller:
            for message in messages:
                caller.session.receive(message, [])
        elif messages and isinstance(messages[0], wire.Hello):
            self._greet(route, messages[0])
        else:
            self.send_packet(route, [wire.Refusal("has dropped this trainer's session", "later")])

    def _greet(self, route: bytes, hello: wire.Hello) -> None:
        if hello.ucx is None:
            self._answer(route, hello)
        elif hello.encrypt:
            self._answer(route, hello, no_ucx="UCX does not encrypt")
        elif obstacle := devices.obstacle(needs_rdma=hello.ucx.needs_rdma):
            self._answer(route, hello, no_ucx=obstacle)
        else:
            self._open_link(route, hello, hello.ucx)

    def _open_link(self, route: bytes, hello: wire.Hello, peer: wire.UcxEnd) -> None:
        def failed(reason: str) -> None:
            self._close_link(link)
            if caller := self._callers.get(route):
                caller.session.close(f"its data connection broke (UCX: {reason})")
            else:
                self._answer(route, hello, no_ucx=f"UCX does not start: {reason}. {_UCX_ADVICE}")

        def linked(over: str) -> None:
            caller = self._callers[route]
            log("ucx_linked", trainer=caller.session.trainer, over=over)
            caller.send(wire.Linked(), ())

        def opened(end: wire.UcxEnd) -> None:
            if not self._answer(route, hello, (link, end)):
                self._close_link(link)

        link = UcxLink(self._loop, failed)
        self._links.add(link)
        link.accept(peer, opened, linked)

    def _answer(
        self,
        route: bytes,
        hello: wire.Hello,
        ucx: tuple[UcxLink, wire.UcxEnd] | None = None,
        no_ucx: str = "",
    ) -> bool:
        """Whether a session has begun."""
        if route in self._callers:
            return False  # it said Hello twice
        answer = self._worker.answer(hello)
        if isinstance(answer, wire.Welcome):
            link, answer.ucx = ucx or (None, None)
            caller = self._callers[route] = _Caller(self._loop, self, self._worker, route, hello, link)
            self._by_name[caller.name] = caller
            answer.data_port, answer.key, answer.no_ucx = self.data_port, caller.key, no_ucx
            answer.ticket = caller.name + b":" + caller.password
        self.send_packet(route, [answer])
        return isinstance(answer, wire.Welcome)

    def _read_data(self) -> None:
        route, first, *_ = self.data.socket.recv_multipart(NOBLOCK, copy=False)
        caller = self._by_name.get(str(first.get("User-Id")).encode())
        if caller and caller.data_route is None:
            caller.link_data(self.data, route.bytes)

    def _link_here(self, route: bytes, ticket: bytes) -> None:
        name, _, password = ticket.partition(b":")
        if (caller := self._by_name.get(name)) and caller.redeem(password):
            caller.link_data(self.control, route)
        elif ticket:
            log_refusal("auth", "a ticket that is not this worker's, or has been used")
            with contextlib.suppress(zmq.ZMQError):
                self.control.socket.send_multipart([route, b""], NOBLOCK)
            self.control.check()

    def send_packet(self, route: bytes, messages: Sequence[wire.FromWorker]) -> bool:
        """False if the peer is gone."""
        self.control.check()  # a send that fails can swallow an edge too
        try:
            self.control.socket.send_multipart([route, *zmq_sockets.frames_of(encode(messages))], NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def drop(self, caller: "_Caller") -> None:
        del self._callers[caller.route], self._by_name[caller.name]
        if caller.link:
            self._close_link(caller.link)

    def _close_link(self, link: UcxLink) -> None:
        link.close(lambda: self._links.discard(link))


class _Caller:
    def __init__(
        self,
        loop: Loop,
        listener: TcpListener,
        worker: WorkerState,
        route: bytes,
        hello: wire.Hello,
        link: UcxLink | None,
    ) -> None:
        self.route = route
        self.link = link
        self.data_route: bytes | None = None
        self.name = tickets.new_name()
        self.password = b"" if link else secrets.token_hex(24).encode()
        self.key = secrets.token_bytes(32) if hello.encrypt else b""
        self._loop = loop
        self._listener = listener
        self._data = listener.data
        self._messages: list[wire.FromWorker] = []
        data_sender = DataSender(link.send, b"", ucx=True) if link else DataSender(self._send_frame, self.key)
        self.session = Session(worker, hello.name, self.send, lambda: listener.drop(self), data_sender)

    def redeem(self, password: bytes) -> bool:
        if not self.password or not hmac.compare_digest(self.password, password):
            return False
        self.password = b""
        return True

    def link_data(self, data: ZmqReader, route: bytes) -> None:
        self._data, self.data_route = data, route
        self.send(wire.Linked(), ())

    def send(self, message: wire.FromWorker, fds: Sequence[int]) -> None:
        self._messages.append(message)
        self._loop.soon(self._flush)

    def _flush(self) -> None:
        messages, self._messages = self._messages, []
        if not self._listener.send_packet(self.route, messages):
            self.session.close("it hung up")

    def _send_frame(self, frame: bytes | memoryview) -> None:
        data = self._data
        try:
            data.socket.send(self.data_route or b"?", MORE)
            data.socket.send(frame, NOBLOCK, copy=False)
        except zmq.ZMQError:
            self._loop.soon(self._lost_data)
        data.check()

    def _lost_data(self) -> None:
        self.session.close("its data connection broke")


def _listening(endpoint: Endpoint, *, shared: bool = False) -> socket.socket:
    worker = "0.0.0.0" if endpoint.host == "*" else endpoint.host
    family, *_, address = min(socket.getaddrinfo(worker, endpoint.port, type=socket.SOCK_STREAM))
    both = address[0] == "::" and socket.has_dualstack_ipv6()
    return socket.create_server(address, family=family, backlog=1024, reuse_port=shared, dualstack_ipv6=both)


def _bind(router: zmq_sockets.Socket, endpoint: Endpoint, *, shared: bool) -> Endpoint:
    listener = _listening(endpoint, shared=shared)
    listener.setblocking(False)
    bound = Endpoint(*listener.getsockname()[:2])
    router.use_fd = listener.detach()
    router.bind(str(bound))
    return bound
