"""A wrong answer has no speed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.race import collates
from benchmarks.race.workloads import Workload


def contents(batch: Sequence[Any], source: Any, workload: Workload, first: int | None) -> None:
    """Compare with a plain collate of the samples from index `first`, or else of those that it names."""
    indices = np.asarray(batch[-1]).tolist() if first is None else range(first, first + workload.batch_size)
    columns = list(zip(*(source[index] for index in indices), strict=True))
    if workload.collate is collates.padded:
        rows, labels = columns
        width = max(map(len, rows))
        columns = [[np.pad(row, (0, width - len(row))) for row in rows], [row.shape for row in rows], labels]
    leaves = [np.asarray(leaf) for leaf in batch]
    if len(indices) != workload.batch_size or len(leaves) != len(columns):
        raise AssertionError(f"a batch has {len(indices)} samples and {len(leaves)} arrays")
    for leaf, expected in zip(leaves, map(np.stack, columns), strict=True):
        if leaf.dtype != expected.dtype or not np.array_equal(leaf, expected):
            raise AssertionError(f"the batch from index {indices[0]} differs from a plain collate")


def order(firsts: list[int], batch_size: int, ordered: bool) -> None:
    """`firsts` has the first index of every batch taken."""
    if len(set(firsts)) < len(firsts):
        raise AssertionError("a batch came twice")
    if ordered and firsts != list(range(0, len(firsts) * batch_size, batch_size)):
        raise AssertionError("batches were missing or out of order")
