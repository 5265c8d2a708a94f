"""The listener for trainers on this machine."""

import contextlib
import errno
import os
import secrets
import socket
import stat

import msgspec

from stoker_protocol.messages import mismatch, wire
from stoker_protocol.net import auth
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.system.loop import Link, Loop
from stoker_worker.service.log import log_refusal
from stoker_worker.service.session import Session
from stoker_worker.service.worker_state import WorkerState

_GREETING_SECONDS = 10.0


class IpcListener:
    def __init__(self, loop: Loop, worker: WorkerState, endpoint: Endpoint, tokens: tuple[str, ...]) -> None:
        self.endpoint = endpoint
        self._loop = loop
        self._worker = worker
        self._tokens = tokens
        _remove_if_stale(endpoint.host)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._socket.bind(endpoint.host)
        self._file = os.lstat(endpoint.host)
        os.chmod(endpoint.host, 0o666 if tokens else 0o600)
        self._socket.listen(128)
        loop.watch(self._socket.fileno(), self._accept)

    def close(self) -> None:
        self._loop.forget(self._socket.fileno())
        with contextlib.suppress(OSError):
            if os.path.samestat(self._file, os.lstat(self.endpoint.host)):  # or else it is a successor's
                os.unlink(self.endpoint.host)
        self._socket.close()

    def _accept(self, events: int) -> None:
        with contextlib.suppress(OSError):
            peer, _ = self._socket.accept()
            _Caller(self._loop, self._worker, self._tokens, peer)


class _Caller:
    def __init__(self, loop: Loop, worker: WorkerState, tokens: tuple[str, ...], peer: socket.socket) -> None:
        self._loop = loop
        self._worker = worker
        self._tokens = tokens
        self._same_user = auth.is_same_user(peer)
        self._nonce = secrets.token_bytes(32)
        self._session: Session | None = None
        read = mismatch.reader(wire.ToWorker, self._receive, self._refuse)
        self._link: Link[msgspec.Raw] = Link(loop, peer.detach(), msgspec.Raw, read, self._gone)
        self._link.trust(False)
        self._link.send(wire.Challenge(self._nonce))
        loop.later(_GREETING_SECONDS, lambda: None if self._session else self._link.close())

    def _refuse(self, packet: bytes) -> None:
        refusal = mismatch.refusal_of(packet)
        log_refusal("malformed", f"the worker {refusal.reason}")
        self._nonce = b""
        self._link.send(refusal)
        session = self._session
        self._loop.soon(
            lambda: session.close("it sent what cannot be read") if session else self._link.close()
        )

    def _receive(self, message: wire.ToWorker, fds: list[int]) -> None:
        if self._session:
            self._session.receive(message, fds)
            return
        if not isinstance(message, wire.Hello) or not self._nonce:
            self._link.close()
            return
        nonce, self._nonce = self._nonce, b""  # one try
        if self._tokens and message.proofs:
            admitted = auth.proven(self._tokens, b"trainer", nonce, message.proofs[:2])
        else:
            admitted = self._same_user
        if not admitted:
            log_refusal("auth", "a wrong token, or another user without one")
            self._link.send(
                wire.Refusal("did not accept the token: give both sides the same STOKER_TOKEN", "auth")
            )
            return
        answer = self._worker.answer(message)
        if isinstance(answer, wire.Welcome):
            answer.proofs = auth.proofs(self._tokens, b"worker", message.nonce)
            self._link.trust(True)
            self._session = Session(self._worker, message.name, self._link.send, self._link.close, None)
        self._link.send(answer)

    def _gone(self) -> None:
        if self._session:
            self._session.close("it hung up")


def _remove_if_stale(path: str) -> None:
    """A killed worker leaves its socket's name. Any other file, and a live socket, stay."""
    with (
        contextlib.suppress(FileNotFoundError),
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe,
    ):
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)
