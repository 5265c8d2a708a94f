"""Plays the trainer: waits for set-up, takes batches, and tells when something has hung.

Batches are dropped unopened, since unpickling one could import the user's module into this process.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from stoker import reports
from stoker.loader import Loader
from stoker.profiling.request import Request
from stoker.profiling.spans import Log, Span
from stoker.receiver.messages import Cursor
from stoker_worker.profiling.events import Work

_LOOK_SECONDS = 0.2


class Hung(Exception):
    """`span` is None if none of the user's code is known to be running."""

    def __init__(self, span: Span | None) -> None:
        self.span = span


@dataclass
class Progress:
    samples: int = 0
    waits: list[tuple[float, float]] = field(default_factory=list)  # for each batch, from and to


def await_set_up(loader: Loader, timeout: float, look: Callable[[], Log]) -> None:
    """The profiler's own pickle of the source has a limit of its own, and does not count."""
    started = time.monotonic()
    while True:
        with contextlib.suppress(TimeoutError):
            loader._reader.feed.wait_for_set_up(time.monotonic() + _LOOK_SECONDS)
            return
        log, now = look(), time.monotonic()
        pickles = [root for roots in log.roots.values() for root in roots if root.work is Work.PICKLE]
        spent = [(span.end if span.finished else now) - max(span.start, started) for span in pickles]
        first = min([roots[0].start for roots in log.roots.values() if roots[0].start > started], default=now)
        if now - min(first, started + timeout) - min(max([0, *spent]), timeout + 1) > timeout:
            raise Hung(next((span for span in log.running() if span.work is not Work.PICKLE), None))


def take_batches(loader: Loader, request: Request, progress: Progress, look: Callable[[], Log]) -> None:
    feed, cursor = loader._reader.feed, Cursor()
    info = feed.wait_for_set_up()
    waiting_since = started = time.monotonic()
    deadline, look_at = started + request.seconds, started + min(request.seconds, _LOOK_SECONDS)
    feed.aim(cursor)
    while not cursor.lap and progress.samples < request.samples:
        with contextlib.suppress(TimeoutError):
            feed.wait_for_batches(1, time.monotonic() + _LOOK_SECONDS)
            delivery = feed.take(cursor)
            feed.discard(delivery)
            if fault := delivery.fault:
                recipe = loader._reader.options.settings(None).recipe
                index = reports.index_of(fault, delivery.order, recipe, info)
                raise reports.sample_error(request.name, fault, index, delivery.order, None)
            cursor, now = delivery.after, time.monotonic()
            if delivery.count:
                progress.samples += delivery.count
                progress.waits.append((waiting_since, now))
            waiting_since = now
            if now < deadline:
                continue
        if time.monotonic() >= look_at:
            if _is_over(look(), deadline, request.timeout, waiting_since):
                return
            look_at = time.monotonic() + _LOOK_SECONDS / 2


def _is_over(log: Log, deadline: float, timeout: float, waiting_since: float) -> bool:
    """A call that began in time gets to end: it may be the very one that is sought."""
    now, running = time.monotonic(), [span for span in log.running() if span.work is not Work.PICKLE]
    oldest = min(running, key=lambda span: span.start, default=None)
    if oldest and now - oldest.start > timeout and oldest.work is not Work.TASK:
        raise Hung(oldest)
    if now < deadline:
        return False
    overdue = now - max(deadline, waiting_since) > timeout
    if not any(span.finished for span in log.calls(Work.SAMPLE)):
        if overdue:
            raise Hung(oldest)
        return False
    # An exception, or the third crash, is reported only at its batch's turn.
    failing = any(span.work in (Work.SAMPLE, Work.COLLATE) for span in log.failed) or log.retrying()
    begun = any(span.start < deadline and span.work is not Work.TASK for span in running)
    return not begun and (not failing or now - deadline > timeout)
