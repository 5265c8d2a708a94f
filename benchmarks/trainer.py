"""What the stand-in for a trainer does with a batch."""

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np


def touch(batch: Sequence[Any]) -> int:
    """Read a byte of each page, as a copy to a device would. Returns the batch's size in bytes."""
    size = 0
    for leaf in batch:
        data = np.asarray(leaf).reshape(-1).view(np.uint8)
        data[:: mmap.PAGESIZE].copy()
        size += len(data)
    return size


def verify(batch: Sequence[Any], source: Any, first: int, size: int) -> None:
    """Refuse a batch that is not the `size` samples from index `first`: a wrong answer has no speed."""
    columns = zip(*(source[index] for index in range(first, first + size)), strict=True)
    for leaf, column in zip(batch, columns, strict=True):
        if not np.array_equal(np.asarray(leaf), np.stack(column)):
            raise AssertionError(f"the batch from index {first} differs from a plain collate of its samples")
