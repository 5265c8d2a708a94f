"""Where each leaf of a stacked batch lies in its slot, so that executors can write rows in place."""

import enum
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker_protocol.arrays import SCALAR_DTYPES, Array, is_numpy_scalar
from stoker_protocol.limits import MAX_LEAVES
from stoker_protocol.messages.tasks import Layout, aligned
from stoker_protocol.packing import pack, unpack
from stoker_protocol.tree import Tree, flatten, unflatten


class LeafKind(enum.Enum):
    ARRAY = enum.auto()
    PYTHON_SCALAR = enum.auto()
    NUMPY_SCALAR = enum.auto()
    OTHER = enum.auto()  # has no column: these travel as lists beside the slot


class Leaf(NamedTuple):
    kind: LeafKind
    cls: type | None = None  # of a scalar
    dtype: Any = None  # in the sample
    shape: tuple[int, ...] = ()


class Columns:
    """A layout, read."""

    def __init__(self, tree: Tree | None, leaves: list[Leaf]) -> None:
        self.tree = tree
        self.leaves = leaves
        # As stacking does, result_type makes the byte order native.
        self.dtypes = [None if leaf.dtype is None else np.result_type(leaf.dtype) for leaf in leaves]
        self.widths = [
            0 if dtype is None else dtype.itemsize * math.prod(leaf.shape)
            for leaf, dtype in zip(leaves, self.dtypes, strict=True)
        ]
        self._places: tuple[int, list[tuple[tuple[int, ...], Any, int]]] = -1, []  # for the last `rows`

    def views(self, memory: memoryview | Array, rows: int) -> list[Array | None]:
        """Each leaf's column in a slot of `rows` rows."""
        known, places = self._places
        if rows != known:
            offsets = itertools.accumulate([aligned(rows * width) for width in self.widths], initial=0)
            shapes = [(rows, *leaf.shape) for leaf in self.leaves]
            places = list(zip(shapes, self.dtypes, offsets, strict=False))
            self._places = rows, places  # at once, since loaders in other threads may share a layout
        return [
            None if dtype is None else np.ndarray(shape, dtype, memory, offset)
            for shape, dtype, offset in places
        ]

    def batch(self, memory: Array, rows: int, others: Sequence[list[Any]]) -> Any:
        """The batch in a full slot. `others` has a list for each leaf without a column."""
        lists = iter(others)
        leaves = [next(lists) if view is None else view for view in self.views(memory, rows)]
        return unflatten(self.tree, iter(leaves))

    def samples(self, values: Sequence[Any], count: int) -> list[Any]:
        """Samples that collate as those did which gave each leaf's first `count` `values`."""
        columns = []
        for leaf, column in zip(self.leaves, values, strict=True):
            if leaf.kind is LeafKind.ARRAY:
                column = [column[row, ...] for row in range(count)]
            elif leaf.kind is LeafKind.PYTHON_SCALAR and isinstance(column, np.ndarray):
                column = column.tolist()
            columns.append(column)
        return [unflatten(self.tree, (column[row] for column in columns)) for row in range(count)]


@functools.lru_cache(64)
def columns_of(spec: bytes) -> Columns:
    return Columns(*unpack(spec))


def layout_of(sample: Any) -> Layout | None:
    """The layout of samples like this one, whose tensors are arrays already. None if they can have none."""
    values: list[Any] = []
    tree = flatten(sample, values)
    if len(values) > MAX_LEAVES:
        return None
    # Each task carries its layout. Leaves that are alike are one object, and so take two bytes of the pickle.
    kinds: dict[Any, Leaf] = {}
    leaves = [kinds.setdefault((leaf, id(leaf.dtype)), leaf) for leaf in map(_leaf_of, values)]
    if any(leaf.dtype is not None and (leaf.dtype.hasobject or not leaf.dtype.itemsize) for leaf in leaves):
        return None
    widths = Columns(tree, leaves).widths
    return Layout(pack((tree, leaves)), sum(widths), tuple(widths))


def _leaf_of(value: Any) -> Leaf:
    cls = type(value)
    if cls is np.ndarray:
        return Leaf(LeafKind.ARRAY, None, value.dtype, value.shape)
    if cls in SCALAR_DTYPES:
        return Leaf(LeafKind.PYTHON_SCALAR, cls, SCALAR_DTYPES[cls])
    if is_numpy_scalar(cls):
        return Leaf(LeafKind.NUMPY_SCALAR, cls, value.dtype)
    return Leaf(LeafKind.OTHER)
