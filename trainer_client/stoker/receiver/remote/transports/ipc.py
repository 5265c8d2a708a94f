"""A connection to a worker on this machine."""

import secrets
import socket
from collections.abc import Sequence

import msgspec

from stoker.receiver.remote.transports.base import HUNG_UP, ConnectionOwner, Problem, hello
from stoker_protocol.messages import mismatch, wire
from stoker_protocol.net import auth
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.system.loop import Link, Loop


class IpcConnection:
    def __init__(
        self, loop: Loop, owner: ConnectionOwner, endpoint: Endpoint, tokens: tuple[str, ...]
    ) -> None:
        self._owner = owner
        self._tokens = tokens
        self._nonce = secrets.token_bytes(32)
        self._up = self._closed = False
        self._link: Link[msgspec.Raw] | None = None
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as peer:
            try:
                peer.connect(endpoint.host)
            except PermissionError:
                problem = Problem("belongs to another user: run both as one, or give both a token", "auth")
                loop.soon(lambda: self._down(problem))
            except OSError as error:
                problem = Problem(
                    f"cannot be reached ({error.strerror}): start `stoker worker --listen {endpoint}`"
                )
                loop.soon(lambda: self._down(problem))
            else:
                self._same_user = auth.is_same_user(peer)
                read = mismatch.reader(wire.FromWorker, self._receive, self._unreadable)
                self._link = Link(loop, peer.detach(), msgspec.Raw, read, lambda: self._down(HUNG_UP))
                self._link.trust(False)

    def send(self, message: wire.ToWorker, fds: Sequence[int] = ()) -> None:
        if self._link:
            self._link.send(message, fds)

    def close(self) -> None:
        self._closed = True
        if self._link:
            self._link.close()

    def _unreadable(self, packet: bytes) -> None:
        self._down(Problem(mismatch.complaint_about(packet), "mismatch"))

    def _receive(self, message: wire.FromWorker, fds: list[int]) -> None:
        if self._closed or self._link is None:
            return
        if self._up:
            self._owner.received(message, fds)
        elif isinstance(message, wire.Challenge):
            greeting = hello(encrypt=False)
            greeting.nonce, greeting.proofs = (
                self._nonce,
                auth.proofs(self._tokens, b"trainer", message.nonce),
            )
            self.send(greeting)
        elif isinstance(message, wire.Refusal):
            self._down(Problem(message.reason, message.kind))
        elif isinstance(message, wire.Welcome) and (
            self._same_user or auth.proven(self._tokens, b"worker", self._nonce, message.proofs)
        ):
            self._up = True
            self._link.trust(True)
            self._owner.connected(message)
        else:
            self._down(Problem("belongs to another user, and does not have the token", "auth"))

    def _down(self, problem: Problem) -> None:
        if not self._closed:
            self.close()
            self._owner.disconnected(problem)
