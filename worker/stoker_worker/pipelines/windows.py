"""Gives an executor any window: from its server's store or, if that lacks it, by reading and making it."""

import contextlib
import os
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO

from msgspec.structs import replace

from stoker_protocol.arguments import show
from stoker_protocol.faults import fault_of
from stoker_protocol.files.description import BadFile, shown
from stoker_protocol.messages.local import Kept
from stoker_protocol.messages.tasks import IDLE, REOPENING, Fault
from stoker_protocol.messages.windows import Items, Locator, Summary, Window
from stoker_protocol.ring import memfd
from stoker_protocol.steps.calls import BadStep, Calls
from stoker_protocol.steps.description import READING, Plan
from stoker_protocol.steps.stored import StoredItems, digest_of
from stoker_protocol.steps.window_steps import IndexedRecords, Records, WindowRun
from stoker_worker.process import stopping
from stoker_worker.process.status_page import ROW, TICK

if TYPE_CHECKING:  # imported when it is needed, to keep it out of other loaders' start
    from stoker_protocol.files.blocks import BlockReader

_OPEN_READERS = 256
_BUFFER_BYTES = 1 << 18
_FORGIVEN_IN_FULL = 3  # of a window; the others go without their tracebacks
_IMPURE = (
    "begins a window that had to be made again, and then gave other items. The steps up to the last filter, "
    "flat_map, pack or bucket must give the same result each time: they may keep no state between records, "
    "and must draw from the generators that Stoker seeds"
)


class WindowFailed(BaseException):
    """No sample's own error, and so not one for `on_error`."""

    def __init__(self, fault: Fault, error: BaseException | None = None) -> None:
        self.fault, self.error = fault, error


def fault_at(origin: str, error: BaseException) -> Fault:
    if not isinstance(error, BadStep | BadFile):
        fault = fault_of(error)
    elif isinstance(error, BadFile):
        fault = Fault(f"cannot be read: {error}")
    else:
        fault = fault_of(error.__cause__, f"{error} raised") if error.__cause__ else Fault(str(error))
    return replace(fault, origin=origin.encode(errors="backslashreplace").decode())


class Windows:
    """`begin(window)` seeds the generators and tells the source its lap, before the user's code runs."""

    def __init__(self, plan: Plan, calls: Calls, status: memoryview, begin: Callable[[Window], None]) -> None:
        self.forgives = False  # the running task's on_error
        self._plan = plan
        self._calls = calls
        self._status = status
        self._begin = begin
        self._held: dict[bytes, memoryview] = {}
        self._opened: dict[bytes, Any] = {}
        self._made: dict[bytes, tuple[Kept, int | None]] = {}  # by the running task, each with its descriptor
        self._readers: OrderedDict[tuple[Any, ...], BlockReader] = OrderedDict()  # by where they stand

    def hold(self, key: bytes, fd: int) -> None:
        """Takes over `fd`."""
        with open(fd, "rb", buffering=0):
            self._held[key] = _mapped(fd)

    def drop(self, key: bytes) -> None:
        self._held.pop(key, None)
        self._opened.pop(key, None)

    def take_made(self) -> list[tuple[Kept, int | None]]:
        """For the store, at the end of a task. The descriptors are the caller's."""
        made, self._made = self._made, {}
        for key in made:
            self.drop(key)
        return list(made.values())

    def close(self) -> None:
        self._held.clear()
        self._opened.clear()
        while self._readers:
            self._readers.popitem()[1].close()

    def has(self, key: bytes) -> bool:
        return key in self._held

    def has_all(self, order: Items) -> bool:
        return bool(order.given) or all(not each.key or each.key in self._held for each in order.windows)

    def items(self, window: Window) -> Any:
        """With its window steps done."""
        if (opened := self._opened.get(window.key)) is not None:
            return opened
        if window.key == window.raw_key:
            return self.records(window)
        if window.key not in self._held:
            self.make(window, None)
        if window.key not in self._held:
            raise self._impure(window)
        opened = self._opened[window.key] = StoredItems(self._held[window.key])
        return opened

    def planned_items(self, order: Items, number: int) -> Any:
        """Those of one of its windows, which must be the ones that the planner has counted."""
        items = self.items(window := order.windows[number])
        if isinstance(items, StoredItems) and items.origins != order.origins[number]:
            raise self._impure(window)
        return items

    def records(self, window: Window) -> Records:
        origin = self._plan.sources[window.source].origin
        if not window.raw_key:
            return IndexedRecords(origin, window)
        from stoker_protocol.files.records import records_of

        if window.raw_key not in self._held:
            self.read(window)
        if window.raw_key not in self._opened:
            self._opened[window.raw_key] = records_of(self._held[window.raw_key], origin, window.block)
        records: Records = self._opened[window.raw_key]
        return records

    def origin(self, window: Window, record: int | None = None) -> str:
        """As the beginning of a sentence."""
        name = self._plan.sources[window.source].name
        source = f"the source {show(name)}" if self._plan.schedule else "the source"
        if record is not None and record >= 0:
            with contextlib.suppress(Exception, WindowFailed):
                return f"{self.records(window).where(record)} in {source}"
        return (
            f"{show(shown(window.block.file.path))} in {source}"
            if window.raw_key and record is not None
            else source
        )

    def origin_of_item(self, window: Window, item: int) -> str:
        if window.key == window.raw_key:
            return self.origin(window, item)
        items = self.items(window)
        return f"an item made from {self.origin(window, items.table.origins[item % len(items)])}"

    def read(self, window: Window) -> Kept:
        from stoker_protocol.files.blocks import BlockReader

        source, block = self._plan.sources[window.source], window.block
        row, self._status[ROW], started = self._status[ROW], REOPENING, time.perf_counter()

        def place(at: Locator) -> tuple[Any, ...]:
            return window.source, block.file.path, block.file.version, block.start, block.stop, at

        with contextlib.ExitStack() as undo, open(memfd.create("window", 0), "wb", _BUFFER_BYTES) as out:
            try:
                reader = self._readers.pop(place(window.at), None) or BlockReader(
                    source.origin, block, window.at
                )
                undo.callback(reader.close)
                cut = reader.write_window(out, source.records, source.window_bytes)
            except Exception as error:
                raise WindowFailed(fault_at(self.origin(window), error), error.__cause__ or error) from None
            if cut.following is not None and place(cut.following) not in self._readers:
                self._readers[place(cut.following)] = reader
                undo.pop_all()
            if len(self._readers) > _OPEN_READERS:
                self._readers.popitem(last=False)[1].close()
            self._status[ROW] = row
            counts = {"records": cut.count, READING: time.perf_counter() - started}
            summary = Summary(cut.count, cut.following, cut.digest, cut.count, out.tell(), counts)
            return self._keep(Kept(window.raw_key, b"", summary, []), out)

    def make(self, window: Window, read: Summary | None) -> Kept:
        """`read` is what reading it has found, if that is known."""
        source, status, forgiven = self._plan.sources[window.source], self._status, list[Fault]()
        if window.raw_key and read is None:
            self.drop(window.raw_key)
            read = self.read(window).summary
        records, row = self.records(window), status[ROW]
        read = read or Summary(len(records), None, 0, len(records), 0)

        def at(record: int) -> None:
            stopping.check()
            # In a batch's task, rows are the batch's.
            status[ROW], status[TICK] = record if row < 0 else row, status[TICK] + 1

        def failed(record: int, error: Exception) -> None:
            fault = fault_at(self.origin(window, record), error)
            if not self.forgives:
                raise WindowFailed(fault, error.__cause__ if isinstance(error, BadStep | BadFile) else error)
            fault.row = IDLE
            forgiven.append(
                fault
                if len(forgiven) < _FORGIVEN_IN_FULL
                else Fault(fault.summary, row=IDLE, origin=fault.origin)
            )

        self._begin(window)
        run = WindowRun(source, window.seed, self._calls, at, failed)
        with open(memfd.create("window", 0), "wb", _BUFFER_BYTES) as out:
            try:
                table = run.write(records, out)
            except BadStep as error:  # of all its records together
                raise WindowFailed(fault_at(self.origin(window, 0), error)) from None
            status[ROW] = row
            counts: dict[str, int | float] = {"records": len(records), "skipped": len(forgiven), **run.counts}
            counts.update(zip(source.labels(), run.seconds, strict=False))
            counts[READING] += read.counts.get(READING, 0)
            summary = replace(
                read, items=len(table.origins), size=out.tell(), counts=counts, origins=digest_of(table)
            )
            return self._keep(Kept(window.key, window.raw_key, summary, forgiven), out)

    def note(self, window: Window, summary: Summary) -> Summary:
        """For the store, without any bytes."""
        self._made[window.key] = Kept(window.key, b"", summary, []), None
        return summary

    def _impure(self, window: Window) -> WindowFailed:
        return WindowFailed(Fault(_IMPURE, origin=self.origin(window, 0)))

    def _keep(self, kept: Kept, out: BinaryIO) -> Kept:
        out.flush()
        fd = os.dup(out.fileno()) if kept.summary.items else None
        if (earlier := self._made.pop(kept.key, (None, None))[1]) is not None:
            os.close(earlier)
        self._made[kept.key] = kept, fd
        if fd is not None:
            self._held[kept.key] = _mapped(fd)
        return kept


def _mapped(fd: int) -> memoryview:
    return memfd.map_file(fd, os.fstat(fd).st_size).toreadonly()
