from collections.abc import Callable, Iterable
from typing import Any

class Writer:
    """Writes rows `first` to `stop` of a batch into a slot of `rows` rows, behind `skipped` of them.

    `steps` walks the layout's tree, parents first; executor/rows.py makes them.
    """

    def __init__(
        self, steps: tuple[Any, ...], memory: memoryview, rows: int, skipped: int, first: int, stop: int, /
    ) -> None: ...
    def fill(
        self, get: Callable[[Any], Any], keys: Iterable[Any], start: int, status: memoryview, word: int, /
    ) -> tuple[Any] | None:
        """As `RowWriter.fill`. Each row's number goes into that word of the status page first."""

    def others(self) -> list[list[Any]]:
        """The values so far of each leaf that has no column."""
