from typing import Any

from stoker_protocol.arrays import Array

def measure(arrays: tuple[Any, ...], /) -> tuple[Array, int] | None:
    """Their shapes as a table, and the greatest length. None unless all are contiguous arrays of one native
    type of number, and differ in nothing but their first axis."""

def pad_into(
    arrays: tuple[Array, ...], out: Array, blank: bytes | None = None, left: bool = False, /
) -> None:
    """Copies each into its row, and fills the rest from `blank`, a row of padding, or else with zeros."""

def pad_runs(memory: memoryview, runs: Array, out: Array, blank: bytes | None, left: bool, /) -> None:
    """As `pad_into`, for arrays in `memory`. A row of `runs` has where one starts, and its length."""
