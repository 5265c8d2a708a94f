"""The workings of a Loader: joins the user's progress to a feed, and turns deliveries into batches."""

import contextlib
import logging
import math
import os
import threading
import time
from typing import Any

from msgspec.structs import replace

from stoker import cautions, reports, snapshot, state
from stoker.connection import Connection, Workers
from stoker.feed import Feed
from stoker.inline import Inline
from stoker.logs import log
from stoker.options import Options
from stoker.outline import Outline
from stoker.outputs.host import Porter, Unconvertible
from stoker.progress import Place, Progress
from stoker.receiver.messages import TRANSPORTS, Cursor, Delivery, Gauge, waiting
from stoker.tally import Tally
from stoker.unwrapping import Unreadable
from stoker_protocol import signals
from stoker_protocol.arguments import show
from stoker_protocol.errors import SampleError, SourceError, StokerError
from stoker_protocol.faults import fault_of
from stoker_protocol.messages import Fault, Form, Kind, SourceInfo
from stoker_protocol.orders import Read

END = object()
_WATCH_SECONDS = 0.1
Undo = tuple[Place, bool, tuple[int, ...]]  # the place, whether its epoch was used, and the tally's counts


class Reader:
    """Holds no reference to its Loader, so that it can be closed when that is collected."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.lock = threading.RLock()
        self.progress = Progress(
            options.steps, lambda batch: self._outline.cursor_at(batch, self._source_info)
        )
        self.last_order: Any = None  # of the last batch
        self._owner = os.getpid()
        self._behind_error: Place | None = None  # where next() goes on after a SampleError
        self._own_epoch = cautions.OwnEpoch(options)
        self._told_length = False
        self._watch_at: float | None = None
        self._disconnected = False
        self._cautioned = False  # on what set-up has reported
        self._redraw = False  # keys that were drawn before a state was loaded do not count
        self._stuck: SampleError | None = None
        self._unchecked: state.Origin | None = None  # of a state that was loaded before set-up had ended
        snapshot.warn_of_unkept_bounds()
        self._connect(None)
        self.tally = Tally(options.name, self.feed.connection.leases, self._connected_at)
        self._fit_tally()
        try:
            options.output.check(options, self._outline.samples())
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        if os.getpid() != self._owner:
            raise StokerError(
                f"loader {show(self.options.name)} belongs to the process that made it, not to a fork"
            )
        if self.feed.closed:
            self.feed.check()

    def refresh(self) -> None:
        old = self.feed, self._porter
        self._connect(self._outline)
        self.tally.follow(self.feed.connection.leases)
        self._fit_tally()
        self._stuck = None
        with signals.deferred():
            _disconnect(*old)

    def follow_launcher(self) -> None:
        """Lightning's first rank builds its loader as a lone process, and learns of the others in `fit`."""
        if (options := self.options.for_new_rank()) is None:
            return
        before, self.options = self.options, options
        try:
            self.refresh()
        except BaseException:
            self.options = before
            raise
        text = 'shard="auto" now means rank {} of {}'.format(*options.shard)
        if self.tally.batches or self._told_length:
            what = "Its batches so far were" if self.tally.batches else "The len() that it gave before was"
            self.tally.warn_once(
                f"{text}. {what} for rank {before.shard[0]} of {before.shard[1]}, which other ranks may not "
                "have seen. Under Lightning, build it in train_dataloader()"
            )
        else:
            log(logging.INFO, options.name, text)

    def _watch_launcher(self) -> None:
        """For an iterator that was begun in a lone process."""
        self._watch_at = time.monotonic() + _WATCH_SECONDS
        if self.options.for_new_rank():
            self.tally.warn_once(
                "this iterator was made before the launcher started the other ranks, so it gives all "
                "the data. "
                "Call iter() again"
            )

    def close(self) -> None:
        """If Ctrl-C keeps it from beginning, the next call does it."""
        if os.getpid() == self._owner and not self._disconnected:
            self.feed.closed = True
            self.feed.connection.interrupt()
            with self.lock, signals.deferred():
                if not self._disconnected:
                    self._disconnected = True
                    _disconnect(self.feed, self._porter)

    def aim(self, place: Place, *, anew: bool = False) -> None:
        """Starts prefetch from `place`."""
        if not place.over:
            self.feed.batches_left = (self.options.steps or math.inf) - place.step
            self.feed.aim(place.cursor, anew=anew)

    def jump(self, lap: int, batches: int = 0) -> None:
        """Makes the next iter() start behind so many batches of a batch sampler, or items of a sampler."""
        with self.lock:
            self.progress.restore(Place(lap, batches, cursor=Cursor(lap, batches)))

    def wait_for_next(self, deadline: float) -> bool:
        """Whether `next` has no more to wait for."""
        with self.lock, contextlib.suppress(TimeoutError), waiting(self.feed.connection.leases.gauges):
            if not (self._behind_error or self.progress.place).over:
                self.feed.wait_for_batches(1, deadline)
            return True
        return False

    def look_ahead(self) -> None:
        self._porter.look_ahead(self.feed)

    def begin(self) -> None:
        """Starts the epoch that an iter() now stands for."""
        used, before = self.progress.used, self.progress.place
        self.progress.begin()
        self.tally.begin_epoch()
        place = self.progress.place
        # The user may have changed a sampler's order, unless this epoch goes on in the middle of it.
        goes_on = used and place.cursor is before.cursor and place.cursor.position > 0
        anew = (self.options.sampled and not goes_on) or self._stuck is not None or self._redraw
        self._behind_error, self._stuck, self._redraw = None, None, False
        if text := self._own_epoch.overridden_by(place.cursor.lap):
            self.tally.warn_once(text)
        stale = self._is_live()  # what it has made ahead may be of the last epoch
        if stale and place.cursor.marks and not place.step:
            self.tally.warn_once(cautions.LIVE_STREAMS)
        if stale and not place.cursor.marks:  # streams would be read again from their start
            self.feed.drop_unread()
        self.aim(place, anew=anew)

    def next(self, undo: list[Undo]) -> Any:
        """The next batch of the epoch, or END. Before it counts a batch, it notes in `undo` how to take that
        back."""
        progress, feed = self.progress, self.feed
        if self._stuck:
            raise self._stuck
        if self._behind_error:
            progress.place, self._behind_error = self._behind_error, None
            progress.used = True
        if self._unchecked:
            state.check(self._unchecked, self._outline.origin(feed.wait_for_set_up()))
            self._unchecked = None
        if self._watch_at is not None and time.monotonic() >= self._watch_at:
            self._watch_launcher()
        empty_laps = 0
        while not progress.place.over:
            before = progress.place
            feed.batches_left = (self.options.steps or math.inf) - before.step
            delivery = feed.take(before.cursor)
            if not self._cautioned:
                self._cautioned = True
                self._caution(feed.info)
            counts = self.tally.counts()
            if delivery.fault or delivery.forgiven:
                self._account_for_errors(delivery)
            if delivery.form is not Form.NOTHING:
                undo.append((before, progress.used, counts))
                return self._hand_over(delivery)
            if delivery.forgiven and (text := cautions.on_skipped_batch(self.options)):
                self.tally.warn_once(text)
            progress.place = progress.past(delivery.after, batches=0, errors=len(delivery.forgiven))
            empty_laps += delivery.after.lap != before.cursor.lap
            if empty_laps > 1:
                raise SourceError(
                    f"the source of loader {show(self.options.name)} gives no batch for steps to repeat"
                )
        progress.used = progress.used or progress.place.step > 0
        empty = feed.info if empty_laps and not progress.place.step else None
        if empty and (text := cautions.on_empty_epoch(self.options, empty)):
            self.tally.warn_once(text)
        feed.report()
        self.tally.end_epoch()
        return END

    def take_back(self, undo: Undo) -> None:
        """For a batch that did not reach the user. The next call makes it again."""
        place, used, counts = undo
        with self.lock:
            if self.progress.place.step - place.step <= 1:  # or another thread has gone on
                self.progress.place, self.progress.used = place, used
                self.tally.put_back(counts)

    def length(self) -> int:
        steps, name = self.options.steps, show(self.options.name)
        if steps == math.inf:
            raise TypeError(f"loader {name} has no len(), since steps is infinite")
        if steps:
            return int(steps)
        if batches := self._outline.batches(self._source_info):
            self._told_length = True
            return batches[0]
        raise TypeError(f"loader {name} has no len(), since its source has none and steps is not set")

    def state_dict(self) -> dict[str, Any]:
        origin = self._unchecked or self._outline.origin(self.feed.info)
        epoch = getattr(self.options.sampler_with_epochs(), "epoch", None)
        return state.save(
            self._with_what_follows(self.progress.to_save()), origin, epoch if type(epoch) is int else None
        )

    def load_state_dict(self, saved: Any) -> None:
        place, origin, sampler_epoch = state.load(saved)
        state.check(origin, self._outline.origin(self.feed.info))
        self._unchecked = None if self._outline.certain or self.feed.info else origin
        if self.options.steps is not None and place.step >= self.options.steps:
            place = place._replace(over=True)
        if sampler_epoch is not None and (sampler := self.options.sampler_with_epochs()) is not None:
            sampler.set_epoch(sampler_epoch)
        self.progress.restore(place)
        self._behind_error, self._redraw = None, self.feed.supplier is not None

    def stats(self) -> dict[str, Any]:
        feed, tally = self.feed, self.tally
        gauges = feed.connection.leases.gauges
        ready_at = gauges[Gauge.READY_AT]
        reading, verdict = tally.reading(), tally.verdict()
        return {
            "name": self.options.name,
            "workers": self.options.workers,
            "start": feed.connection.start,
            "transport": TRANSPORTS[gauges[Gauge.TRANSPORT]] or self.options.transport,
            "epoch": self.progress.epoch,
            "batches": tally.batches,
            "samples": tally.samples,
            "bytes": tally.bytes,
            "skipped": tally.skipped,
            "replaced": tally.replaced,
            "repeated": tally.repeated,
            "wait_seconds": reading.waited,
            "network_wait_seconds": reading.for_network,
            "device_wait_seconds": reading.for_device,
            "key_seconds": tally.key_seconds,
            "unpack_seconds": tally.unpack_seconds,
            "wait_share": verdict.wait_share,
            "limit": verdict.limit,
            "setup_seconds": ready_at / 1e9 - self._connected_at if ready_at else None,
            "first_batch_seconds": tally.first_batch_seconds,
            "prefetch": feed.window,
            "ready": 0 if feed.closed else feed.ready,
            "memory": self.options.memory,
            "ring_bytes": 0 if feed.closed else gauges[Gauge.RING_BYTES],
            "restarts": tally.total(Gauge.RESTARTS),
            **tally.reuse(),
        }

    def _connect(self, earlier: Outline | None) -> None:
        started = time.monotonic()
        options = self.options
        options.choose_start()
        outline = Outline(options)
        if earlier and earlier.supplier and (options.sampled or earlier.supplier.one_shot):
            outline.supplier = earlier.supplier  # its keys are no part of the snapshot
            outline.supplier.deal_by(outline.settings)
        job = options.job()
        connection: Connection
        if not options.inline:
            connection = Workers(job, options, outline.settings, fresh=earlier is not None)
        else:
            connection = Inline(job, outline.settings)
        self._outline, self._connected_at = outline, started
        self.feed = Feed(connection, outline.settings, outline.supplier, options.name)
        self._porter = options.output.porter(connection.leases)

    def _is_live(self) -> bool:
        if self.feed.info is None:
            self.feed.read_all()  # if set-up has not ended, nothing has been made either
        return self.feed.live

    def _with_what_follows(self, place: Place) -> Place:
        """Adds to each saved stream the digest of its next item, if that has come."""
        marks = dict(place.cursor.marks)
        # Not from a signal handler that has broken into next(), nor beside another thread's.
        if all(mark.saved is None for mark in marks.values()) or self.lock._is_owned():  # type: ignore[attr-defined]
            return place
        if os.getpid() != self._owner or not self.lock.acquire(blocking=False):
            return place
        try:
            deliveries = self.feed.read_all()
        finally:
            self.lock.release()
        for delivery in deliveries:
            read = delivery.order
            if (
                isinstance(read, Read)
                and read.lap == place.cursor.lap
                and marks.get(read.stream) == read.mark
            ):
                marks[read.stream] = replace(read.mark, following=delivery.first_item)
        return place._replace(cursor=replace(place.cursor, marks=marks))

    def _fit_tally(self) -> None:
        """To a new connection."""
        options = self.options
        self.tally.local_executors = None if options.cluster else max(1, options.workers)
        self._watch_at = 0.0 if options.follows_launcher and options.shard[1] == 1 else None
        self._cautioned = False
        self._caution(self._outline.guess)

    def _caution(self, info: SourceInfo | None) -> None:
        for text in cautions.on_source(self.options, info) if info else ():
            self.tally.warn_once(text)

    def _hand_over(self, delivery: Delivery) -> Any:
        tally, feed, progress = self.tally, self.feed, self.progress
        tally.key_seconds += feed.key_seconds
        feed.key_seconds = 0.0
        try:
            batch = self._porter.take(delivery)
        except Unreadable as error:
            raise self._unusable(
                delivery, "the trainer cannot unpickle:", error.__cause__
            ) from error.__cause__
        except Unconvertible as error:
            raise self._unusable(delivery, str(error), error.__cause__) from error.__cause__
        self._porter.look_ahead(feed)
        tally.unpack_seconds += self._porter.unpack_seconds
        self._porter.unpack_seconds = 0.0
        tally.count_batch(self.options.workers - 1 if feed.info and feed.info.streams == 1 else 0)
        tally.samples += delivery.count
        tally.bytes += delivery.size
        tally.repeated += delivery.repeated
        if delivery.reuse:
            tally.count_reuse(delivery.reuse)
        progress.used, self.last_order = True, delivery.order
        progress.place = progress.past(delivery.after, batches=1, errors=len(delivery.forgiven))
        return batch

    def _unusable(self, delivery: Delivery, reason: str, cause: BaseException | None) -> SampleError:
        summary = f"is the first of a batch that {reason}"
        return self._error(delivery, Fault(fault_of(cause, summary).summary if cause else summary), cause)

    def _account_for_errors(self, delivery: Delivery) -> None:
        options = self.options
        allowed = max(0, options.max_errors - self.progress.place.errors)
        fault = delivery.fault
        if len(delivery.forgiven) > allowed:
            fault = delivery.forgiven[allowed]
            fault.summary += f". That is one more than max_errors={options.max_errors} allows"
        if fault:
            self.feed.discard(delivery)
            raise self._error(delivery, fault, self.feed.connection.original_error())
        verb = "skipped" if options.on_error == "skip" else "replaced"
        setattr(self.tally, verb, getattr(self.tally, verb) + len(delivery.forgiven))
        for fault in delivery.forgiven:
            log(
                logging.WARNING,
                options.name,
                f"{verb} sample {show(self._index(delivery, fault))}, which {fault.summary}",
            )

    def _error(self, delivery: Delivery, fault: Fault, original: BaseException | None) -> SampleError:
        index = self._index(delivery, fault)
        error = reports.sample_error(self.options.name, fault, index, delivery.order, original)
        if self.feed.wait_for_set_up().kind is Kind.STREAMS:
            self._stuck = error
        else:
            self._behind_error = self.progress.past(delivery.after, batches=1, errors=len(delivery.forgiven))
        return error

    def _index(self, delivery: Delivery, fault: Fault) -> Any:
        return reports.index_of(
            fault, delivery.order, self._outline.settings.recipe, self.feed.wait_for_set_up()
        )

    def _source_info(self) -> SourceInfo:
        if self.feed.info is None:
            with self.lock:
                return self.feed.wait_for_set_up()
        return self.feed.info


def _disconnect(feed: Feed, porter: Porter) -> None:
    try:
        feed.drop_unread()
        porter.close()
    finally:
        feed.connection.close()
