"""Runs one task after another for a prepared job, and leaves each result in the ring."""

import contextlib
import os
import time
import weakref
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from stoker_protocol import collations
from stoker_protocol.adapting import LikeStack
from stoker_protocol.arrays import as_array
from stoker_protocol.determinism.sample_keys import keys_for, keys_of
from stoker_protocol.determinism.seeds import derive
from stoker_protocol.layout import columns_of, layout_of
from stoker_protocol.messages.orders import Read, Tails
from stoker_protocol.messages.tasks import (
    COLLATING,
    IDLE,
    INLINE_BYTES,
    REOPENING,
    Blob,
    Done,
    Form,
    Kind,
    Part,
    Slot,
    Task,
)
from stoker_protocol.packing import Packed, unpack
from stoker_protocol.passes import in_pass
from stoker_protocol.plain_types import plain
from stoker_protocol.randomness import sampling
from stoker_protocol.ring import memfd
from stoker_protocol.ring.memfd import RingView
from stoker_protocol.sources import BatchInfo
from stoker_protocol.steps.description import plan_of
from stoker_protocol.system import compiled_loops
from stoker_worker.executor import collating
from stoker_worker.executor.cache import Cache
from stoker_worker.executor.cached_samples import CachedSamples
from stoker_worker.executor.copying import Copier, Unfit, check_batch_size
from stoker_worker.executor.job_setup import Prepared
from stoker_worker.executor.open_streams import OpenStreams, Stream, UsedUp
from stoker_worker.executor.padded_rows import PaddedRows
from stoker_worker.executor.pipeline_tasks import PipelineTasks
from stoker_worker.executor.retries import with_retries
from stoker_worker.executor.rows import RowWriter
from stoker_worker.executor.sampling import Failure, Sampling, failure, opening_seed, seeds_of
from stoker_worker.executor.seeding import Seeder
from stoker_worker.executor.set_epoch import Epochs, told
from stoker_worker.executor.shared_constants import Unsplittable
from stoker_worker.process import stopping, task_warnings
from stoker_worker.process.status_page import ROW, TASK, TICK

_PYTHON_LOOPS = compiled_loops.why_missing() is not None
_NOTHING = contextlib.nullcontext()


class Runner:
    """`status` is where it says what it is doing."""

    def __init__(self, prepared: Prepared, status: memoryview) -> None:
        self._prepared = prepared
        self._status = status
        self._lap: tuple[int, int] | None = None  # with the seed: loaders that share a job differ in both
        self._epochs = Epochs(told(prepared), prepared.source, prepared.info.length)
        self._streams = OpenStreams(prepared.source, prepared.info.exclusive, self._before_replayed_item)
        self._reopening_seed = 0  # for stoker.rng() in set_epoch, and while a stream is opened or replayed
        self.seeder = Seeder(prepared.roots())
        self.error: BaseException | None = None  # the original of the last task's fault
        self._cache: Cache | None = None
        self._collate_name = collations.name_of(prepared.job.collate)  # None for a function
        self._makes_plain = False  # samples have had types that only a Stack or a Pad takes
        self._padded = PaddedRows() if self._collate_name == "pad" and not _PYTHON_LOOPS else None
        self._feeds: set[int] = set()
        plan = None if prepared.job.caching else plan_of(prepared.source)
        this = weakref.proxy(self)
        self.pipeline = PipelineTasks(prepared, plan, status, lambda: this.seeder) if plan else None
        # Of the running task:
        self._task: Task
        self._ring: RingView
        self._done: Done
        self._spilled: list[int]
        self._scattered: memoryview  # rows that are not in their places yet

    def use_cache(self, fd: int) -> Cache | None:
        """Takes over `fd`, the job's cache, whether or not the job has a use for it."""
        if caching := self._prepared.job.caching:
            self._cache = Cache(fd, caching.memory, self._prepared.info.length)
        else:
            os.close(fd)
        return self._cache

    def run(self, task: Task, ring: RingView) -> tuple[Done, list[int]]:
        """The result and, if its blob fitted neither the message nor the spare slot, a descriptor of it."""
        started = time.perf_counter()
        self._task, self._ring, self._done, self._spilled = task, ring, Done(task.id), []
        self.error = None
        self._status[TASK] = task.id
        if task.feed not in self._feeds:
            self._feeds.add(task.feed)
            collating.advise_again()
        self._prepared.constants.begin_task(whole=task.stop - task.first == task.order.rows)
        try:
            with (
                sampling(self._sample_seed),
                self.pipeline.running(task, self._done) if self.pipeline else _NOTHING,
            ):
                self._run()
        except (UsedUp, stopping.Stopped):
            raise
        except Unsplittable:
            self._done = Done(task.id, Form.UNSPLITTABLE)
        except BaseException as error:
            row = task.row_at(task.first)
            failed = error if isinstance(error, Failure) else failure(error, row, self._key_at(row))
            self._done.fault, self._done.form, self.error = failed.fault, Form.NOTHING, failed.error
        self._status[ROW] = IDLE
        if self._must_be_redone():
            for fd in self._spilled:
                os.close(fd)
            return self.run(task, ring)
        self._done.seconds, self._done.warnings = time.perf_counter() - started, task_warnings.take()
        return self._done, self._spilled

    def renew_seeder(self) -> None:
        self.seeder = Seeder(self._prepared.roots())

    def forget(self, feed: int) -> None:
        self._feeds.discard(feed)
        self._streams.forget(feed)

    def _must_be_redone(self) -> bool:
        """If the callback has drawn from a library that it has only now imported, or the collate has changed
        what its samples share. An iterator cannot go back."""
        unseeded = False
        if self.seeder.outdated:
            unseeded = self.seeder.missed_draws()
            self.seeder.seed(0)  # which sets twins alike, and all others apart
            self.renew_seeder()
        spoiled = self._prepared.constants.used and self._prepared.constants.spoiled_task()
        return (unseeded or spoiled) and not self._streams.used and not stopping.asked

    def _run(self) -> None:
        task, info = self._task, self._prepared.info
        if (task.order.lap, task.recipe.seed) != self._lap:
            self._enter_lap(task.order.lap)
        if self.pipeline and self.pipeline.run_if_no_batch(task, self._done):
            return
        if task.parts is not None:
            self._collate(*self._gather(task.parts))
        elif info.kind is Kind.CALLBACK and info.whole:
            self._batch_callback()
        elif info.whole and task.recipe.batch_size is not None:
            self._get_items()
        elif isinstance(task.order, Read):
            self._read(task.order)
        else:
            self._leave(self._sampled())

    def _enter_lap(self, lap: int) -> None:
        self._status[ROW] = REOPENING
        self._lap = None
        self._reopening_seed = derive("set_epoch", self._task.recipe.seed, lap)
        self.seeder.seed(self._reopening_seed)
        if self._epochs.tell(lap):
            self.renew_seeder()  # it may have made new generators
        self._lap = lap, self._task.recipe.seed

    def _sampling(
        self, writer: RowWriter | PaddedRows | None = None, cached: CachedSamples | None = None
    ) -> Sampling:
        return Sampling(
            self._prepared, self.seeder, self._status, self._task, self._done, writer, cached, self.pipeline
        )

    def _sampled(self, get: Any = None) -> Sampling:
        task, cached = self._task, None
        writer: RowWriter | PaddedRows | None = None
        if self._cache and (caching := self._prepared.job.caching):
            cached = CachedSamples(self._cache, caching.then, self.seeder, self._sample_seed, keep=task.keep)
            self._done.reuse = cached.reuse
        if task.layout and task.slot and task.rows and not task.compact:
            self._scattered = memoryview(bytearray(task.layout.size(len(task.rows))))
            writer = RowWriter(replace(task, compact=True), task.layout, self._scattered)
        elif task.layout and task.slot:
            rows = task.stop - task.first
            size = task.layout.size(rows) if task.compact or rows == task.order.rows else 0
            writer = RowWriter(task, task.layout, self._ring.view_to_fill(task.slot, size))
        elif self._padded and self._is_whole() and self._padded.begin(task.order.rows):
            writer = self._padded
        self._done.python_loops = _PYTHON_LOOPS
        made = self._sampling(writer, cached)
        made.one_by_one(get, makes_plain=self._makes_plain)
        return made

    def _leave(self, made: Sampling) -> None:
        """Leaves the task's samples as rows, as a finished batch, or for another task to collate."""
        task, done = self._task, self._done
        if isinstance(made.writer, PaddedRows):
            pad: Any = self._prepared.job.collate
            self._finish(collations.apply(pad, [made.writer.gathered()]), task.order.rows)
            return
        if made.writer:
            done.form, done.count = Form.ROWS, task.stop - task.first
            if task.rows and not task.compact:
                self._scatter()
            if others := made.writer.others():
                self._put(Packed(others))
            return
        if not made.samples:
            return
        how = self._prepared.job.collate
        if self._collate_name == "stack" and task.recipe.batch_size is not None:
            done.layout = layout_of(self._model_among(made))
        elif isinstance(how, LikeStack) and how.stacks(made.samples[-1]):
            done.layout = layout_of(collating.as_it_is(made.samples[-1]))
        whole = task.stop - task.first == task.order.rows
        if self._is_whole() and not done.ended:
            self._collate(made.keys, made.samples)
            if self._padded and task.recipe.batch_size is not None:
                self._padded.learn(self._model_among(made))
            return
        if self._prepared.constants.used:  # where they are collated, nothing watches what they share
            made.samples = [Copier(how, 1).take(sample) for sample in made.samples]
        try:
            packed = Packed((made.keys, made.samples), lazy=not self._collate_name)
        except Exception:
            if self._collate_name:
                raise
            if not whole:
                done.form = Form.UNSPLITTABLE
            elif isinstance(task.order, Read):
                raise
            else:
                self._collate(made.keys, made.samples)
            return
        done.form, done.count = Form.SAMPLES, len(made.samples)
        self._put(packed)

    def _model_among(self, made: Sampling) -> Any:
        """The last sample, as a writer would get one like it."""
        last = made.samples[-1]
        model = plain(last) if collations.is_lenient(self._prepared.job.collate) else last
        self._makes_plain |= made.copier.made_plain or model is not last
        return model

    def _is_whole(self) -> bool:
        """Whether the task makes a batch by itself."""
        task, order = self._task, self._task.order
        return task.stop - task.first == order.rows and not (isinstance(order, Read) and order.tail)

    def _scatter(self) -> None:
        task = self._task
        assert task.layout and task.slot
        slot = self._ring.view(task.slot)
        for own, place, size in task.stretches(task.layout):
            slot[place : place + size] = self._scattered[own : own + size]
        del self._scattered

    def _read(self, read: Read) -> None:
        if read.chained:
            room = max([INLINE_BYTES, *(slot.size for slot in (self._task.slot, self._task.spare) if slot)])
            if (mark := self._streams.mark_at(self._task.feed, read, room)) is None:
                self._done.ended = True  # so that nobody learns a cost from it
                return
            read.mark, self._done.chained_to = mark, mark.fingerprint()
        source = self._prepared.source
        stream, made = with_retries(self._items, read, source, self._status, self._done.retried)
        self._done.first_item = stream.first_item
        if read.tail and self._done.ended:
            raise self._streams.replay_differs(read)
        self._leave(made)
        if not self._done.ended and not read.tail:
            mark, stream.last_size = stream.passed(read.rows), self._done.size
            known = read.chained and mark.saved_digest == read.mark.saved_digest
            self._done.mark = mark.brief() if known else mark
            self._streams.put_back(self._task.feed, read, stream)

    def _items(self, read: Read) -> tuple[Stream, Sampling]:
        self._status[ROW] = REOPENING
        try:
            # Entered anew, so that a retry does not go on with the generator that `rng()` gave last.
            with sampling(self._sample_seed), in_pass(self._task.recipe.seed, read.lap):
                stream = self._stream_at(read)
                stream.begin_read()
                self._prepared.constants.enabled = not self._streams.used
                return stream, self._sampled(stream.next)
        finally:
            self.seeder.set_twins_apart(False)

    def _stream_at(self, read: Read) -> Stream:
        """A state of release 0.1 has the digest of items that twin generators made out of step."""
        feed = self._task.feed
        apart = self._streams.has_twins_apart(feed, read)
        self.seeder.set_twins_apart(apart)
        try:
            stream = self._streams.take(feed, read)
        except Unfit:
            if apart or not self.seeder.has_twins or not read.mark.reads:
                raise
            self.seeder.set_twins_apart(apart := True)
            stream = self._streams.take(feed, read)
        stream.twins_apart = apart
        return stream

    def _get_items(self) -> None:
        made = self._sampling()
        result = made.all_at_once()
        how = self._prepared.job.collate
        if result is made.samples or not self._collate_name:
            self._collate(made.keys, result)
        else:
            self._finish(collating.of_items(how, made.keys, result), len(result))

    def _batch_callback(self) -> None:
        task, fn = self._task, self._prepared.source.fn
        made = self._sampling()
        made.one_by_one(lambda iteration: fn(BatchInfo(iteration, task.order.lap)))
        if not made.samples:
            return
        result, how = made.samples[0], self._prepared.job.collate
        count = _length(result)
        if task.recipe.batch_size is None:
            self._finish(collating.as_it_is(result), count, even_if_none=True)
        elif not self._collate_name:
            self._finish(self._call_collate(how, made.keys, result), count, even_if_none=True)
        else:
            self._finish(collating.of_callback(how, made.keys[0], result), count, even_if_none=True)

    def _gather(self, parts: list[Part]) -> tuple[list[Any], list[Any]]:
        task = self._task
        keys: list[Any] = []
        samples: list[Any] = []
        for part in parts:
            if part.form is Form.SAMPLES:
                some_keys, some = self._unpack(part.blob)
                cut = slice(part.first, part.stop) if isinstance(task.order, Tails) else slice(None)
                keys += some_keys[cut]
                samples += some[cut]
            elif task.layout and task.slot:
                columns = columns_of(task.layout.spec)
                others = iter(self._unpack(part.blob) or ())
                views = columns.views(self._ring.view(task.slot), task.order.rows)
                rows = list(part.rows) or slice(part.first, part.stop)
                values = [next(others) if view is None else view[rows] for view in views]
                keys += keys_for(task, self._prepared.info, part)
                samples += columns.samples(values, part.stop - part.first)
        if scattered := [row for part in parts for row in part.rows]:
            order = sorted(range(len(scattered)), key=scattered.__getitem__)
            return [keys[at] for at in order], [samples[at] for at in order]
        return keys, samples

    def _collate(self, keys: Sequence[Any], samples: Any) -> None:
        how = self._prepared.job.collate
        if not keys:
            return
        if self._prepared.info.bucketed:
            self._collate_bucket(keys[0], samples[0])
        elif self._task.recipe.batch_size is None:
            self._finish(samples[0], 1, even_if_none=True)
        elif not self._collate_name:
            self._finish(self._call_collate(how, keys, samples), len(keys), even_if_none=True)
        else:
            batch = collating.built_in(how, keys, samples)
            self._finish(batch, sum(map(len, samples)) if how == "concat" else len(samples))

    def _collate_bucket(self, key: Any, samples: Any) -> None:
        how = self._prepared.job.collate
        if type(samples) is not list:  # a map has made the batch
            self._finish(samples, _length(samples), even_if_none=True)
        elif self._collate_name:
            self._finish(collating.of_items(how, [key] * len(samples), samples), len(samples))
        else:
            self._finish(self._call_collate(how, [key], samples), len(samples), even_if_none=True)

    def _call_collate(self, function: Any, keys: Sequence[Any], samples: Any) -> Any:
        self._status[ROW] = COLLATING
        self.seeder.seed(self._seed("collate", self._task.order.start))
        try:
            result = function(samples)
        except BaseException as error:
            raise failure(error, 0, keys[0], "is the first of a batch whose collate raised") from None
        self._status[ROW] = IDLE
        return collating.as_it_is(result)

    def _finish(self, batch: Any, count: int, *, even_if_none: bool = False) -> None:
        if batch is not None or even_if_none:
            self._put(Packed(batch))
            self._done.form, self._done.count = Form.BATCH, count

    def _put(self, packed: Packed) -> None:
        done, spare = self._done, self._task.spare
        done.size = packed.size
        if packed.size <= INLINE_BYTES:
            done.blob = bytes(packed.to_bytes())
        elif spare and packed.size <= spare.size:
            packed.write(self._ring.view_to_fill(spare, packed.size))
            done.blob = spare
        else:
            check_batch_size(packed.size)
            self._spilled.append(memfd.create("spill", packed.size))
            packed.write(memfd.map_file(self._spilled[0], packed.size))

    def _unpack(self, blob: Blob | None) -> Any:
        if not isinstance(blob, Slot):
            return None if blob is None else unpack(blob)
        if not self._collate_name:
            # Copy on write: the user's collate may change its samples, and a retry needs them whole.
            return unpack(memfd.map_file(self._ring.fd, blob.size, blob.offset, private=True))
        return unpack(self._ring.view(blob))

    def _key_at(self, row: int) -> Any:
        task = self._task
        with contextlib.suppress(Exception):  # the keys themselves may be what failed
            return keys_of(task.order, task.recipe, self._prepared.info, row, row + 1)[0]
        return None

    def _seed(self, purpose: str, position: int) -> int:
        return seeds_of(self._task, self._prepared.info.kind)(purpose, position)

    def _sample_seed(self) -> int:
        task, row = self._task, self._status[ROW]
        if row == REOPENING:
            return self._reopening_seed
        if row == COLLATING:
            return self._seed("collate's own", task.order.start)
        return self._seed("sample", task.order.start + max(task.row_at(row), 0))

    def _before_replayed_item(self, position: int | None, starts_read: bool) -> None:
        stopping.check()
        self._status[TICK] += 1
        if position is None:
            self._reopening_seed = self._seed("open", 0)
            self.seeder.seed(self._reopening_seed, opening_seed(self._task))
            return
        self._reopening_seed = self._seed("sample", position)
        if starts_read:
            self.seeder.seed(self._seed("segment", position), None if position else opening_seed(self._task))


def _length(batch: Any) -> int:
    """The samples in a batch that the user's code made: the length of its first list or array."""
    while type(batch) in (tuple, dict) and batch:
        batch = next(iter(batch.values() if type(batch) is dict else batch))
    array = as_array(batch)
    return len(batch) if isinstance(batch, list) or (array is not None and array.ndim) else 1
