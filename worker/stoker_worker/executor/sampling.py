"""Calls the user's callback for a task's rows, with seeds, and deals with what it raises."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from stoker_protocol import collations
from stoker_protocol.determinism.sample_keys import keys_for, replacements
from stoker_protocol.determinism.seeds import derive, deriver
from stoker_protocol.faults import fault_of
from stoker_protocol.messages.orders import Read, segment_bounds
from stoker_protocol.messages.tasks import IDLE, WHOLE_BATCH, Done, Fault, Kind, Task
from stoker_protocol.packing import pack
from stoker_protocol.plain_types import plain
from stoker_protocol.sources import Callback, Map, SampleInfo
from stoker_worker.executor.cached_samples import CachedSamples
from stoker_worker.executor.copying import Copier, Unfit
from stoker_worker.executor.job_setup import Prepared
from stoker_worker.executor.padded_rows import PaddedRows
from stoker_worker.executor.rows import RowWriter
from stoker_worker.executor.seeding import Seeder, SeedingFailed
from stoker_worker.pipelines.windows import WindowFailed
from stoker_worker.process import stopping
from stoker_worker.process.status_page import ROW, TICK

# From a purpose and a position to a seed.
Seeds = Callable[[str, int], int]


class Failure(Exception):
    """Ends a task. `error` is the user's own exception, if there is one."""

    def __init__(self, fault: Fault, error: BaseException | None = None) -> None:
        self.fault = fault
        self.error = error


def failure(error: BaseException, row: int, key: Any, verb: str = "raised") -> Failure:
    if not isinstance(error, Unfit):
        fault = fault_of(error, verb)
    elif error.__cause__ is None:
        return Failure(Fault(str(error), row=row, index=pack(key)))
    else:
        verb, error = f"{error} raised", error.__cause__
        fault = fault_of(error, verb)
    fault.row, fault.index = row, pack(key)
    return Failure(fault, error)


def seeds_of(task: Task, kind: Kind) -> Seeds:
    """Positions count within one stream, within one rank, or globally."""
    order, recipe = task.order, task.recipe
    if isinstance(order, Read):
        scope = order.stream
    else:
        scope = 0 if recipe.sharded and kind in (Kind.INDEXED, Kind.MAP, Kind.PIPELINE) else recipe.rank
    return deriver(recipe.seed, order.lap, scope)


def opening_seed(task: Task) -> int:
    """For the generators that a source holds, in a stream's first read. It is the same for all streams, since
    each may shuffle the same files and take its share."""
    return derive("opening", task.recipe.seed, task.order.lap)


class RowMaker(Protocol):
    """Makes a task's samples in place of the source, and seeds for them."""

    def getter(self) -> Callable[[Any], Any]: ...
    def segments(self, keys: Any) -> Iterator[Iterator[Any]]: ...


class Sampling:
    """The making of one task's samples. They end up in the writer's rows or, if it is gone, in `samples`."""

    def __init__(
        self,
        prepared: Prepared,
        seeder: Seeder,
        status: memoryview,
        task: Task,
        done: Done,
        writer: RowWriter | PaddedRows | None,
        cached: CachedSamples | None,
        maker: RowMaker | None = None,
    ) -> None:
        self._prepared = prepared
        self._seeder = seeder
        self._status = status
        self._task = task
        self._done = done
        self._seeds = seeds_of(task, prepared.info.kind)
        self._keys = keys_for(task, prepared.info, task)
        collate = None if task.recipe.batch_size is None else prepared.job.collate
        if prepared.info.bucketed and not collations.name_of(prepared.job.collate):
            collate = prepared.job.collate
        if prepared.info.whole and prepared.info.kind is Kind.CALLBACK and collations.name_of(collate):
            collate = None  # its "sample" is a whole batch
        self.copier = Copier(collate, task.order.rows, prepared.constants)
        self.writer = writer
        self._cached = cached  # for a Cached, which seeds each sample by itself
        self._maker = maker
        self.keys: list[Any] = []
        self.samples: list[Any] = []

    def one_by_one(self, get: Callable[[Any], Any] | None = None, *, makes_plain: bool = False) -> None:
        """With `makes_plain`, everyday types become arrays before the writer sees them."""
        get, row, stop = get or self._getter(), self._task.first, self._task.stop
        # The loops draw from it, so each segment is seeded just before its first sample.
        keys = itertools.chain.from_iterable(self._seeded_segments())
        while row < stop and not self._done.ended:
            if self.writer:
                row = self._fill(self.writer, get, keys, row, makes_plain)
            else:
                row = self._gather(get, keys, row)
        self._status[ROW] = IDLE

    def all_at_once(self) -> Any:
        """What `__getitems__` returns. If it raises, the keys go through it one by one, to find the culprit,
        and the samples are left in `samples`."""
        get_items = self._prepared.source.__getitems__
        self._status[ROW] = WHOLE_BATCH
        self._seeder.seed(self._seeds("segment", self._task.order.start))
        try:
            result = get_items(list(self._keys))
        except Exception as error:
            whole = failure(error, 0, self._keys[0], "is the first of a batch whose __getitems__ raised")
        else:
            self._status[ROW] = IDLE
            self.keys = list(self._keys)
            return result
        try:
            self.one_by_one(lambda key: get_items([key])[0])
        except Failure as single:
            # Only blame a sample for the error that the batch had.
            raise (single if type(single.error) is type(whole.error) else whole) from None
        if not self._done.forgiven:
            raise whole
        return self.samples

    def _leave_rows(self, stop: int) -> None:
        """Goes over to the slow path, with the rows before `stop`."""
        if self.writer:
            self.samples = self.writer.samples(stop)
            self.keys = list(self._keys[: len(self.samples)])
            self.writer = None

    def _getter(self) -> Callable[[Any], Any]:
        if self._maker:
            return self._maker.getter()
        return functools.partial(self._cached.sample, self._callback()) if self._cached else self._callback()

    def _callback(self) -> Callable[[Any], Any]:
        source = self._prepared.source
        if isinstance(source, Callback):
            return functools.partial(
                _call_back, source.fn, self._task.recipe.batch_size or 1, self._task.order.lap
            )
        if not isinstance(source, Map):
            return source.__getitem__  # type: ignore[no-any-return]
        if self._prepared.info.kind is Kind.MAP:
            return source.fn
        keys: Sequence[Any] = source.keys  # type: ignore[assignment]
        return lambda position: source.fn(keys[position])

    def _seeded_segments(self) -> Iterator[Iterator[Any]]:
        task, seed, seeds, keys = self._task, self._seeder.seed, self._seeds, self._keys
        start, first = task.order.start, task.first
        try:
            if self._cached:
                yield stopping.interruptible(keys)
            elif self._maker:
                yield from map(stopping.interruptible, self._maker.segments(keys))
            elif isinstance(task.order, Read):  # a stream is seeded once a read, which its replay repeats
                seed(seeds("segment", start), None if start else opening_seed(task))
                yield stopping.interruptible(keys)
            else:
                bounds = segment_bounds(task.order.rows)
                own = bounds[bounds.index(first) : bounds.index(task.stop)]
                self._status[ROW] = first
                starts, values = [low - first for low in own], [seeds("segment", start + low) for low in own]
                yield stopping.interruptible(self._seeder.segments(keys, starts, values))
            stopping.check()
        except Exception as error:  # no sample's own, and so not to be forgiven
            raise self._unseeded(error) from None

    def _unseeded(self, error: BaseException) -> Failure:
        cause = error.__cause__ if isinstance(error, SeedingFailed) else None
        return failure(cause or error, self._task.row_at(self._task.first), self._keys[0])

    def _fill(
        self,
        writer: RowWriter | PaddedRows,
        get: Callable[[Any], Any],
        keys: Iterator[Any],
        row: int,
        makes_plain: bool,
    ) -> int:
        """Returns the first row that is still to be made."""
        status = self._status
        status[ROW] = row
        try:
            miss = writer.fill((lambda key: plain(get(key))) if makes_plain else get, keys, row, status)
        except BaseException as error:
            self._leave_rows(row := status[ROW])
            self._raised(error, row, get)
            return row + 1
        if miss is None:
            return self._task.stop
        self._leave_rows(row := status[ROW])
        self._keep(miss[0], row, self._keys[row - self._task.first])
        return row + 1

    def _gather(self, get: Callable[[Any], Any], keys: Iterator[Any], row: int) -> int:
        """As `_fill`, on the slow path."""
        status, at, before = self._status, row - self._task.first, len(self.samples)
        try:
            try:
                miss = self.copier.take_plain(get, keys, row, status, self.samples)
            finally:
                self.keys.extend(self._keys[at : at + len(self.samples) - before])
        except BaseException as error:
            self._raised(error, row := status[ROW], get)
            return row + 1
        if miss is None:
            return self._task.stop
        row = status[ROW]
        self._keep(miss[0], row, self._keys[row - self._task.first])
        return row + 1

    def _keep(self, sample: Any, row: int, key: Any) -> None:
        last = row == self._task.stop - 1
        try:
            self.samples.append(self.copier.take(sample, copy=not last))
        except Exception as error:
            raise failure(error, self._task.row_at(row), key, "could not be copied:") from None
        self.keys.append(key)

    def _raised(self, error: BaseException, row: int, get: Callable[[Any], Any]) -> None:
        task, info = self._task, self._prepared.info
        if isinstance(error, Failure | stopping.Stopped | WindowFailed):
            raise error
        if isinstance(error, SeedingFailed):
            raise self._unseeded(error)
        if isinstance(error, StopIteration) and info.kind in (Kind.CALLBACK, Kind.STREAMS):
            self._done.ended = True
            return
        failed = failure(error, task.row_at(row), self._keys[row - task.first])
        if task.recipe.on_error == "raise" or not isinstance(error, Exception):
            raise failed
        if task.recipe.on_error == "replace":
            for key in replacements(task.order, task.recipe, info, task.row_at(row)):
                self._status[TICK] += 1
                try:
                    sample = get(key)
                except Exception:
                    continue
                self._keep(sample, row, key)
                break
            else:
                failed.fault.summary += ", and no other sample could take its place"
                raise failed
        self._done.forgiven.append(failed.fault)


def _call_back(fn: Callable[[SampleInfo], Any], batch_size: int, lap: int, position: int) -> Any:
    return fn(tuple.__new__(SampleInfo, (position, position % batch_size, position // batch_size, lap)))
