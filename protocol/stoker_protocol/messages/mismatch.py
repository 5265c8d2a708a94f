"""Notices what a peer of another release has sent and this one cannot read, and puts it into words."""

import functools
import os
import typing
from collections.abc import Callable
from typing import Any

import msgspec

from stoker_protocol.messages import wire
from stoker_protocol.version import RELEASE

ADVICE = "install one release on both sides"


def refusal_of(packet: bytes) -> wire.Refusal:
    """A worker's answer to a packet that it cannot decode."""
    what = _unreadable(packet, wire.ToWorker)
    return wire.Refusal(
        f"runs Stoker {RELEASE}, which cannot read the trainer's {what}: {ADVICE}", "mismatch"
    )


def complaint_about(packet: bytes) -> str:
    """A trainer's, as the rest of a sentence that begins with the worker."""
    what = _unreadable(packet, wire.FromWorker)
    return f"runs another release, whose {what} this trainer's Stoker {RELEASE} cannot read: {ADVICE}"


def reader(
    union: Any, receive: Callable[[Any, list[int]], None], unreadable: Callable[[bytes], None]
) -> Callable[[msgspec.Raw, list[int]], None]:
    """For a link that gives raw messages. `unreadable` gets a packet of only the one that is no `union`."""
    decode = _decoder(union).decode

    def read(raw: msgspec.Raw, fds: list[int]) -> None:
        try:
            message = decode(raw)
        except (msgspec.DecodeError, ValueError, RecursionError, OverflowError):
            while fds:
                os.close(fds.pop())
            unreadable(b"\x91" + bytes(raw))
        else:
            receive(message, fds)

    return read


@functools.cache
def _decoder(union: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(union)


def _unreadable(packet: bytes, union: Any) -> str:
    try:
        for raw in msgspec.msgpack.decode(packet, type=list[msgspec.Raw]):
            try:
                msgspec.msgpack.decode(raw, type=union)
            except msgspec.ValidationError as error:
                tag = msgspec.msgpack.decode(raw, type=list[msgspec.Raw])[0]
                name = msgspec.msgpack.decode(tag, type=str)
                if name in [each.__name__ for each in typing.get_args(union)]:
                    return f"{name} ({ascii(str(error))[1:-1][:200]})"
                return f"new message {name[:40]!a}"
    except (ValueError, msgspec.DecodeError, IndexError, RecursionError, OverflowError):
        pass
    return "packet"
