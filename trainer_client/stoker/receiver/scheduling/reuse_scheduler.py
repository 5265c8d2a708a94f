"""The scheduler of a Cached, or of `share=True`: it cuts and addresses tasks so that work is found again.

A cached sample must go to its home. So a task has one home's rows of a batch, wherever those lie.
A shared task must equal other trainers'. So neither its cut nor its home may follow what this one has timed.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple

from stoker.receiver.messages import Settings
from stoker.receiver.scheduling.batch import Batch
from stoker.receiver.scheduling.homes import Homes
from stoker.receiver.scheduling.plans import Plan
from stoker.receiver.scheduling.scheduler import Scheduler
from stoker_protocol.determinism.buckets import buckets_of
from stoker_protocol.determinism.seeds import derive
from stoker_protocol.messages.orders import Order, segment_bounds
from stoker_protocol.messages.tasks import Form, SourceInfo
from stoker_protocol.ring.allocator import Allocator

# A shared batch gets a task for about so many bytes, since few large batches fit in the window.
_SHARED_TASK_BYTES = 4 << 20
# Loose samples are shared but their collate is not, so such batches stay whole up to this size.
_WHOLE_BYTES = 64 << 20
# Homes get tasks by chance and not by need, so more must be out for none to run dry.
_HOMED_DEPTH = 4


class _Piece(NamedTuple):
    size: int
    rows: tuple[int, ...] = ()
    home: str = ""


class ReusingScheduler(Scheduler):
    def __init__(
        self, feed: int, settings: Settings, plan: Plan, ring: Allocator, info: SourceInfo, homes: Homes
    ) -> None:
        super().__init__(feed, settings, plan, ring, splittable=not (info.whole or info.unsplit))
        self._info = info
        self._homes = homes
        self._pieces: list[_Piece] = []  # of the last cut
        self._sorted: tuple[Order, frozenset[str], dict[str, list[int]]] | None = None

    def _cut(self, order: Order) -> list[tuple[int, int]]:
        cut = self._shared_cut(order) if self._settings.share and self._splittable else super()._cut(order)
        self._pieces = [_Piece(stop - first) for first, stop in cut]
        if len(self._homes.names) < 2:
            return cut
        if self._info.cached and self._splittable and (by_home := self._rows_by_home(order)):
            self._pieces = [
                _Piece(len(some), some if len(some) < order.rows else (), home)
                for home, rows in by_home.items()
                for some in _split(rows, -(-len(cut) * len(rows) // order.rows))
            ]
            return list(itertools.pairwise(itertools.accumulate([p.size for p in self._pieces], initial=0)))
        if self._settings.share:
            apart = self.forecast.layout is not None  # loose samples stay within one worker
            numbers = [derive("home", order.lap, order.start, first * apart) for first, _ in cut]
            self._pieces = [
                piece._replace(home=self._homes.of(number))
                for piece, number in zip(self._pieces, numbers, strict=True)
            ]
        return cut

    def _shared_cut(self, order: Order) -> list[tuple[int, int]]:
        forecast, prefetch, bounds = self.forecast, self._settings.prefetch, segment_bounds(order.rows)
        segments = tasks = len(bounds) - 1
        if forecast.layout:
            tasks = forecast.layout.size(order.rows) // _SHARED_TASK_BYTES
        elif forecast.row_seconds is not None and forecast.spare(Form.BATCH, order.rows) < _WHOLE_BYTES:
            tasks = 1
        tasks = min(segments, max(1, tasks, -(-forecast.workers // prefetch) if prefetch else 1))
        return list(itertools.pairwise([bounds[i * segments // tasks] for i in range(tasks + 1)]))

    def _rows_by_home(self, order: Order) -> dict[str, list[int]]:
        """A batch that waits for room is cut again and again."""
        if not self._sorted or self._sorted[0] is not order or self._sorted[1] is not self._homes.names:
            by_home = defaultdict(list)
            for row, bucket in enumerate(buckets_of(order, self._settings.recipe, self._info.length)):
                by_home[self._homes.of_bucket(bucket)].append(row)
            self._sorted = order, self._homes.names, by_home
        return self._sorted[2]

    def _launch(self, batch: Batch) -> None:
        for task, piece in zip(batch.tasks, self._pieces, strict=True):
            task.rows, task.home, task.share = piece.rows, piece.home, self._settings.share
        if self._pieces[0].home and self.forecast.row_seconds is not None:
            self._depth = max(self._depth, _HOMED_DEPTH)
        super()._launch(batch)


def _split(rows: list[int], count: int) -> list[tuple[int, ...]]:
    return [tuple(rows[i * len(rows) // count : (i + 1) * len(rows) // count]) for i in range(count)]
