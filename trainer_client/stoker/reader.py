"""The workings of a Loader: joins the user's progress to a feed, and turns deliveries into batches."""

import copy
import logging
import math
import os
import threading
import time
from typing import Any

from stoker import reports, state
from stoker.connection import Connection, Embedded
from stoker.feed import Feed
from stoker.inline import Inline
from stoker.logs import log
from stoker.options import Options
from stoker.progress import Place, Progress
from stoker.receiver import plans, rules, steps
from stoker.receiver.messages import Cursor, Delivery, Gauge, Settings
from stoker.supplier import Supplier
from stoker.tally import Tally
from stoker.unwrapping import unwrap
from stoker_protocol import sources
from stoker_protocol.arguments import show
from stoker_protocol.errors import SampleError, SourceError, StokerError
from stoker_protocol.faults import fault_of
from stoker_protocol.messages import Fault, Form, Kind, SourceInfo

END = object()


class Reader:
    """Holds no reference to its Loader, so that it can be closed when that is collected."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.lock = threading.RLock()
        self.progress = Progress(options.steps, self._cursor_at)
        self.tally = Tally()
        self._owner = os.getpid()
        self._behind_error: Place | None = None  # where next() goes on after a SampleError
        self._stuck: SampleError | None = None
        self._unchecked: state.Origin | None = None  # of a state that was loaded before set-up had ended
        self._connect(fresh=False)

    def check(self) -> None:
        if os.getpid() != self._owner:
            raise StokerError(
                f"loader {show(self.options.name)} belongs to the process that made it, not to a fork"
            )
        if self.feed.closed:
            self.feed.check()

    def refresh(self) -> None:
        old = self.feed
        self._connect(fresh=True)
        if old.supplier and (self.options.sampled or old.supplier.one_shot):
            self.feed.supplier = (
                old.supplier
            )  # its keys are no part of the snapshot, and cannot be drawn again
        self.tally.earlier_wait_seconds += old.waited
        self.tally.earlier_restarts += old.connection.leases.gauges[Gauge.RESTARTS]
        self._stuck = None
        old.connection.close()

    def close(self) -> None:
        if os.getpid() == self._owner and not self.feed.closed:
            self.feed.closed = True
            self.feed.connection.interrupt()
            with self.lock:
                self.feed.connection.close()

    def aim(self, place: Place, *, anew: bool = False) -> None:
        """Starts prefetch from `place`."""
        if not place.over:
            self.feed.batches_left = (self.options.steps or math.inf) - place.step
            self.feed.aim(place.cursor, anew=anew)

    def begin(self) -> None:
        """Starts the epoch that an iter() now stands for."""
        used, before = self.progress.used, self.progress.place
        self.progress.begin()
        place = self.progress.place
        # The user may have called set_epoch on a sampler, unless it is in the middle of an order that goes on.
        goes_on = used and place.cursor is before.cursor and place.cursor.position > 0
        anew = (self.options.sampled and not goes_on) or self._stuck is not None
        self._behind_error = self._stuck = None
        self.aim(place, anew=anew)

    def next(self) -> Any:
        """The next batch of the epoch, or END."""
        progress, feed = self.progress, self.feed
        if self._stuck:
            raise self._stuck
        if self._behind_error:
            progress.place, self._behind_error = self._behind_error, None
            progress.used = True
        if self._unchecked:
            self._check_state(self._unchecked, feed.wait_for_set_up())
        empty_laps = 0
        while not progress.place.over:
            before = progress.place
            feed.batches_left = (self.options.steps or math.inf) - before.step
            delivery = feed.take(before.cursor)
            if delivery.fault or delivery.forgiven:
                self._account_for_errors(delivery)
            if delivery.form is not Form.NOTHING:
                return self._hand_over(delivery)
            progress.place = progress.past(delivery.after, batches=0, errors=len(delivery.forgiven))
            empty_laps += delivery.after.lap != before.cursor.lap
            if empty_laps > 1:
                raise SourceError(
                    f"the source of loader {show(self.options.name)} gives no batch for steps to repeat"
                )
        progress.used = progress.used or progress.place.step > 0
        feed.report()
        return END

    def length(self) -> int:
        if self.options.steps == math.inf:
            raise TypeError(f"loader {show(self.options.name)} has no len(), since steps is infinite")
        count = int(self.options.steps) if self.options.steps else self._batches_a_lap()[0]
        if count is None:
            raise TypeError(
                f"loader {show(self.options.name)} has no len(): its source has no length, and no steps"
            )
        return count

    def state_dict(self) -> dict[str, Any]:
        return state.save(
            self.progress.to_save(), self._unchecked or self._origin(self.feed.info or self._guess)
        )

    def load_state_dict(self, saved: Any) -> None:
        place, origin = state.load(saved)
        info = self.feed.info or self._guess
        self._check_state(origin, info)
        if info is None or (info.kind is Kind.INDEXED and info.length is None and not self.feed.info):
            self._unchecked = origin
        if self.options.steps is not None and place.step >= self.options.steps:
            place = place._replace(over=True)
        self.progress.restore(place)
        self._behind_error = None

    def stats(self) -> dict[str, Any]:
        feed, tally = self.feed, self.tally
        gauges = feed.connection.leases.gauges
        ready_at = gauges[Gauge.READY_AT]
        return {
            "name": self.options.name,
            "workers": self.options.workers,
            "start": feed.connection.start,
            "epoch": self.progress.epoch,
            "batches": tally.batches,
            "samples": tally.samples,
            "bytes": tally.bytes,
            "skipped": tally.skipped,
            "replaced": tally.replaced,
            "repeated": tally.repeated,
            "wait_seconds": tally.earlier_wait_seconds + feed.waited,
            "setup_seconds": ready_at / 1e9 - self._connected_at if ready_at else None,
            "first_batch_seconds": tally.first_batch_seconds,
            "prefetch": feed.window,
            "ready": 0 if feed.closed else feed.ready,
            "memory": self.options.memory,
            "ring_bytes": 0 if feed.closed else gauges[Gauge.RING_BYTES],
            "restarts": tally.earlier_restarts + gauges[Gauge.RESTARTS],
        }

    def _connect(self, *, fresh: bool) -> None:
        started = time.monotonic()
        options, source = self.options, self.options.source
        guess, settings = _foresee(options)
        supplier = Supplier(options, settings) if settings.supplied else None
        if isinstance(source, sources.Map):
            source = copy.copy(source)
            source.keys = ()  # they stay here
        job = sources.Job(source, options.collate, options.worker_init, options.env)
        connection: Connection
        connection = (
            Embedded(job, options, settings, fresh=fresh) if options.workers else Inline(job, settings)
        )
        self._guess, self._settings, self._connected_at = guess, settings, started
        self.feed = Feed(connection, settings, supplier, options.name)

    def _hand_over(self, delivery: Delivery) -> Any:
        tally, feed, progress = self.tally, self.feed, self.progress
        try:
            batch = unwrap(delivery, feed.connection.leases)
        except Exception as error:
            fault = fault_of(error, "is the first of a batch that the trainer cannot unpickle:")
            raise self._error(delivery, fault, error) from error
        if not tally.batches:
            tally.first_batch(feed.waited)
        elif feed.info and feed.info.streams == 1 and self.options.workers > 1:
            tally.advise_on_one_stream(self.options.name, feed.waited, self.options.workers)
        tally.batches += 1
        tally.samples += delivery.count
        tally.bytes += delivery.size
        tally.repeated += delivery.repeated
        progress.used = True
        progress.place = progress.past(delivery.after, batches=1, errors=len(delivery.forgiven))
        return batch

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
        return reports.index_of(fault, delivery.order, self._settings.recipe, self.feed.wait_for_set_up())

    def _batches_a_lap(self) -> tuple[int | None, int]:
        """None if that is unknown; and the positions that each of them moves the cursor by."""
        settings, supplier = self._settings, self.feed.supplier
        if supplier:
            length, size = supplier.length(), supplier.size
        else:
            info = self.feed.info or self._guess
            if info is None or (info.kind is Kind.INDEXED and info.length is None):
                info = self._info_for_length()
            length = info.length if info.length is not None or settings.world > 1 else settings.length
            size, settings = plans.division(settings, info)
        return None if length is None else steps.count(length, size, settings), settings.world * size

    def _info_for_length(self) -> SourceInfo:
        if self._settings.length is not None:
            return SourceInfo(Kind.INDEXED, "", self._settings.length)
        with self.lock:
            return self.feed.wait_for_set_up()

    def _cursor_at(self, batch: int) -> Cursor | None:
        if not batch:
            return Cursor()
        count, stride = self._batches_a_lap()
        info = self.feed.info or self._guess
        if not count or (info and info.kind is Kind.STREAMS):
            return None
        lap, step = divmod(batch, count)
        return Cursor(lap, step * stride)

    def _origin(self, info: SourceInfo | None) -> state.Origin:
        options, settings = self.options, self._settings
        order = "sampler" if options.sampler is not None else "batch_sampler" if options.sampled else "source"
        length = (
            self.feed.supplier.length() if self.feed.supplier and not options.sampled else settings.length
        )
        streams = info is not None and info.kind is Kind.STREAMS
        return state.Origin(
            kind=info.kind.value if info else None,
            name=info.name if info else None,
            length=info.length if info and info.length is not None else None if streams else length,
            streams=info.streams if info else None,
            key=options.key,
            seed=options.seed,
            shuffle=options.shuffle,
            order=order,
            shard=[settings.rank, settings.world] if streams else None,
        )

    def _check_state(self, origin: state.Origin, info: SourceInfo | None) -> None:
        state.check(origin, self._origin(info))
        self._unchecked = None


def _foresee(options: Options) -> tuple[SourceInfo | None, Settings]:
    """What the trainer can tell of the source without setting it up. Raises if the arguments do not fit it."""
    source = options.source
    if isinstance(source, sources.Factory):
        return None, options.settings(source.length)
    measure = not sources.restores_state(source)
    info = sources.describe(source, measure=measure)
    settings = options.settings(info.length)
    if objection := (rules.late_objection if measure else rules.objection)(settings, info):
        raise (TypeError if objection.startswith("source") else ValueError)(objection)
    return info, settings
