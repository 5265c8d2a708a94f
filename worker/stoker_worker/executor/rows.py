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


class _Kind(enum.IntEnum):
    """As in _rows.c."""

    SEQUENCE = 0
    DICT = 1
    CONTAINER = 2
    ARRAY = 3
    SCALAR = 4
    OTHER = 5


class _Step(NamedTuple):
    kind: _Kind
    cls: Any = None  # what the value must be; None for an array that always needs the fallback
    detail: Any = None  # a dict's keys, or an array's shape
    # Gives a container's children, an ARRAY's array or an OTHER's copy; NotImplemented if it does not match.
    fallback: Callable[[Any], Any] | None = None
    dtype: Any = None  # the column's
    width: int = 0  # a container's children, or the bytes of a row


@functools.lru_cache(64)
def _steps_of(spec: bytes) -> tuple[_Step, ...]:
    columns = columns_of(spec)
    return tuple(_walk(columns.tree, map(_leaf_step, columns.leaves, columns.dtypes, columns.widths)))


def _walk(tree: Tree | None, leaves: Iterator[_Step]) -> Iterator[_Step]:
    if tree is None:
        yield next(leaves)
        return
    node, count = node_of(tree.cls), len(tree.children)
    if tree.cls is dict:
        yield _Step(_Kind.DICT, dict, tuple(tree.keys))
    elif node in (Node.DICT, Node.DATACLASS):
        yield _Step(
            _Kind.CONTAINER, tree.cls, None, functools.partial(_children, node, tree.keys), None, count
        )
    else:
        yield _Step(_Kind.SEQUENCE, tree.cls, width=count)
    for child in tree.children:
        yield from _walk(child, leaves)


def _leaf_step(leaf: Leaf, dtype: Any, width: int) -> _Step:
    if leaf.kind is LeafKind.OTHER:
        return _Step(_Kind.OTHER, fallback=copy_without_column)
    plain = leaf.dtype.kind in "biufc" and leaf.dtype.isnative and leaf.dtype.type.__module__ == "numpy"
    if leaf.cls in (bool, int, float) or (plain and leaf.cls is leaf.dtype.type):
        return _Step(_Kind.SCALAR, leaf.cls, width=width)
    shape = np.array(leaf.shape, np.intp).tobytes()
    if leaf.kind is not LeafKind.ARRAY:
        return _Step(_Kind.ARRAY, None, shape, functools.partial(_scalar, leaf), dtype, width)
    return _Step(
        _Kind.ARRAY, np.ndarray if plain else None, shape, functools.partial(_array, leaf), dtype, width
    )


def _children(node: Node, expected: Sequence[Any], value: Any) -> Any:
    keys, values = split(value, node)
    return values if keys == expected else NotImplemented


def _array(leaf: Leaf, value: Any) -> Any:
    array = as_array(value)
    return array if array is not None and array.dtype == leaf.dtype else NotImplemented


def _scalar(leaf: Leaf, value: Any) -> Any:
    return _array(leaf, np.asarray(value)) if type(value) is leaf.cls else NotImplemented
