"""Messages and descriptors between two processes of one machine.

A packet is a list of messages. SOCK_SEQPACKET sends it whole or not at all, so neither a signal nor a death
leaves half a message behind.
"""

import array
import contextlib
import functools
import os
import socket
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec

from stoker_protocol.system.syscalls import memfd_create

M = TypeVar("M")

MAX_PACKET = 64 << 10
_IN_FILE = b"\xc1"  # not MessagePack; says that the packet is in the last descriptor
_ANCILLARY = socket.CMSG_SPACE(8 * 4)
# As plain ints, because combining enum flags costs more than the system call.
_WAIT = int(socket.MSG_CMSG_CLOEXEC)
_POLL = int(socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT)
_SEND = int(socket.MSG_NOSIGNAL)
_TRY_SEND = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_CUT = int(socket.MSG_CTRUNC)

encode = msgspec.msgpack.Encoder().encode


class Hangup(Exception):
    """The other end is gone."""


def pair() -> tuple[int, int]:
    left, right = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return left.detach(), right.detach()


@functools.cache
def _decoder(incoming: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(list[incoming])


def decode(incoming: Any, packet: bytes | memoryview) -> list[Any]:
    """The messages in a packet. Raises ValueError for anything that is not a list of `incoming`."""
    try:
        messages: list[Any] = _decoder(incoming).decode(packet)
    except (msgspec.DecodeError, RecursionError, OverflowError) as error:
        raise ValueError(f"a malformed message: {error}") from None
    return messages


class Channel(Generic[M]):
    """Owns `fd`, and receives messages of the union `incoming`."""

    def __init__(self, fd: int, incoming: Any) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=fd)
        self._socket.setblocking(True)  # whatever socket.setdefaulttimeout says
        self._incoming = incoming
        self._was_reset = False
        self.trusted = True  # or else it takes no descriptors, and so no long packets
        self._buffer = memoryview(bytearray(MAX_PACKET))

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, *messages: object, fds: Sequence[int] = ()) -> None:
        """Waits for room. The caller keeps its copy of `fds`."""
        self.send_packet(encode(messages), fds, wait=True)

    def send_packet(self, packet: bytes, fds: Sequence[int], *, wait: bool) -> bool:
        """False if there is no room, and `wait` is not set."""
        if len(packet) > MAX_PACKET:
            with open(memfd_create("stoker-packet"), "wb") as file:
                file.write(packet)
                file.flush()
                return self.send_packet(_IN_FILE, [*fds, file.fileno()], wait=wait)
        flags = _SEND if wait else _TRY_SEND
        try:
            if fds:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))
                self._socket.sendmsg([packet], [rights], flags)
            else:
                self._socket.send(packet, flags)
        except BlockingIOError:
            return False
        except ConnectionError as error:
            raise Hangup from error
        return True

    def receive(self, *, wait: bool = True) -> tuple[list[M], list[int]]:
        """One packet, and its descriptors, which the caller now owns. Empty if none has come."""
        try:
            size, rights, flags, _ = self._socket.recvmsg_into(
                [self._buffer], _ANCILLARY * self.trusted, _WAIT if wait else _POLL
            )
        except BlockingIOError:
            return [], []
        except ConnectionResetError:
            # The peer died with packets unread. Linux reports that once, ahead of what it had sent, and
            # gVisor for ever, behind it.
            if self._was_reset:
                raise Hangup from None
            self._was_reset = True
            return self.receive(wait=wait)
        if not size:
            raise Hangup
        fds = array.array("i", rights[0][2]).tolist() if rights else []
        if flags & _CUT:
            if not self.trusted:
                raise Hangup
            raise OSError("out of file descriptors: raise `ulimit -n`")
        packet: bytes | memoryview = self._buffer[:size]
        if fds and packet == _IN_FILE:
            with open(fds.pop(), "rb") as file:
                file.seek(0)
                packet = file.read()
        try:
            return decode(self._incoming, packet), fds
        except ValueError as error:
            for fd in fds:
                os.close(fd)
            raise Hangup from error

    def hang_up(self, how: int = socket.SHUT_RDWR) -> None:
        """Ends the conversation even if a forked child has a copy, and wakes a thread that waits on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(how)

    def close(self) -> None:
        self._socket.close()
