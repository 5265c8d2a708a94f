"""The fast path: samples that match a layout go straight into their rows of the slot.

A tiny sample costs less than a walk over its structure in Python does, so the loop is compiled, from _rows.c.
That loop knows only the commonest cases, and calls the rules here for all others.
"""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker_protocol.arrays import as_array
from stoker_protocol.layout import Leaf, LeafKind, columns_of
from stoker_protocol.messages.tasks import Layout, Task
from stoker_protocol.tree import Node, Tree, node_of, split
from stoker_worker.executor.copying import copy_without_column
from stoker_worker.executor.python_rows import PythonLoop
from stoker_worker.process.status_page import ROW

try:
    from stoker_worker._rows import Writer as CompiledLoop
except ImportError:  # installed without a compiler; `compiled_loops` tells the user
    CompiledLoop = None  # type: ignore[assignment,misc]


class RowWriter:
    """Writes a task's rows into `memory`, its slot."""

    def __init__(self, task: Task, layout: Layout, memory: memoryview) -> None:
        self._spec, self._memory, self._first = layout.spec, memory, task.first
        self._place = (task.stop - task.first, 0) if task.compact else (task.order.rows, task.first)
        self._loop: CompiledLoop | PythonLoop
        if CompiledLoop is not None:
            self._loop = CompiledLoop(_steps_of(layout.spec), memory, *self._place, task.first, task.stop)
        else:
            self._loop = PythonLoop(columns_of(layout.spec), self._views(), task.first)

    def fill(self, get: Callable[[Any], Any], keys: Any, start: int, status: memoryview) -> tuple[Any] | None:
        """Writes rows from `start` on, up to a sample that does not match, and returns that one."""
        return self._loop.fill(get, keys, start, status, ROW)

    def others(self) -> list[list[Any]]:
        """The values of each leaf that has no column."""
        return self._loop.others()

    def samples(self, stop: int) -> list[Any]:
        """The rows before `stop` as samples again, for the slow path to go on from."""
        others, count = iter(self.others()), stop - self._first
        return columns_of(self._spec).samples(
            [next(others) if v is None else v[:count] for v in self._views()], count
        )

    def _views(self) -> list[Any]:
        """Each column from the task's first row on."""
        rows, skipped = self._place
        return [None if v is None else v[skipped:] for v in columns_of(self._spec).views(self._memory, rows)]


class Kind(enum.IntEnum):
    """As in _rows.c."""

    SEQUENCE = 0
    DICT = 1
    CONTAINER = 2
    ARRAY = 3
    SCALAR = 4
    OTHER = 5
    RAGGED = 6


class Step(NamedTuple):
    kind: Kind
    cls: Any = None  # what the value must be; None for an array that always needs the fallback
    detail: Any = None  # a dict's keys, or an array's shape
    # Gives a container's children, an ARRAY's array or an OTHER's copy; NotImplemented if it does not match.
    fallback: Callable[[Any], Any] | None = None
    dtype: Any = None  # the column's
    width: int = 0  # a container's children, or the bytes of a row


@functools.lru_cache(64)
def _steps_of(spec: bytes) -> tuple[Step, ...]:
    columns = columns_of(spec)
    return tuple(walk(columns.tree, map(leaf_step, columns.leaves, columns.dtypes, columns.widths)))


def walk(tree: Tree | None, leaves: Iterator[Step]) -> Iterator[Step]:
    if tree is None:
        yield next(leaves)
        return
    node, count = node_of(tree.cls), len(tree.children)
    if tree.cls is dict:
        yield Step(Kind.DICT, dict, tuple(tree.keys))
    elif node in (Node.DICT, Node.DATACLASS):
        yield Step(Kind.CONTAINER, tree.cls, None, functools.partial(_children, node, tree.keys), None, count)
    else:
        yield Step(Kind.SEQUENCE, tree.cls, width=count)
    for child in tree.children:
        yield from walk(child, leaves)


def leaf_step(leaf: Leaf, dtype: Any, width: int) -> Step:
    if leaf.kind is LeafKind.OTHER:
        return Step(Kind.OTHER, fallback=copy_without_column)
    plain = leaf.dtype.kind in "biufc" and leaf.dtype.isnative and leaf.dtype.type.__module__ == "numpy"
    if leaf.cls in (bool, int, float) or (plain and leaf.cls is leaf.dtype.type):
        return Step(Kind.SCALAR, leaf.cls, width=width)
    shape = np.array(leaf.shape, np.intp).tobytes()
    if leaf.kind is not LeafKind.ARRAY:
        return Step(Kind.ARRAY, None, shape, functools.partial(_scalar, leaf), dtype, width)
    return Step(
        Kind.ARRAY, np.ndarray if plain else None, shape, functools.partial(as_leaf, leaf), dtype, width
    )


def _children(node: Node, expected: Sequence[Any], value: Any) -> Any:
    keys, values = split(value, node)
    return values if keys == expected else NotImplemented


def as_leaf(leaf: Leaf, value: Any) -> Any:
    array = as_array(value)
    return array if array is not None and array.dtype == leaf.dtype else NotImplemented


def _scalar(leaf: Leaf, value: Any) -> Any:
    return as_leaf(leaf, np.asarray(value)) if type(value) is leaf.cls else NotImplemented
