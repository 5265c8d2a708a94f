"""Numbers and keys as a reader wants them."""

from stoker_protocol.arguments import show
from stoker_worker.profiling.events import Label

_KEYS = 32


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.2f} s" if seconds < 100 else f"{seconds:,.0f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.0f} us"


def size(count: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * factor:
            return f"{count / factor:.3g} {unit}"
    return f"{count:.0f} B"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def sample(label: Label, stream: int | None = None) -> str:
    words = f"sample {show(label)}"
    if isinstance(label, list):
        words = "the batch of " + ", ".join(map(show, label[:_KEYS])) + ", ..." * (len(label) > _KEYS)
    return words if stream is None else f"{words} of stream {stream}"
