"""The loop of _rows.c in plain Python, for an installation without a compiler. The results are the same."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from stoker_protocol.arrays import as_array
from stoker_protocol.layout import Columns, Leaf, LeafKind
from stoker_protocol.tree import Tree, node_of, split
from stoker_worker.executor.copying import copy_without_column


class PythonLoop:
    """`views` has each leaf's column from row `first` on, or None for a leaf without one."""

    def __init__(self, columns: Columns, views: list[Any], first: int) -> None:
        self._tree = columns.tree
        self._first = first
        self._leaves = [(leaf, [] if v is None else v) for leaf, v in zip(columns.leaves, views, strict=True)]

    def fill(
        self, get: Callable[[Any], Any], keys: Iterable[Any], start: int, status: memoryview, word: int
    ) -> tuple[Any] | None:
        for row, key in enumerate(keys, start):
            status[word] = row
            sample = get(key)
            if not _put(sample, self._tree, iter(self._leaves), row - self._first):
                return (sample,)
        return None

    def others(self) -> list[list[Any]]:
        return [values for leaf, values in self._leaves if leaf.kind is LeafKind.OTHER]


def _put(value: Any, tree: Tree | None, leaves: Iterator[tuple[Leaf, Any]], row: int) -> bool:
    """False if the value does not match."""
    if tree is None:
        return _put_leaf(value, *next(leaves), row)
    if (node := node_of(tree.cls)) is None or type(value) is not tree.cls:
        return False
    keys, parts = split(value, node)
    if len(parts) != len(tree.children) or keys != tree.keys:
        return False
    return all(_put(part, child, leaves, row) for part, child in zip(parts, tree.children, strict=True))


def _put_leaf(value: Any, leaf: Leaf, column: Any, row: int) -> bool:
    if leaf.kind is LeafKind.OTHER:
        column.append(value if type(value) in (str, bytes) else copy_without_column(value))
        return column[-1] is not NotImplemented
    if leaf.kind is LeafKind.ARRAY:
        array = value if type(value) is np.ndarray else as_array(value)
    else:
        array = np.asarray(value) if type(value) is leaf.cls else None
    if array is None or array.dtype != leaf.dtype or array.shape != leaf.shape:
        return False
    column[row] = array
    return True
