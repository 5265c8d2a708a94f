"""Plays the trainer: waits for set-up, takes batches, and tells when something has hung.

Batches are dropped unopened, since unpickling one could import the user's module into this process.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from stoker.extension import LoaderControl
from stoker.loader import Loader
from stoker.profiling.request import Request
from stoker.profiling.spans import Log, Span
from stoker_worker.profiling.events import Work

_LOOK_SECONDS = 0.2
_START_SECONDS = 30.0  # for Stoker's own processes, and for shipping


class Hung(Exception):
    """`span` is None if none of the user's code is known to be running."""

    def __init__(self, span: Span | None) -> None:
        self.span = span


@dataclass
class Taken:
    samples: int = 0
    waits: list[tuple[float, float]] = field(default_factory=list)  # for each batch, from and to


def await_set_up(loader: Loader, request: Request, look: Callable[[], Log]) -> None:
    """Set-up, the profiler's own pickle of the source and `worker_init` get `timeout` seconds each."""
    deadline = time.monotonic() + 4 * request.timeout + request.seconds + _START_SECONDS
    while True:
        with contextlib.suppress(TimeoutError):
            LoaderControl(loader).source_info(time.monotonic() + _LOOK_SECONDS)
            return
        log, now = look(), time.monotonic()
        if span := overdue(log, now, request.seconds, request.timeout):
            raise Hung(span)
        if now > deadline:
            raise Hung(None)


def overdue(log: Log, now: float, seconds: float, timeout: float) -> Span | None:
    """Drawing a Map's keys is no part of set-up: it takes `seconds`, and the last key gets `timeout`."""
    for span in log.running():
        roots = log.roots[span.process]
        deadline = roots[0].start + timeout
        for keys in (child for root in roots for child in root.children if child.work is Work.KEYS):
            deadline = deadline + keys.end - keys.start if keys.finished else keys.start + seconds + timeout
        if span.work is not Work.PICKLE and now > deadline:
            return span
    return None


def take_batches(loader: Loader, request: Request, taken: Taken, look: Callable[[], Log]) -> None:
    control = LoaderControl(loader)
    waiting_since = started = time.monotonic()
    deadline, look_at = started + request.seconds, started + min(request.seconds, _LOOK_SECONDS)
    while not control.place.over and taken.samples < request.samples:
        with contextlib.suppress(TimeoutError):
            count, now = control.drop_next(time.monotonic() + _LOOK_SECONDS), time.monotonic()
            if count:
                taken.samples += count
                taken.waits.append((waiting_since, now))
            waiting_since = now
            if now < deadline:
                continue
        if time.monotonic() >= look_at:
            if _is_over(look(), deadline, request.timeout, waiting_since):
                return
            look_at = time.monotonic() + _LOOK_SECONDS / 2


def _is_over(log: Log, deadline: float, timeout: float, waiting_since: float) -> bool:
    """A call that began in time gets to end: it may be the very one that is sought."""
    now, running = time.monotonic(), [span for span in log.running() if span.work is not Work.TASK]
    oldest = min(running, key=lambda span: span.start, default=None)
    if oldest and now - oldest.start > timeout:
        raise Hung(oldest)
    if now < deadline:
        return False
    late = now - max(deadline, waiting_since) > timeout
    if not any(span.finished for span in log.calls(Work.SAMPLE)):
        if late:
            raise Hung(oldest)
        return False
    # An exception, or the third crash, is reported only at its batch's turn.
    failing = any(span.work in (Work.SAMPLE, Work.COLLATE) for span in log.failed) or log.retrying()
    begun = any(span.start < deadline for span in running)
    return not begun and (not failing or now - deadline > timeout)
