"""Warnings that come up while a task runs. They go with its result, to the log of its own loader alone."""

from stoker_protocol.faults import clipped

_MOST = 16
_pending: dict[str, None] = {}


def warn(text: str) -> None:
    if len(_pending) < _MOST:
        _pending[clipped(text, 1000)] = None


def take() -> list[str]:
    texts = list(_pending)
    _pending.clear()
    return texts
