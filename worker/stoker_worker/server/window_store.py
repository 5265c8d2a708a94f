"""Keeps one job's windows for its executors, and sees to it that each is read and made once.

A window is a `memfd`, so dropping one never harms an executor that has it. Nor does anything depend on the
store: a task that finds a window missing makes it again. It only waits if another task is doing that.
"""

import logging
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from stoker_protocol.messages.local import Kept
from stoker_protocol.messages.tasks import Done, Notice, Report, Returned, Task
from stoker_protocol.messages.windows import Chore, Items, Lease, Verb

# A run's first windows stay this long for ranks that have not come yet.
_LATE_RANK_SECONDS = 30.0
_ENTRY_BYTES = 16 << 10  # counted for each window, beside its own: it takes a descriptor too
_REMEMBERED = 4096
_CRAMPED = (
    "its windows do not fit into {:,} MiB, so they are dropped and made again, which is very slow. Raise the "
    "loader's `memory` and a worker's --memory, or make windows smaller with .windows()"
)


@dataclass(eq=False)
class _Entry:
    kept: Kept
    fd: int | None
    run: int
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
    ) -> None:
        self.size = 0
        self.leases: dict[int, Lease] = {}  # by feed
        self._memory = memory
        self._run, self._tell, self._dropped = run, tell, dropped
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # the one used last comes last
        self._making: dict[bytes, list[Task]] = {}  # the task that does, and those that wait for it
        self._running: dict[tuple[int, int], list[bytes]] = {}  # by feed and task: the keys that it needs
        self._began: dict[int, float] = {}  # by run
        self._squeezed_out: OrderedDict[bytes, None] = OrderedDict()
        self._warned: set[int] = set()
        self._sweep_at = 0.0

    def submit(self, task: Task) -> None:
        order = task.order
        assert isinstance(order, Chore | Items)
        self.leases[task.feed] = order.lease
        self._began.setdefault(order.lease.run, time.monotonic())
        for key in order.lease.released:
            self._release(task.feed, key)
        if time.monotonic() >= self._sweep_at:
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
        entry = self._entries[kept.key] = _Entry(kept, fd, self.leases[task.feed].run, users={task.feed})
        self.size += entry.size
        self._drop(kept.replaces)

    def ended(self, feed: int, task: int) -> None:
        """Call it after `keep`, with each result of a task that was submitted."""
        waiting = []
        for key in self._running.pop((feed, task), ()):
            if (tasks := self._making.get(key)) and (tasks[0].feed, tasks[0].id) == (feed, task):
                waiting += self._making.pop(key)[1:]
        for each in waiting:
            if each.feed in self.leases:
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
        for _, task in [each for each in self._running if each[0] == feed]:
            self.ended(feed, task)
        runs = {lease.run for lease in self.leases.values()}
        self._began = {run: began for run, began in self._began.items() if run in runs}
        for entry in self._entries.values():
            entry.users.discard(feed)
        self._sweep()

    def _admit(self, task: Task) -> None:
        order = task.order
        needed = keys = _keys_of(task)
        if isinstance(order, Chore) and order.window and not order.crash:
            # What has been made tells all that reading it did.
            keys = [order.window.key] + [order.window.raw_key] * (order.verb is Verb.READ)
            if entry := next(filter(None, map(self._entries.get, keys)), None):
                self._use(task.feed, entry)
                self._tell(task.feed, Done(task.id, finding=entry.kept.summary, forgiven=entry.kept.forgiven))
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
        leases = [lease for lease in self.leases.values() if lease.run == entry.run]
        if entry.users or any(lease.rank not in entry.released for lease in leases):
            return False
        all_came = not leases or len(entry.released) >= leases[0].world
        return all_came or time.monotonic() - self._began[entry.run] > _LATE_RANK_SECONDS

    def _sweep(self) -> None:
        self._sweep_at = time.monotonic() + 1.0
        for key in [key for key, entry in self._entries.items() if not entry.users and self._is_spent(entry)]:
            self._drop(key)

    @property
    def _limit(self) -> int:
        return min(self._memory, max([lease.memory for lease in self.leases.values()], default=0))

    def _make_room(self) -> None:
        """First go those that nobody here waits for. Running tasks may exceed the limit: credit bounds
        them."""
        if self.size <= (limit := self._limit):
            return
        needed = {key for keys in self._running.values() for key in keys}
        for key, entry in sorted(self._entries.items(), key=lambda each: bool(each[1].users)):
            if self.size > limit and key not in needed:
                self._drop(key)
                if entry.users:
                    self._squeezed_out[key] = None
        while len(self._squeezed_out) > _REMEMBERED:
            self._squeezed_out.popitem(last=False)

    def _warn_if_squeezed_out(self, feed: int, key: bytes) -> None:
        if key in self._squeezed_out and feed not in self._warned:
            self._warned.add(feed)
            self._tell(feed, Notice(logging.WARNING, _CRAMPED.format(self._limit >> 20)))

    def _drop(self, key: bytes) -> None:
        if entry := self._entries.pop(key, None):
            self.size -= entry.size
            if entry.fd is not None:
                os.close(entry.fd)
                self._dropped(key)


def _keys_of(task: Task) -> list[bytes]:
    order = task.order
    if isinstance(order, Items):
        picked = {window for row, (window, _) in order.picks.items() if row not in order.given}
        return [] if task.parts is not None else list({order.windows[each].key for each in picked} - {b""})
    assert isinstance(order, Chore)
    if order.window is None:
        return []
    return list(filter(None, [order.window.raw_key] + [order.window.key] * (order.verb is Verb.MAKE)))
