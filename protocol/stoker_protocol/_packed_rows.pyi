from typing import Any

from stoker_protocol.arrays import Array

def row_of(
    fields: tuple[tuple[Any, Array, bytes], ...], pieces: Array, first: int, stop: int, length: int, /
) -> dict[Any, Array]:
    """The row of pieces `first` to `stop`, with its positions and segments. A field is a name, its tokens and
    one of padding. `pieces` has the start and the size of each in turn."""
