"""A RowWriter that needs no compiler: its loop is Python that is generated for each layout.

The generated text holds only names that are made here: the user's keys and classes come in as constants.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from stoker_protocol.arrays import IMMUTABLE, SCALAR_DTYPES, as_array
from stoker_protocol.layout import Leaf, LeafKind, columns_of
from stoker_protocol.messages import Layout, Task
from stoker_protocol.tree import Node, Tree, node_of, split
from stoker_worker.copying import copy_without_column
from stoker_worker.note import ROW

# Arrays up to this size are gathered as bytes and written together, which is cheaper than row by row.
_SMALL_BYTES = 1024


class GeneratedWriter:
    def __init__(self, task: Task, layout: Layout, memory: memoryview) -> None:
        self._columns = columns_of(layout.spec)
        self._first = task.first
        rows, first = (task.stop - task.first, 0) if task.compact else (task.order.rows, task.first)
        # Each starts at the task's first row.
        self._views: list[Any] = [None if v is None else v[first:] for v in self._columns.views(memory, rows)]
        self._loop, small, self._brisk = _compile(layout.spec, task.brisk)
        # For each leaf, what has been gathered and not yet written. None for large arrays.
        self._gathered: list[list[Any] | None] = [[] if gathers else None for gathers in small]
        self._sinks = [
            view if values is None else values
            for view, values in zip(self._views, self._gathered, strict=True)
        ]

    def fill(self, get: Callable[[Any], Any], keys: Any, start: int, note: memoryview) -> tuple[Any] | None:
        note[ROW] = start
        return self._loop(get, keys, start, self._first, note, *self._sinks)  # type: ignore[no-any-return]

    def row(self, note: memoryview) -> int:
        return self._first + len(self._sinks[0]) if self._brisk else note[ROW]

    def finish(self, stop: int) -> list[list[Any]] | None:
        """Writes what was gathered, which fails if an int is too large."""
        others = []
        for leaf, view, values in zip(self._columns.leaves, self._views, self._gathered, strict=True):
            if values is None:
                continue
            if leaf.kind is LeafKind.OTHER:
                others.append(values)
                continue
            try:
                view[: stop - self._first] = _as_column(leaf, values)
            except struct.error:
                return None
        return others

    def samples(self, stop: int) -> list[Any]:
        columns: list[Any] = []
        for leaf, view, values in zip(self._columns.leaves, self._views, self._gathered, strict=True):
            if values is None:
                columns.append(view[: stop - self._first])
            else:
                columns.append(_as_column(leaf, values) if leaf.kind is LeafKind.ARRAY else values)
        return self._columns.samples(columns, stop - self._first)


def _as_column(leaf: Leaf, values: list[Any]) -> Any:
    if leaf.kind is LeafKind.ARRAY:
        return np.ndarray((len(values), *leaf.shape), leaf.dtype, b"".join(values))
    if leaf.cls in (int, float):
        code = "q" if leaf.cls is int else "d"
        return np.frombuffer(struct.pack(f"{len(values)}{code}", *values), leaf.dtype)
    return np.array(values, leaf.dtype)


@functools.lru_cache(64)
def _compile(spec: bytes, brisk: bool) -> tuple[Callable[..., Any], list[bool], bool]:
    """The loop; for each leaf, whether it gathers; and whether the loop leaves the note alone."""
    columns = columns_of(spec)
    source = _Source(iter(columns.leaves))
    source.match("sample", columns.tree)
    sinks = "".join(f", sink{number}" for number in range(len(source.gathers)))
    # Every check comes before any write, so that a miss leaves no part of its sample behind.
    body = "".join(f"        {line}\n" for line in (*source.checks, *source.writes))
    shared = "".join(f", {name}={name}" for name in source.shared)
    brisk = brisk and bool(source.gathers) and all(source.gathers)
    loop = (
        "for key in keys:" if brisk else f"for row, key in enumerate(keys, start):\n        note[{ROW}] = row"
    )
    head = f"def fill(get, keys, start, first, note{sinks}{shared}):"
    text = f"{head}\n    {loop}\n        sample = get(key)\n{body}"
    exec(compile(text, "<stoker_worker rows>", "exec"), source.constants)
    return source.constants["fill"], source.gathers, brisk


class _Source:
    """The lines of the loop's body."""

    def __init__(self, leaves: Iterator[Leaf]) -> None:
        self._leaves = leaves
        self._names = itertools.count()
        self.checks: list[str] = []
        self.writes: list[str] = []
        self.gathers: list[bool] = []
        self.shared: list[str] = []  # constants that the loop may replace by equal objects
        self.constants: dict[str, Any] = {
            "__name__": __name__,
            "ndarray": np.ndarray,
            "as_array": as_array,
            "split": split,
            "other": copy_without_column,
            "same": lambda dtype, expected: dtype if dtype == expected else None,
            "PLAIN": IMMUTABLE.difference(SCALAR_DTYPES),
        }

    def match(self, value: str, tree: Tree | None) -> None:
        if tree is None:
            self._match_leaf(value, next(self._leaves))
            return
        node = node_of(tree.cls)
        self._miss_if(f"type({value}) is not {self._constant(tree.cls)}")
        if node is Node.DICT:
            self._miss_if(f"tuple({value}) != {self._constant(tree.keys)}")
            value += ".values()"
        elif node is Node.DATACLASS:
            self.checks.append(f"fields, values = split({value}, {self._constant(node)})")
            self._miss_if(f"fields != {self._constant(tree.keys)}")
            value = "values"
        children = [self._name("value") for _ in tree.children]
        self.checks += [f"try: [{', '.join(children)}] = {value}", "except ValueError: return (sample,)"]
        for name, child in zip(children, tree.children, strict=True):
            self.match(name, child)

    def _match_leaf(self, value: str, leaf: Leaf) -> None:
        if value == "sample":  # a miss returns the sample as it came
            value = self._name("value")
            self.checks.append(f"{value} = sample")
        sink = f"sink{len(self.gathers)}"
        write = f"{sink}.append({value})"
        if leaf.kind is LeafKind.OTHER:
            self._miss_if(f"type({value}) not in PLAIN and ({value} := other({value})) is NotImplemented")
        elif leaf.kind is LeafKind.ARRAY:
            self._miss_if(f"type({value}) is not ndarray and ({value} := as_array({value})) is None")
            if len(leaf.shape) == 1:  # cheaper than building the shape
                self._miss_if(f"{value}.ndim != 1 or len({value}) != {int(leaf.shape[0])}")
            else:
                self._miss_if(f"{value}.shape != {self._constant(leaf.shape)}")
            # Comparing identity is cheaper, and a source's arrays tend to share one dtype object.
            dtype = self._constant(leaf.dtype)
            self.shared.append(dtype)
            self._miss_if(
                f"{value}.dtype is not {dtype} and ({dtype} := same({value}.dtype, {dtype})) is None"
            )
            small = leaf.dtype.itemsize * np.prod(leaf.shape) <= _SMALL_BYTES
            write = f"{sink}.append({value}.tobytes())" if small else f"{sink}[row - first] = {value}"
        else:
            self._miss_if(f"type({value}) is not {self._constant(leaf.cls)}")
            if leaf.dtype.kind in "mMV":  # one class, many dtypes
                self._miss_if(f"{value}.dtype != {self._constant(leaf.dtype)}")
                write = f"{sink}.append({value}.copy())"
        self.writes.append(write)
        self.gathers.append(write.endswith(")"))

    def _miss_if(self, condition: str) -> None:
        self.checks.append(f"if {condition}: return (sample,)")

    def _constant(self, value: Any) -> str:
        name = self._name("constant")
        self.constants[name] = value
        return name

    def _name(self, stem: str) -> str:
        return f"{stem}{next(self._names)}"
