"""Computes equal tasks of one job's feeds once, and keeps the latest results for those that come later.

A task runs in the name of the first feed that asked, but in a ring of the server's own: a trainer's may lose
its pages at any moment. Each feed then gets a copy. No step depends on a trainer, so none waits for another.
"""

import logging
import os
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import xxhash
from msgspec import msgpack
from msgspec.structs import replace

from stoker_protocol.messages.tasks import (
    Broken,
    Done,
    Fault,
    Form,
    Lost,
    Notice,
    Report,
    Returned,
    Reuse,
    Slot,
    Task,
)
from stoker_protocol.ring import memfd
from stoker_protocol.ring.allocator import slot_size
from stoker_protocol.ring.file import RingFile
from stoker_protocol.ring.memfd import RingView, write_at
from stoker_protocol.system import machine
from stoker_protocol.system.loop import Loop

_DEFAULT_BYTES = 1 << 30
_RESULT_BYTES = 4096  # counted for each result, beside its slots and its inline blob
# By then the task of a closed feed has ended, or has been killed.
_ORPHAN_SECONDS = 10.0


class TaskServer(Protocol):
    """The server. A member `feed` computes through a feed of its own there, which is `~feed`."""

    def submit(self, task: Task) -> None: ...
    def cancel(self, feed: int) -> None: ...
    def close_feed(self, feed: int) -> None: ...


class Sharer(NamedTuple):
    ring: int  # a descriptor, which stays the caller's
    timeout: float | None
    report: Callable[[Report, list[int]], None]


@dataclass(eq=False)
class _Flight:
    key: bytes
    own: Task  # as it runs
    waiting: list[Task] = field(default_factory=list)  # the first is the one in whose name it runs


class _Result(NamedTuple):
    done: Done
    rows: Slot | None


class SharedTasks:
    """`memory` is what all of the server's jobs may take."""

    def __init__(self, loop: Loop, server: TaskServer, memory: int) -> None:
        asked = os.environ.get("STOKER_SHARE_MEMORY", "")
        self.members: dict[int, Sharer] = {}
        self.view = RingView(memfd.create("shared-tasks", memfd.FIRST_REGION))
        self._loop = loop
        self._server = server
        self._misconfigured = bool(asked) and not asked.isdecimal()
        self._limit = int(asked) if asked.isdecimal() else min(_DEFAULT_BYTES, memory // 8)
        self._limit = min(self._limit, machine.largest_ring())
        self._file = RingFile(self.view.fd, self._limit)
        self._asked: list[Task] = []
        self._flights: dict[bytes, _Flight] = {}
        self._running: dict[tuple[int, int], _Flight] = {}  # by feed and task
        self._results: OrderedDict[bytes, _Result] = OrderedDict()
        self._inline = 0

    @property
    def size(self) -> int:
        return memfd.used_bytes(self.view.fd, self._file.allocator.end) + self._inline

    def join(self, feed: int, member: Sharer) -> None:
        self.members[feed] = member
        if self._misconfigured:
            member.report(Notice(logging.WARNING, "STOKER_SHARE_MEMORY is ignored: it is not in bytes"), [])

    def leave(self, feed: int) -> None:
        """With the last member, it is closed."""
        del self.members[feed]
        self.cancel(feed)
        self._server.close_feed(~feed)
        for flight in [flight for (leader, _), flight in self._running.items() if leader == ~feed]:
            self._ask(self._land(flight)[1:])
            self._set_aside_later(flight.own)
        if not self.members:
            self._results.clear()
            self.view.close()

    def submit(self, task: Task) -> None:
        self._ask([task])

    def cancel(self, feed: int) -> None:
        """What runs in its name goes on."""
        returned = [task for task in self._asked if task.feed == feed]
        self._asked = [task for task in self._asked if task.feed != feed]
        for flight in self._flights.values():
            returned += [task for task in flight.waiting[1:] if task.feed == feed]
            flight.waiting[1:] = [task for task in flight.waiting[1:] if task.feed != feed]
        for task in returned:
            self._tell(task, Returned(task.id))
        self._server.cancel(~feed)

    def waiting_for(self, own: Task, feed: int) -> Task | None:
        """The feed's task that a running one stands for."""
        flight = self._running.get((own.feed, own.id))
        return next((task for task in flight.waiting if task.feed == feed), None) if flight else None

    def ended(self, feed: int, report: Report, fds: list[int]) -> None:
        """Where the reports of `~feed` go."""
        if not isinstance(report, Done | Lost | Returned):
            return
        flight = self._running[~feed, report.task]
        first, *others = self._land(flight)
        if isinstance(report, Done) and report.fault is None:
            result = self._keep(flight, report, fds)
            if self._file.overflow:
                for task in first, *others:
                    self._tell(task, Broken(self._file.overflow))
                return
            self._give(first, result, replace(report.reuse or Reuse(), unshared=report.count))
            for task in others:
                self._give(task, result, Reuse(shared=report.count))
            self._make_room(0)
            return
        self._free(flight.own.slot, flight.own.spare)
        self._tell(first, report)
        if isinstance(report, Lost):  # so that all count the same crashes
            for task in others:
                self._tell(task, replace(report, task=task.id))
        else:  # an error may not come again
            self._ask(others)

    def _ask(self, tasks: list[Task]) -> None:
        self._asked += tasks
        self._loop.soon(self._answer)

    def _answer(self) -> None:
        tasks, self._asked = self._asked, []
        for task in tasks:
            if member := self.members.get(task.feed):
                what = task.recipe, task.order, task.rows or (task.first, task.stop), task.layout
                key = xxhash.xxh3_128_digest(msgpack.encode((what, member.timeout)))
                if result := self._results.get(key):
                    self._give(task, result, Reuse(shared=result.done.count))
                elif flight := self._flights.get(key):
                    flight.waiting.append(task)
                else:
                    self._start(key, task)

    def _start(self, key: bytes, task: Task) -> None:
        own = replace(task, feed=~task.feed, share=False, compact=True)
        own.slot = self._allocate(task.layout.size(task.stop - task.first)) if task.layout else None
        own.spare = task.spare and self._allocate(task.spare.size)
        self._flights[key] = self._running[own.feed, own.id] = _Flight(key, own, [task])
        if self._file.overflow:
            self._tell(task, Broken(self._file.overflow))
        else:
            self._server.submit(own)

    def _land(self, flight: _Flight) -> list[Task]:
        del self._flights[flight.key], self._running[flight.own.feed, flight.own.id]
        return flight.waiting

    def _keep(self, flight: _Flight, done: Done, fds: list[int]) -> _Result:
        own = flight.own
        result = _Result(done, own.slot if done.form is Form.ROWS else None)
        self._free(None if result.rows else own.slot, None if isinstance(done.blob, Slot) else own.spare)
        if fds:
            done.blob = self._allocate(done.size)
            self._file.move_in(fds[0], done.size, done.blob)
        self._results[flight.key] = result
        self._inline += _inline_bytes(done)
        return result

    def _give(self, task: Task, result: _Result, reuse: Reuse) -> None:
        member = self.members.get(task.feed)
        if member is None:
            return
        done = replace(result.done, task=task.id, reuse=reuse)
        fds: list[int] = []
        try:
            if result.rows and task.layout and task.slot:
                rows, end = self.view.view(result.rows), task.layout.offsets(task.stop - task.first)[-1]
                for own, place, size in [(0, 0, end)] if task.compact else task.stretches(task.layout):
                    write_at(member.ring, rows[own : own + size], task.slot.offset + place)
            if isinstance(done.blob, Slot):
                blob = self.view.view(done.blob)[: done.size]
                done.blob = task.spare if task.spare and task.spare.size >= done.size else None
                if done.blob is None:
                    fds.append(memfd.create("spill", done.size))
                write_at(fds[0] if fds else member.ring, blob, done.blob.offset if done.blob else 0)
        except OSError as error:
            while fds:
                os.close(fds.pop())
            fault = Fault(f"could not be copied to its loader: {error}", row=task.row_at(task.first))
            done = Done(task.id, fault=fault)
        member.report(done, fds)

    def _tell(self, task: Task, report: Report) -> None:
        if member := self.members.get(task.feed):
            member.report(report, [])

    def _allocate(self, size: int) -> Slot:
        self._make_room(slot_size(size))
        slot = self._file.allocator.allocate(size)
        self._file.fit()
        return slot

    def _make_room(self, size: int) -> None:
        """Running tasks may exceed the limit: their trainers' credit bounds those."""
        while self._results and self._file.allocator.used + self._inline + size > self._limit:
            done, rows = self._results.popitem(last=False)[1]
            self._inline -= _inline_bytes(done)
            self._free(rows, done.blob if isinstance(done.blob, Slot) else None)

    def _free(self, *slots: Slot | None) -> None:
        for slot in filter(None, slots):
            self._file.allocator.free(slot)
        self._file.fit()

    def _set_aside_later(self, orphan: Task) -> None:
        def set_aside() -> None:
            if self.members:
                for slot in filter(None, (orphan.slot, orphan.spare)):
                    self._file.allocator.set_aside(slot)
                self._file.fit()

        self._loop.later(_ORPHAN_SECONDS, set_aside)


def _inline_bytes(done: Done) -> int:
    return _RESULT_BYTES + (len(done.blob) if isinstance(done.blob, bytes) else 0)
