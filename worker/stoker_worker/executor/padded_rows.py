"""The fast path of padding, for a task that has a whole batch.

A row's width is known only when the last sample is. So the compiled loop lays each array behind the one
before, in memory that stays in the cache, and they go from there to their rows in the slot.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker_protocol.collate import Gathered
from stoker_protocol.layout import Columns, Leaf, LeafKind, columns_of, layout_of
from stoker_protocol.ring import memfd
from stoker_protocol.tree import unflatten
from stoker_worker.executor import rows
from stoker_worker.executor.rows import Kind, Step
from stoker_worker.process.status_page import ROW

_MEMORY_BYTES = 8 << 20  # a larger batch gains nothing
_RUN = Leaf(LeafKind.ARRAY, None, np.dtype(np.int64), (2,))
_MOST_PAUSED = 1024


class PaddedRows:
    """As a `RowWriter`. It takes batches like the last one that it was shown, and pauses after each miss."""

    def __init__(self) -> None:
        self._memory = memfd.map_blank(_MEMORY_BYTES)
        self._columns: Columns | None = None
        self._models: list[Any] = []  # an empty array for each leaf that is padded
        self._steps: tuple[Step, ...] = ()
        self._pause = self._paused = 0  # in batches
        self._loop: Any
        self._views: list[Any]

    def learn(self, sample: Any) -> None:
        self._paused -= 1
        if self._paused >= 0 or self._columns or not (layout := layout_of(sample)):
            return
        seen = columns_of(layout.spec)
        steps = list(map(rows.leaf_step, seen.leaves, seen.dtypes, seen.widths))
        self._models = [
            np.empty((0, *leaf.shape[1:]), leaf.dtype) if leaf.shape else None for leaf in seen.leaves
        ]
        for at, leaf in enumerate(seen.leaves):
            if leaf.shape:
                shape, as_array = (
                    np.array(leaf.shape[1:], np.intp).tobytes(),
                    functools.partial(rows.as_leaf, leaf),
                )
                steps[at] = Step(Kind.RAGGED, steps[at].cls, shape, as_array, leaf.dtype, 16)
        self._columns = Columns(seen.tree, [_RUN if leaf.shape else leaf for leaf in seen.leaves])
        self._steps = tuple(rows.walk(seen.tree, iter(steps)))

    def begin(self, count: int) -> bool:
        """Whether it takes this batch."""
        if (
            self._columns is None
            or (count + 64) * sum(self._columns.widths) + 64 * len(self._steps) > _MEMORY_BYTES // 2
        ):
            return False
        self._loop = rows.CompiledLoop(self._steps, self._memory, count, 0, 0, count)  # type: ignore[attr-defined]
        self._views = self._columns.views(self._memory, count)
        return True

    def fill(self, get: Callable[[Any], Any], keys: Any, start: int, status: memoryview) -> tuple[Any] | None:
        missed: tuple[Any] | None = self._loop.fill(get, keys, start, status, ROW)
        return missed

    def samples(self, stop: int) -> list[Any]:
        columns, others = self._columns, iter(self._loop.others())
        assert columns
        self._columns, self._pause = None, min(2 * self._pause + 1, _MOST_PAUSED)
        self._paused = self._pause - 1
        values = [
            next(others)
            if view is None
            else view[:stop]
            if model is None
            else self._arrays(model, view[:stop])
            for view, model in zip(self._views, self._models, strict=True)
        ]
        leaves = [
            leaf if model is None else Leaf(LeafKind.OTHER)
            for leaf, model in zip(columns.leaves, self._models, strict=True)
        ]
        return Columns(columns.tree, leaves).samples(values, stop)

    def gathered(self) -> Any:
        """One sample that collates as all do. It lasts until the next `begin`."""
        assert self._columns
        self._pause, others = self._pause // 2, iter(self._loop.others())
        leaves = [
            Gathered(next(others) if view is None else view, model, self._memory)
            for view, model in zip(self._views, self._models, strict=True)
        ]
        return unflatten(self._columns.tree, iter(leaves))

    def _arrays(self, model: Any, runs: Any) -> list[Any]:
        return [
            np.ndarray((length, *model.shape[1:]), model.dtype, self._memory, start)
            for start, length in runs.tolist()
        ]
