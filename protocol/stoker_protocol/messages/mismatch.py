"""Words for what a peer of another release has sent, and that this one cannot read."""

import typing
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


def packet_of(message: msgspec.Raw) -> bytes:
    """A list of only that message."""
    return b"\x91" + bytes(message)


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
