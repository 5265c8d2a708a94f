"""The runner of a profiled job: it makes a span of each task, and of each call of the user's code."""

import contextlib
import functools
import itertools
import numbers
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

from stoker_protocol.arguments import show
from stoker_protocol.arrays import IMMUTABLE, SCALAR_DTYPES, as_array, is_numpy_scalar
from stoker_protocol.collate import Mismatch
from stoker_protocol.faults import clipped
from stoker_protocol.messages.orders import Read
from stoker_protocol.messages.tasks import Done, Form, Kind, Task
from stoker_protocol.messages.windows import Chore
from stoker_protocol.packing import Packed, unpack
from stoker_protocol.ring.memfd import RingView
from stoker_protocol.sources import Map, callback_of
from stoker_protocol.steps.description import plan_of
from stoker_protocol.tree import flatten
from stoker_worker.executor import runner
from stoker_worker.executor.cached_samples import CachedSamples
from stoker_worker.executor.job_setup import Prepared
from stoker_worker.executor.padded_rows import PaddedRows
from stoker_worker.executor.rows import RowWriter
from stoker_worker.executor.sampling import Failure, Sampling
from stoker_worker.profiling import pipeline_steps
from stoker_worker.profiling.events import Label, Ragged, Stack, Unpacked, Work
from stoker_worker.profiling.recorder import Recorder, headline
from stoker_worker.profiling.stacks import entry_of

_UNPACKINGS = 2  # in each executor


class TimedRunner(runner.Runner):
    """Prefetch goes on into a second pass. Those tasks are not recorded."""

    def __init__(self, prepared: Prepared, status: memoryview, recorder: Recorder) -> None:
        super().__init__(prepared, status)
        self._recorder = recorder
        self._plan = plan_of(prepared.source)
        self._entry = () if self._plan else entry_of(callback_of(prepared.source))
        self._unpackings = 0
        self._packed: Packed | None = None
        take = self._streams.take

        def timed_take(feed: int, read: Read) -> Any:
            first = not read.lap and not read.start
            with recorder.span(Work.OPEN, "", 0, read.stream) if first else contextlib.nullcontext():
                return take(feed, read)

        self._streams.take = timed_take  # type: ignore[method-assign]

    def run(self, task: Task, ring: RingView) -> tuple[Done, list[int]]:
        if task.order.lap:
            return super().run(task, ring)
        if self._plan and isinstance(task.order, Chore):
            run = functools.partial(super().run, task, ring)
            return pipeline_steps.timed_chore(self._recorder, self._plan, task.order, run)
        rows = "collate" if task.parts is not None else f"rows {task.first} to {task.stop - 1}"
        with self._recorder.span(Work.TASK, f"batch {task.number}, {rows}", *_place(task, task.first)):
            done, spilled = super().run(task, ring)
        pipeline_steps.note_item_steps(self._recorder, done)
        packed, self._packed = self._packed, None
        if packed and done.form in (Form.ROWS, Form.BATCH):
            self._time_unpacking(packed, task.order.rows / done.count if done.form is Form.ROWS else 1)
        return done, spilled

    def _put(self, packed: Packed) -> None:
        super()._put(packed)
        if self._unpackings < _UNPACKINGS and not self._task.order.lap:
            self._packed = packed

    def _time_unpacking(self, packed: Packed, to_a_batch: float) -> None:
        """In the trainer's stead, since the profiler's process may not have the user's classes."""
        self._unpackings += 1
        with contextlib.suppress(Exception):
            memory = packed.to_bytes()
            started = time.thread_time()
            unpack(memory)
            self._recorder.pen.write(
                Unpacked(self._recorder.pid, to_a_batch * (time.thread_time() - started))
            )

    def _enter_lap(self, lap: int) -> None:
        with contextlib.nullcontext() if lap else self._recorder.span(Work.SET_EPOCH):
            super()._enter_lap(lap)

    def _sampling(
        self, writer: RowWriter | PaddedRows | None = None, cached: CachedSamples | None = None
    ) -> Sampling:
        if self._task.order.lap:
            return super()._sampling(writer, cached)
        made = _TimedSampling(
            self._prepared, self.seeder, self._status, self._task, self._done, writer, cached, self.pipeline
        )
        made.recorder, made.entry = self._recorder, self._entry
        return made

    def _collate(self, keys: Sequence[Any], samples: Any) -> None:
        with self._even_if_ragged(samples):
            super()._collate(keys, samples)

    def _collate_bucket(self, key: Any, samples: Any) -> None:
        with self._even_if_ragged(samples):
            super()._collate_bucket(key, samples)

    def _get_items(self) -> None:
        with self._even_if_ragged([None] * self._task.order.rows):
            super()._get_items()

    def _batch_callback(self) -> None:
        with self._even_if_ragged([None] * (self._task.recipe.batch_size or 1)):
            super()._batch_callback()

    @contextlib.contextmanager
    def _even_if_ragged(self, samples: Any) -> Iterator[None]:
        """The profile goes on where samples do not stack: the user may just not have named the collate."""
        try:
            yield
        except Failure as failure:
            if not isinstance(failure.__context__, Mismatch):
                raise
            self._recorder.pen.write(Ragged(self._recorder.pid, clipped(failure.fault.summary)))
            self._finish(list(samples), len(samples))

    def _call_collate(self, function: Any, keys: Sequence[Any], samples: Any) -> Any:
        if self._task.order.lap:
            return super()._call_collate(function, keys, samples)
        rows = runner._length(samples) if self._prepared.info.whole else len(keys)
        with self._recorder.span(Work.COLLATE, "", *_place(self._task, 0), count=rows):
            return super()._call_collate(function, keys, samples)


class _TimedSampling(Sampling):
    recorder: Recorder
    entry: Stack

    def one_by_one(self, get: Callable[[Any], Any] | None = None, *, makes_plain: bool = False) -> None:
        with self.recorder.span(Work.GROUPED_MAPS) if self._maker else contextlib.nullcontext():
            call = get or self._getter()
        rows = iter(self._task.rows) if self._maker and self._task.rows else itertools.count(self._task.first)
        info = self._prepared.info
        count = runner._length if info.whole and info.kind is Kind.CALLBACK else lambda sample: 1
        super().one_by_one(
            lambda key: self._timed(call, key, self._label(key), next(rows), count), makes_plain=makes_plain
        )

    def all_at_once(self) -> Any:
        whole, labels = super().all_at_once, [self._label(key) for key in self._keys]
        return self._timed(lambda key: whole(), None, labels, 0, lambda batch: len(labels))

    def _label(self, key: Any) -> int | str:
        source = self._prepared.source
        if isinstance(source, Map):  # whose keys go by position
            key = source.keys[key]  # type: ignore[index]
        if isinstance(key, numbers.Integral) and abs(int(key)) < 2**63:
            return int(key)
        return clipped(str(key), 200) if isinstance(key, str | PurePath) else show(key)

    def _timed(
        self, call: Callable[[Any], Any], key: Any, name: Label, row: int, count: Callable[[Any], int]
    ) -> Any:
        self.recorder.begin(Work.SAMPLE, name, *_place(self._task, row), entry=self.entry)
        try:
            sample = call(key)
        except BaseException as error:
            self.recorder.end(error=None if isinstance(error, StopIteration) else headline(error))
            raise
        self.recorder.end(lambda: (count(sample), _size(sample)))
        return sample


def _place(task: Task, row: int) -> tuple[int, int | None]:
    return task.order.start + row, task.order.stream if isinstance(task.order, Read) else None


def _size(sample: Any) -> int:
    """The bytes that it adds to a batch. What cannot travel is for the runner to refuse."""
    leaves: list[Any] = []
    try:
        flatten(sample, leaves)
        return sum(map(_size_of_leaf, leaves))
    except Exception:
        return 0


def _size_of_leaf(leaf: Any) -> int:
    cls = type(leaf)
    if cls in SCALAR_DTYPES:
        return SCALAR_DTYPES[cls].itemsize
    if cls in IMMUTABLE:
        return len(leaf or "")
    array = leaf if is_numpy_scalar(cls) else as_array(leaf)
    return Packed(leaf).size if array is None or array.dtype.hasobject else int(array.nbytes)
