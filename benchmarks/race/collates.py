"""The fastest ways we know to make a batch in NumPy. The ceiling and every peer use them.

Each takes the samples and their number. `empty` gives the arrays to fill, so that a contestant can have the
batch made where it wants it.
"""

import itertools
import math
import mmap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

Samples = Iterable[Sequence[Any]]
Empty = Callable[[tuple[int, ...], Any], np.ndarray]
Collate = Callable[..., list[np.ndarray]]

SLOT_BYTES = 256 << 20  # only the pages that are written take memory


class Slots:
    """Gives out arrays in shared memory. An array that the slot's last batch had too is not made again."""

    def __init__(self, count: int) -> None:
        self._rotation = itertools.cycle([(mmap.mmap(-1, SLOT_BYTES), {}) for _ in range(count)])

    def turn(self) -> None:
        (self._memory, self._arrays), self._offset = next(self._rotation), 0

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        key = self._offset, shape, dtype
        if (known := self._arrays.get(key)) is None:
            array = np.ndarray(shape, dtype, self._memory, self._offset)
            known = self._arrays[key] = array, self._offset + math.ceil(array.nbytes / 64) * 64
        array, self._offset = known
        return array


def by_rows(samples: Samples, count: int, empty: Empty = np.empty) -> list[np.ndarray]:
    """For large samples: each is copied while it is still in the CPU's cache."""
    data, labels = None, empty((count,), np.int64)
    for row, (array, label) in enumerate(samples):
        if data is None:
            data = empty((count, *array.shape), array.dtype)
        data[row], labels[row] = array, label
    return [data, labels]


def by_columns(samples: Samples, count: int, empty: Empty = np.empty) -> list[np.ndarray]:
    """For small ones: `bytes.join` takes a fraction of the time of `np.stack`."""
    *columns, labels = zip(*samples, strict=False)
    batch = [empty((count, *column[0].shape), column[0].dtype) for column in columns]
    for leaf, column in zip(batch, columns, strict=True):
        leaf.data.cast("B")[:] = b"".join(column)
    return [*batch, _integers(labels, empty)]


def padded(samples: Samples, count: int, empty: Empty = np.empty) -> list[np.ndarray]:
    """Rows filled with zeros up to the longest, their lengths as a column, and the labels."""
    rows, labels = zip(*samples, strict=False)
    lengths = list(map(len, rows))
    data = empty((count, max(lengths)), rows[0].dtype)
    data.fill(0)
    flat = data.reshape(-1).data
    for start, length, row in zip(range(0, data.size, data.shape[1]), lengths, rows, strict=True):
        flat[start : start + length] = row
    return [data, _integers(lengths, empty).reshape(count, 1), _integers(labels, empty)]


def _integers(values: Sequence[int], empty: Empty) -> np.ndarray:
    leaf = empty((len(values),), np.int64)
    leaf[:] = np.fromiter(values, np.int64, len(values))
    return leaf
