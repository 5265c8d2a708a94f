"""Exceptions of the user's code, turned into messages and back."""

import traceback
from types import TracebackType

from stoker_protocol.messages.tasks import Fault
from stoker_protocol.packing import pack, unpack

_MAX_TEXT = 32 << 10
_MAX_EXCEPTION = 1 << 20


def fault_of(error: BaseException, verb: str = "raised") -> Fault:
    lines = traceback.format_exception(type(error), error, _users_frames(error.__traceback__))
    headline = traceback.format_exception_only(error)[-1 - len(getattr(error, "__notes__", ()))].strip()
    try:
        packed: bytes | None = pack(error)
    except Exception:
        packed = None
    if packed and len(packed) > _MAX_EXCEPTION:
        packed = None
    return Fault(clipped(f"{verb} {headline}", 1000), clipped("".join(lines)), packed)


def cause_of(fault: Fault) -> BaseException | None:
    """The original exception, if it can be rebuilt."""
    try:
        cause = unpack(fault.exception) if fault.exception else None
    except Exception:
        return None
    return cause if isinstance(cause, BaseException) else None


def clipped(text: str, limit: int = _MAX_TEXT) -> str:
    """Short enough to send, and free of the lone surrogates that undecodable file names leave."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def _users_frames(frames: TracebackType | None) -> TracebackType | None:
    """Drops Stoker's own frames above the user's, unless there are no others."""
    first = frames
    while first and first.tb_frame.f_globals.get("__name__", "").startswith("stoker_worker."):
        first = first.tb_next
    return first or frames
