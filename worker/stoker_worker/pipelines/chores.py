"""Runs the tasks of a pipeline that make no batch: listing, counting, reading, making and fetching."""

import contextlib
from collections.abc import Iterator

from stoker_protocol.arguments import show
from stoker_protocol.determinism.blocks import following
from stoker_protocol.files.description import BadFile, Files
from stoker_protocol.messages.tasks import Done, Fault
from stoker_protocol.messages.windows import (
    Chore,
    Fetched,
    File,
    Items,
    Known,
    Listing,
    Summary,
    Verb,
    Window,
)
from stoker_protocol.packing import Packed
from stoker_protocol.steps.description import Plan, Source
from stoker_worker.pipelines.windows import WindowFailed, Windows, fault_at
from stoker_worker.process import task_warnings

_LISTING_THREADS = 16


def run(chore: Chore, plan: Plan, windows: Windows, done: Done) -> None:
    window = chore.window
    if window is None:
        done.finding = Listing(list(_listed(plan)))
    elif chore.crash:
        raise WindowFailed(
            Fault(chore.crash.summary, chore.crash.traceback, origin=windows.origin(window, chore.crash.row))
        )
    elif chore.verb is Verb.COUNT:
        from stoker_protocol.files.blocks import count

        try:
            records = count(plan.sources[window.source].origin, window.block)
        except Exception as error:
            raise WindowFailed(fault_at(windows.origin(window), error), error.__cause__) from None
        done.finding = windows.note(window, Summary(records, None, 0, 0, 0))
    elif chore.more:
        done.finding = _read_on(window, chore.more, windows)
    else:
        kept = windows.read(window) if chore.verb is Verb.READ else windows.make(window, chore.read)
        done.finding, done.forgiven = kept.summary, kept.forgiven


def fetch(order: Items, windows: Windows, done: Done) -> None:
    """An item that cannot be had is left out. The task that wants it tries again, and says why."""
    fetched = {}
    for row, (window, item) in order.picks.items():
        items = windows.planned_items(order, window)
        try:
            fetched[row] = bytes(Packed(items[item], lazy=True).to_bytes())
        except Exception:
            continue
    done.finding = Fetched(fetched)


def _read_on(window: Window, more: int, windows: Windows) -> Known:
    """A later window that cannot be read is left out. Its own task tries again, and says why."""
    summary = windows.read(window).summary
    summaries = {window.raw_key: summary}
    with contextlib.suppress(WindowFailed):
        while len(summaries) <= more and summary.following is not None:
            window = following(window, summary.following)
            summary = summaries[window.raw_key] = windows.read(window).summary
    return Known(summaries)


def _listed(plan: Plan) -> Iterator[list[File]]:
    from concurrent.futures import ThreadPoolExecutor

    from stoker_protocol.files.listing import list_files

    def files_of(source: Source) -> list[File]:
        try:
            return list_files(source.origin, task_warnings.warn) if isinstance(source.origin, Files) else []
        except BadFile as error:
            name = f", in {show(source.name)}" if plan.schedule else ""
            raise WindowFailed(Fault(f"cannot be listed{name}: {error}"), error.__cause__) from None

    if len(plan.sources) == 1:
        yield files_of(plan.sources[0])
        return
    with ThreadPoolExecutor(_LISTING_THREADS) as threads:
        yield from threads.map(files_of, plan.sources)
