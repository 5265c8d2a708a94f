from collections.abc import Callable, Iterable
from typing import Any

def copy_plain(sample: Any, /) -> tuple[Any, int] | None:
    """A copy, and its arrays' bytes. None unless the sample is small, and holds only tuples, lists, dicts,
    Python's scalars and strings, and contiguous arrays of numbers."""

def copy_each(
    get: Callable[[Any], Any],
    keys: Iterable[Any],
    start: int,
    status: memoryview,
    word: int,
    copies: list[Any],
    most: int,
    /,
) -> tuple[int, tuple[Any] | None]:
    """Appends a copy of each key's sample, up to one that is not plain or has over `most` bytes.

    Returns the bytes copied, and that sample. Each row's number goes into that word of the status page first.
    """

def dict_version(table: dict[Any, Any], /) -> int | None:
    """A number that changes whenever the dict does. None from Python 3.14 on, which keeps none."""
