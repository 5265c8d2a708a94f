from typing import Any

def copy_plain(sample: Any, /) -> tuple[Any, int] | None:
    """A copy, and its arrays' bytes. None unless the sample is small, and holds only tuples, lists, dicts,
    Python's scalars and strings, and contiguous arrays of numbers."""
