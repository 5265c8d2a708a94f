"""Keeps one job's windows for its executors, and sees to it that each is read and made once.

A window is a `memfd`, so dropping one never harms an executor that has it. Nor does anything depend on the
store: a task that finds a window missing makes it again. It only waits if another task is doing that.
"""

import logging
import math
import os
import resource
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from stoker_protocol.messages.local import Kept
from stoker_protocol.messages.tasks import Done, Notice, Report, Result, Returned, Task
from stoker_protocol.messages.windows import Chore, Items, Known, Lease, Locator, Verb, Window

# A run's first windows stay this long for ranks that have not come yet.
_LATE_RANK_SECONDS = 30.0
_ENTRY_BYTES = 16 << 10  # counted for each window, beside its own: it takes a descriptor too
_MOST_ENTRIES = 1 << 15  # each is a mapping in an executor
_REMEMBERED = 4096
_MOST_KNOWN = 64  # windows in one answer
_TOO_MANY = (
    "it needs more than the {:,} windows that can be open at once, so they are dropped and made again, which "
    "is very slow. Raise `ulimit -n`, or lower .windows(per_round=...)"
)
_CRAMPED = (
    "its windows do not fit into {:,} MiB, so they are dropped and made again, which is very slow. Raise the "
    "loader's `memory` and a worker's --memory, or make windows smaller with .windows()"
)


# A run, a source, a block's file and start, a lap, and where in that block a window starts.
_Place = tuple[int, int, str, int, int, Locator]


@dataclass
class _Run:
    began: float
    world: int
    ranks: set[int] = field(default_factory=set)  # that are here
    lowest: float = math.inf  # of those


@dataclass(eq=False)
class _Entry:
    kept: Kept
    fd: int | None
    run: int
    place: _Place | None = None
    released: set[int] = field(default_factory=set)  # by these ranks of that run
    users: set[int] = field(default_factory=set)  # feeds that have asked for it, and not released it

    @property
    def size(self) -> int:
        return self.kept.summary.size + _ENTRY_BYTES


class WindowStore:
    """`run` gives a task to executors, `tell` reports to a feed, and `dropped` tells executors of a key."""

    def __init__(
        self,
        memory: int,
        run: Callable[[Task], None],
        tell: Callable[[int, Report], None],
        dropped: Callable[[bytes], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.size = 0
        self.leases: dict[int, Lease] = {}  # by feed
        self._memory = memory
        self._limit = 0
        self._most_entries = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, _MOST_ENTRIES)
        self._run, self._tell, self._dropped, self._clock = run, tell, dropped, clock
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # the one used last comes last
        self._making: dict[bytes, list[Task]] = {}  # the task that does, and those that wait for it
        self._running: dict[tuple[int, int], list[bytes]] = {}  # by feed and task: the keys that it needs
        self._made: dict[_Place, _Entry] = {}
        self._runs: dict[int, _Run] = {}
        self._squeezed_out: OrderedDict[bytes, None] = OrderedDict()
        self._warned: set[int] = set()
        self._sweep_at = 0.0

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def submit(self, task: Task) -> None:
        order = task.order
        assert isinstance(order, Chore | Items)
        self.leases[task.feed] = order.lease
        self._count(order.lease)
        for key in order.lease.released:
            self._release(task.feed, key)
        if self._clock() >= self._sweep_at:
            self._sweep()
        self._admit(task)

    def descriptors(self, task: Task) -> Iterator[tuple[bytes, int]]:
        """Of the windows that it needs and the store has. They stay the store's."""
        for key in self._running.get((task.feed, task.id), ()):
            if (entry := self._entries.get(key)) and entry.fd is not None:
                yield key, entry.fd

    def keep(self, task: Task, kept: Kept, fd: int | None) -> None:
        """Takes over `fd`."""
        if kept.key in self._entries or task.feed not in self.leases:
            if fd is not None:
                os.close(fd)
            return
        entry = self._entries[kept.key] = _Entry(kept, fd, self.leases[task.feed].run)
        if kept.key in self._running.get((task.feed, task.id), ()):
            entry.users.add(task.feed)
        self.size += entry.size
        self._drop(kept.replaces)
        order = task.order
        window = order.window if isinstance(order, Chore) and order.verb is not Verb.COUNT else None
        if window and window.key == kept.key:
            entry.place = _place_of(entry.run, window, window.at)
            self._made[entry.place] = entry

    def ended(self, feed: int, task: int, result: Result | None = None) -> None:
        """Call it after `keep`, with each result of a task that was submitted."""
        waiting = []
        for key in self._running.pop((feed, task), ()):
            if (tasks := self._making.get(key)) and (tasks[0].feed, tasks[0].id) == (feed, task):
                waiting += self._making.pop(key)[1:]
        for each in waiting:
            if isinstance(result, Done) and isinstance(each.order, Chore) and each.order.verb is Verb.LIST:
                self._tell(each.feed, replace(result, task=each.id, seconds=0.0))
            elif each.feed in self.leases:
                self._admit(each)
        self._make_room()

    def cancel(self, feed: int) -> None:
        for task in self._take_waiting(feed):
            self._tell(feed, Returned(task.id))

    def leave(self, feed: int) -> None:
        if self.leases.pop(feed, None) is None:
            return
        self._take_waiting(feed)
        self._warned.discard(feed)
        self._limit = 0
        for run in self._runs.values():
            run.ranks, run.lowest = set(), math.inf
        for lease in self.leases.values():
            self._count(lease)
        self._runs = {number: run for number, run in self._runs.items() if run.ranks}
        for _, task in [each for each in self._running if each[0] == feed]:
            self.ended(feed, task)
        for entry in self._entries.values():
            entry.users.discard(feed)
        self._sweep()

    def _count(self, lease: Lease) -> None:
        if lease.run not in self._runs:
            self._runs[lease.run] = _Run(self._clock(), lease.world)
        run = self._runs[lease.run]
        run.ranks.add(lease.rank)
        run.lowest = min(run.lowest, lease.rank)
        self._limit = min(self._memory, max(self._limit, lease.memory))

    def _admit(self, task: Task) -> None:
        order = task.order
        needed = keys = _keys_of(task)
        if isinstance(order, Chore) and order.window and not order.crash:
            # What has been made tells all that reading it did, and so is worth waiting for.
            window, reads = order.window, order.verb is Verb.READ
            keys = [window.key] + [window.raw_key] * (reads and window.key not in self._making)
            if entry := next(filter(None, map(self._entries.get, keys)), None):
                self._use(task.feed, entry)
                kept = entry.kept
                finding = kept.summary if order.verb is Verb.COUNT else self._known(order, window, kept)
                self._tell(task.feed, Done(task.id, finding=finding, forgiven=kept.forgiven))
                return
        missing = [key for key in keys if key not in self._entries]
        if awaited := next((key for key in missing if key in self._making), None):
            self._making[awaited].append(task)
            return
        for key in needed:
            if entry := self._entries.get(key):
                self._use(task.feed, entry)
            elif key in missing:
                self._making[key] = [task]
                self._warn_if_squeezed_out(task.feed, key)
        self._running[task.feed, task.id] = needed
        self._run(task)

    def _known(self, chore: Chore, window: Window, kept: Kept) -> Known:
        """The later windows are of the rank's own run, so they stay until it has released them."""
        lease, summaries = chore.lease, {kept.key: kept.summary}
        while chore.verb is Verb.READ and kept.summary.following is not None and len(summaries) < _MOST_KNOWN:
            entry = self._made.get(_place_of(lease.run, window, kept.summary.following))
            if entry is None or entry.kept.forgiven or lease.rank in entry.released:
                break
            kept = entry.kept
            summaries[kept.key] = kept.summary
        return Known(summaries, led=self._runs[lease.run].lowest < lease.rank)

    def _take_waiting(self, feed: int) -> list[Task]:
        taken = []
        for tasks in self._making.values():
            taken += [task for task in tasks[1:] if task.feed == feed]
            tasks[1:] = [task for task in tasks[1:] if task.feed != feed]
        return taken

    def _use(self, feed: int, entry: _Entry) -> None:
        entry.users.add(feed)
        self._entries.move_to_end(entry.kept.key)

    def _release(self, feed: int, key: bytes) -> None:
        if entry := self._entries.get(key):
            entry.users.discard(feed)
            if self.leases[feed].run == entry.run:
                entry.released.add(self.leases[feed].rank)
            if self._is_spent(entry):
                self._drop(key)

    def _is_spent(self, entry: _Entry) -> bool:
        run = self._runs.get(entry.run)
        if entry.users or run is None:
            return not entry.users
        if not run.ranks <= entry.released:
            return False
        return len(entry.released) >= run.world or self._clock() - run.began > _LATE_RANK_SECONDS

    def _sweep(self) -> None:
        self._sweep_at = self._clock() + 1.0
        for key in [key for key, entry in self._entries.items() if not entry.users and self._is_spent(entry)]:
            self._drop(key)

    def _fits(self) -> bool:
        return self.size <= self._limit and len(self._entries) <= self._most_entries

    def _make_room(self) -> None:
        """First go those that nobody here waits for. Running tasks may exceed the limit: credit bounds
        them."""
        if self._fits():
            return
        needed = {key for keys in self._running.values() for key in keys}
        for key, entry in sorted(self._entries.items(), key=lambda each: bool(each[1].users)):
            if not self._fits() and key not in needed:
                self._drop(key)
                if entry.users:
                    self._squeezed_out[key] = None
        while len(self._squeezed_out) > _REMEMBERED:
            self._squeezed_out.popitem(last=False)

    def _warn_if_squeezed_out(self, feed: int, key: bytes) -> None:
        if key in self._squeezed_out and feed not in self._warned:
            self._warned.add(feed)
            by_count = len(self._entries) >= self._most_entries
            text = _TOO_MANY.format(self._most_entries) if by_count else _CRAMPED.format(self._limit >> 20)
            self._tell(feed, Notice(logging.WARNING, text))

    def _drop(self, key: bytes) -> None:
        if entry := self._entries.pop(key, None):
            self.size -= entry.size
            if entry.place and self._made.get(entry.place) is entry:
                del self._made[entry.place]
            if entry.fd is not None:
                os.close(entry.fd)
                self._dropped(key)


def _place_of(run: int, window: Window, at: Locator) -> _Place:
    return run, window.source, window.block.file.path, window.block.start, window.lap, at


def _keys_of(task: Task) -> list[bytes]:
    order = task.order
    if isinstance(order, Items):
        picked = {window for row, (window, _) in order.picks.items() if row not in order.given}
        return [] if task.parts is not None else list({order.windows[each].key for each in picked} - {b""})
    assert isinstance(order, Chore)
    if order.window is None:  # ranks that list the files at the same time share one listing
        return [b"listing %d" % order.lease.run] if order.lease.world > 1 else []
    return list(filter(None, [order.window.raw_key] + [order.window.key] * (order.verb is Verb.MAKE)))
