"""The workings of a Loader: joins the user's progress to a feed, and turns deliveries into batches."""

import contextlib
import logging
import math
import os
import threading
import time
from typing import Any

from msgspec.structs import replace

from stoker.launch import snapshot
from stoker.logs import log
from stoker.outputs.base import Converter
from stoker.outputs.unwrapping import Unreadable
from stoker.reading import data_warnings, rank_states, state
from stoker.reading.connection import Connection, ReceiverConnection
from stoker.reading.feed import Feed
from stoker.reading.inline import Inline
from stoker.reading.options import Options
from stoker.reading.progress import FINISHED, MOVED, Phase, Place, Progress
from stoker.reading.source_shape import SourceShape
from stoker.reading.stats import stats_of
from stoker.receiver.gauges import waiting
from stoker.receiver.messages import Cursor, Delivery
from stoker.reporting import error_text
from stoker.reporting.counters import Counters
from stoker_protocol.arguments import show
from stoker_protocol.errors import SampleError, SourceError, StateError, StokerError
from stoker_protocol.faults import fault_of
from stoker_protocol.leaves import Unconvertible
from stoker_protocol.messages.orders import Read
from stoker_protocol.messages.tasks import Fault, Form, Kind, SourceInfo
from stoker_protocol.steps.description import goes_by_windows
from stoker_protocol.system import signals

_WATCH_SECONDS = 0.1

Undo = tuple[Place, Phase, tuple[int, ...]]  # from before a batch, with what `Counters.counts()` gave


class Reader:
    """Holds no reference to its Loader, so that it can be closed when that is collected."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.last_order: Any = None  # of the last batch
        self._lock = threading.RLock()
        self._owner = os.getpid()
        self._progress = Progress(
            options.steps,
            lambda batch: self._shape.cursor_at(batch, self.source_info),
            sampled=options.sampled,
            supplied=options.supplied,
        )
        self._own_epoch = data_warnings.OwnEpoch(options)
        self._told_length = self._disconnected = False
        self._watch_at: float | None = None
        self._warned_of_source = False  # as set-up has reported it
        self._unchecked: state.Origin | None = None  # of a state that was loaded before set-up had ended
        snapshot.warn_of_unkept_bounds()
        self._connect(None)
        self.counters = Counters(options.name, self._feed.leases, self._connected_at)
        self._fit_counters()
        try:
            options.output.check(options.batching, self._shape.samples())
        except BaseException:
            self.close()
            raise

    @property
    def epoch(self) -> int:
        return self._progress.epoch

    @property
    def place(self) -> Place:
        return self._progress.place

    @property
    def closed(self) -> bool:
        return self._feed.closed

    def begin(self, iterator: object) -> None:
        with self._lock:
            self._check()
            self._follow_launcher()
            self._begin(iterator)

    def next(self, iterator: object, undo: list[Undo]) -> Any:
        """Before it counts a batch, it notes in `undo` how to take that back."""
        progress = self._progress
        with self._lock:
            self._check()
            if not progress.is_live(iterator):
                raise StopIteration
            if progress.phase is MOVED or progress.phase is FINISHED:
                self._begin(iterator)
            return self._next(undo)

    def take_back(self, undo: Undo) -> None:
        """For a batch that did not reach the user. The next call makes it again."""
        place, phase, counts = undo
        with self._lock:
            if self._progress.take_back(place, phase):
                self.counters.put_back(counts)

    def set_epoch(self, epoch: int) -> None:
        with self._lock:
            self._check()
            if (sampler := self.options.sampler_with_epochs()) is not None:
                sampler.set_epoch(epoch)
            self._progress.set_epoch(epoch)
            self._aim_ahead()

    def prefetch(self) -> None:
        with self._lock:
            self._check()
            self._progress.prefetch()
            self._aim_ahead()

    def wait_for_prefetch(self, deadline: float) -> None:
        options, progress = self.options, self._progress
        with self._lock:
            self.prefetch()
            self._feed.wait_for_set_up(deadline)
            place = progress.place if progress.iterating else progress.to_prefetch()
            if place and not place.over and not options.inline:
                self._aim(place)
                self._feed.wait_for_batches(options.prefetch or 1, deadline)
                self._look_ahead()

    def refresh(self) -> None:
        with self._lock:
            self._check()
            self._reconnect()
            self._aim_ahead()

    def close(self) -> None:
        """If Ctrl-C keeps it from beginning, the next call does it."""
        if os.getpid() == self._owner and not self._disconnected:
            self._feed.interrupt()
            with self._lock, signals.deferred():
                if not self._disconnected:
                    self._disconnected = True
                    _disconnect(self._feed, self._converter)

    def length(self) -> int:
        if not self.closed and self.options.for_new_rank():
            with self._lock:
                self._follow_launcher()
        steps, name = self.options.steps, show(self.options.name)
        if steps == math.inf:
            raise TypeError(f"loader {name} has no len(), since steps is infinite")
        if steps:
            return int(steps)
        if batches := self._shape.batches(self.source_info):
            self._told_length = True
            return batches[0]
        if self._shape.is_countable(self.source_info):
            with self._lock:
                counted = self._feed.count_records()
            if counted.fault:
                raise error_text.sample_error(self.options.name, counted.fault, None, None, None)
            self._told_length = True
            return self._shape.batches_of(counted.length)
        raise TypeError(f"loader {name} has no len(), since its source has none and steps is not set")

    def state_dict(self, *, before_last: bool = False) -> dict[str, Any]:
        origin = self._unchecked or self._shape.origin(self._feed.info)
        epoch = getattr(self.options.sampler_with_epochs(), "epoch", None)
        place = self._with_what_follows(
            self._progress.before_last if before_last else self._progress.to_save()
        )
        return state.save(place, origin, epoch if type(epoch) is int else None)

    def load_state_dict(self, saved: Any) -> None:
        with self._lock:
            self._check()
            self._follow_launcher()
            if isinstance(saved, list | tuple):
                saved = rank_states.for_rank(saved, self._shape.settings)
            place, origin, sampler_epoch = state.load(saved)
            state.check(origin, self._shape.origin(self._feed.info))
            state.check_sources(place, self._feed.info or self._shape.guess)
            self._unchecked = None if self._shape.certain or self._feed.info else origin
            if sampler_epoch is not None and (sampler := self.options.sampler_with_epochs()) is not None:
                sampler.set_epoch(sampler_epoch)
            self._progress.load(place)
            self._aim_ahead()

    def stats(self) -> dict[str, Any]:
        return stats_of(
            self.options, self._feed, self.counters, self.epoch, self.place.cursor, self._connected_at
        )

    # For `extension.LoaderControl`, which describes them.

    def source_info(self, deadline: float = math.inf) -> SourceInfo:
        if self._feed.info is None:
            with self._lock:
                return self._feed.wait_for_set_up(deadline)
        return self._feed.info

    def start_at(self, lap: int, batches: int) -> None:
        with self._lock:
            self._progress.load(Place(lap, batches, cursor=Cursor(lap, batches)))

    def wait_for_next(self, deadline: float) -> bool:
        with self._lock, contextlib.suppress(TimeoutError), waiting(self._feed.leases.gauges):
            if not self._progress.exhausted:
                self._feed.wait_for_batches(1, deadline)
            return True
        return False

    def drop_next(self, deadline: float) -> int:
        with self._lock:
            self._aim(self.place)
            self._feed.wait_for_batches(1, deadline)
            self._feed.discard(delivery := self._feed.take(self.place.cursor, math.inf))
            if delivery.fault:
                raise self._error(delivery, delivery.fault, None)
            self._progress.took(delivery.after, 0)
            return delivery.count

    def _check(self) -> None:
        if os.getpid() != self._owner:
            name = show(self.options.name)
            raise StokerError(f"loader {name} belongs to the process that made it, not to a fork")
        if self._feed.closed:
            self._feed.check()

    def _begin(self, iterator: object) -> None:
        earlier = self._progress.place.cursor
        anew = self._progress.begin(iterator)
        self.counters.begin_epoch()
        place = self._progress.place
        jumped = place.epoch and place.cursor is not earlier and not place.cursor.position
        if jumped and self.options.steps is not None and goes_by_windows(self.options.source):
            self.counters.warn_once(data_warnings.JUMP_IN_PIPELINE)
        if text := self._own_epoch.overridden_by(place.cursor.lap):
            self.counters.warn_once(text)
        stale = self._shares_state()  # what it has made ahead may be of the last epoch
        if stale and place.cursor.marks and not place.step:
            self.counters.warn_once(data_warnings.LIVE_STREAMS)
        if stale and not place.cursor.marks:  # streams would be read again from their start
            self._feed.drop_unread()
        self._aim(place, anew=anew)

    def _next(self, undo: list[Undo]) -> Any:
        progress, feed, counters = self._progress, self._feed, self.counters
        progress.go_on()
        if self._unchecked:
            state.check(self._unchecked, self._shape.origin(feed.wait_for_set_up()))
            self._unchecked = None
        if self._watch_at is not None and time.monotonic() >= self._watch_at:
            self._watch_launcher()
        empty_laps = 0
        while not (before := progress.place).over:
            delivery = feed.take(before.cursor, progress.batches_left(before))
            if not self._warned_of_source:
                self._warned_of_source = True
                self._warn_of_source(feed.info)
            counts = counters.counts()
            if delivery.misfit:
                feed.drop_unread()
                raise StateError(delivery.misfit)
            if delivery.fault or delivery.forgiven:
                self._account_for_errors(delivery)
            if delivery.tallies:
                counters.tally(delivery.tallies)
            if delivery.form is not Form.NOTHING:
                undo.append((before, progress.phase, counts))
                return self._hand_over(delivery)
            if (
                delivery.forgiven
                and delivery.order
                and (text := data_warnings.on_skipped_batch(self.options))
            ):
                counters.warn_once(text)
            progress.passed(delivery.after, len(delivery.forgiven))
            empty_laps += delivery.after.lap != before.cursor.lap and not before.cursor.ahead
            if empty_laps > 1:
                name = show(self.options.name)
                raise SourceError(f"the source of loader {name} gives no batch for steps to repeat")
        progress.ended()
        empty = feed.info if empty_laps and not progress.place.step else None
        if empty and (text := data_warnings.on_empty_epoch(self.options, empty)):
            counters.warn_once(text)
        feed.report()
        counters.end_epoch()
        raise StopIteration

    def _aim(self, place: Place, *, anew: bool = False) -> None:
        """Starts prefetch from `place`."""
        if not place.over and self._feed.aim(place.cursor, self._progress.batches_left(place), anew=anew):
            self._converter.look_ahead(None)  # what it has begun on has been dropped

    def _aim_ahead(self) -> None:
        """Points prefetch at what the next `iter()` will want."""
        if not self._feed.live and (place := self._progress.to_prefetch()):
            self._aim(place)

    def _look_ahead(self) -> None:
        if self._converter.looks_ahead:
            self._converter.look_ahead(self._feed.peek())

    def _reconnect(self) -> None:
        old = self._feed, self._converter
        self._connect(self._shape)
        self.counters.follow(self._feed.leases)
        self._fit_counters()
        self._progress.refreshed()
        with signals.deferred():
            _disconnect(*old)

    def _follow_launcher(self) -> None:
        """Lightning's first rank builds its loader as a lone process, and learns of the others in `fit`."""
        if (options := self.options.for_new_rank()) is None:
            return
        before, self.options = self.options, options
        try:
            self._reconnect()
        except BaseException:
            self.options = before
            raise
        text = f'shard="auto" now means rank {options.rank} of {options.world}'
        if self.counters.batches or self._told_length:
            what = "Its batches so far were" if self.counters.batches else "The len() that it gave before was"
            self.counters.warn_once(
                f"{text}. {what} for rank {before.rank} of {before.world}, which other ranks may not have "
                "seen. Under Lightning, build it in train_dataloader()"
            )
        else:
            log(logging.INFO, options.name, text)

    def _watch_launcher(self) -> None:
        """For an iterator that was begun in a lone process."""
        self._watch_at = time.monotonic() + _WATCH_SECONDS
        if self.options.for_new_rank():
            self.counters.warn_once(
                "this iterator was made before the launcher started the other ranks, so it gives all the "
                "data. Call iter() again"
            )

    def _connect(self, earlier: SourceShape | None) -> None:
        started = time.monotonic()
        options = self.options
        start = options.choose_start()
        shape = SourceShape(options, start)
        if earlier and earlier.supplier and (options.sampled or earlier.supplier.one_shot):
            shape.supplier = earlier.supplier  # its keys are no part of the snapshot
            shape.supplier.deal_by(shape.settings)
        job = options.job()
        connection: Connection
        if not options.inline:
            connection = ReceiverConnection(job, options, start, shape.settings, fresh=earlier is not None)
        else:
            connection = Inline(job, shape.settings)
        self._shape, self._connected_at = shape, started
        self._feed = Feed(connection, shape.settings, shape.supplier, options.name)
        self._converter = options.output.converter(connection.leases)

    def _shares_state(self) -> bool:
        if self._feed.info is None:
            self._feed.read_all()  # if set-up has not ended, nothing has been made either
        return self._feed.live

    def _with_what_follows(self, place: Place) -> Place:
        """Adds to each saved stream the digest of its next item, if that has come."""
        marks = dict(place.cursor.marks)
        # Not from a signal handler that has broken into next(), nor beside another thread's.
        if all(mark.saved is None for mark in marks.values()) or self._lock._is_owned():  # type: ignore[attr-defined]
            return place
        if os.getpid() != self._owner or not self._lock.acquire(blocking=False):
            return place
        try:
            deliveries = self._feed.read_all()
        finally:
            self._lock.release()
        for delivery in deliveries:
            read = delivery.order
            if (
                isinstance(read, Read)
                and read.lap == place.cursor.lap
                and read.stream in marks
                and marks[read.stream].brief() == read.mark.brief()
            ):
                marks[read.stream] = replace(marks[read.stream], following=delivery.first_item)
        return place._replace(cursor=replace(place.cursor, marks=marks))

    def _fit_counters(self) -> None:
        """To a new connection."""
        options = self.options
        self.counters.local_executors = None if options.cluster else max(1, options.workers)
        self._watch_at = 0.0 if options.follows_launcher and options.world == 1 else None
        self.counters.cure = data_warnings.cure_for_lone_ranks(options)
        self._warned_of_source = False
        self._warn_of_source(self._shape.guess)

    def _warn_of_source(self, info: SourceInfo | None) -> None:
        for text in data_warnings.on_source(self.options, info) if info else ():
            self.counters.warn_once(text)

    def _hand_over(self, delivery: Delivery) -> Any:
        counters, feed = self.counters, self._feed
        counters.key_seconds += feed.pop_key_seconds()
        try:
            batch = self._converter.take(delivery)
        except Unreadable as error:
            raise self._unusable(
                delivery, "the trainer cannot unpickle:", error.__cause__
            ) from error.__cause__
        except Unconvertible as error:
            raise self._unusable(delivery, str(error), error.__cause__) from error.__cause__
        self._look_ahead()
        counters.unpack_seconds += self._converter.pop_unpack_seconds()
        counters.count_batch(self.options.workers - 1 if feed.info and feed.info.streams == 1 else 0)
        counters.samples += delivery.count
        counters.bytes += delivery.size
        counters.repeated += delivery.repeated
        if delivery.reuse:
            counters.count_reuse(delivery.reuse)
        self.last_order = delivery.order
        self._progress.took(delivery.after, len(delivery.forgiven))
        return batch

    def _unusable(self, delivery: Delivery, reason: str, cause: BaseException | None) -> SampleError:
        summary = f"is the first of a batch that {reason}"
        return self._error(delivery, Fault(fault_of(cause, summary).summary if cause else summary), cause)

    def _account_for_errors(self, delivery: Delivery) -> None:
        options = self.options
        allowed = max(0, options.max_errors - self._progress.place.errors)
        fault = delivery.fault
        if len(delivery.forgiven) > allowed:
            fault = delivery.forgiven[allowed]
            fault.summary += f". That is one more than max_errors={options.max_errors} allows"
        if fault:
            self._feed.discard(delivery)
            raise self._error(delivery, fault, self._feed.connection.original_error())
        for fault in delivery.forgiven:
            # A window's record has no row that another could take.
            verb = "skipped" if options.on_error == "skip" or fault.row < 0 else "replaced"
            if fault.row < 0 and (text := data_warnings.on_skipped_record(options)):
                self.counters.warn_once(text)
            setattr(self.counters, verb, getattr(self.counters, verb) + 1)
            log(
                logging.WARNING,
                options.name,
                f"{verb} {fault.origin or 'sample ' + show(self._index(delivery, fault))}, which "
                f"{fault.summary}",
            )

    def _error(self, delivery: Delivery, fault: Fault, original: BaseException | None) -> SampleError:
        index = self._index(delivery, fault)
        error = error_text.sample_error(self.options.name, fault, index, delivery.order, original)
        if self._feed.wait_for_set_up().kind is Kind.STREAMS:
            self._progress.stream_failed(error)
        elif delivery.order is None:  # a pipeline's window, which the next call tries again
            self._feed.drop_unread()
        else:
            self._progress.failed(delivery.after, len(delivery.forgiven))
        return error

    def _index(self, delivery: Delivery, fault: Fault) -> Any:
        return error_text.index_of(
            fault, delivery.order, self._shape.settings.recipe, self._feed.wait_for_set_up()
        )


def _disconnect(feed: Feed, converter: Converter) -> None:
    try:
        feed.drop_unread()
        converter.close()
    finally:
        feed.connection.close()
