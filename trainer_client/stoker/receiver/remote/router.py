"""Which pod runs which task. A pure state machine: call an event method, then `route`.

A remote pod never touches the ring, so a task may run on several, and the first result counts. A direct pod
writes into the ring, so a task that it has runs nowhere else: it can only be abandoned, with its slots.
"""

import heapq
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from stoker_protocol.messages import Slot, Task
from stoker_protocol.orders import Read

# The oldest task goes to a second pod once it has taken this long, and this many times its expected time.
LATE_SECONDS = 1.0
LATE_FACTOR = 6
# And this many times what tasks have taken of late, with their wait behind other trainers'.
_TURNAROUND_FACTOR = 5
# How long a pod is passed over after another has beaten it to such a task.
BENCH_SECONDS = 10.0
# Work to queue on a pod behind what it is running, to cover the round trip.
_AHEAD_SECONDS = 0.02
_SLOW_SECONDS = 0.25
_MEAN_TASKS = 128


class Assignment(NamedTuple):
    pod: Hashable
    task: Task
    hold: bool
    held: tuple[tuple[int, int], ...]  # see wire.Run


class Abandoned(NamedTuple):
    task: int
    unsafe: bool  # something may yet write to its slots
    parts_lost: bool = False


@dataclass(eq=False)
class _Seat:
    pod: Hashable
    executors: int
    direct: bool
    owes: set[int] = field(default_factory=set)  # tasks, whether or not anyone still waits for them
    withheld: int = 0  # of its executors, while it is crowded
    quiet: bool = False
    draining: bool = False
    benched_until: float = 0.0


@dataclass(eq=False)
class _Entry:
    task: Task
    seats: list[_Seat] = field(default_factory=list)
    sent_at: float = 0.0
    queued: bool = False
    late: bool = False
    arriving_from: _Seat | None = None


@dataclass
class _Mean:
    seconds: float = 0.0
    count: int = 0

    def add(self, seconds: float) -> None:
        self.count = min(self.count + 1, _MEAN_TASKS)
        self.seconds += (seconds - self.seconds) / self.count


class Router:
    def __init__(self) -> None:
        self._seats: dict[Hashable, _Seat] = {}
        self._named: dict[str, _Seat] = {}  # as in Task.home
        self._entries: dict[int, _Entry] = {}  # the tasks that the scheduler waits for
        self._waiting: list[tuple[int, int]] = []
        self._by_age: list[tuple[int, int, int]] = []  # a heap, in which tasks linger after their end
        self._batch_seats: dict[int, _Seat] = {}  # of batches whose samples are held
        self._stream_seats: dict[int, _Seat] = {}
        self._held: dict[tuple[int, int], tuple[_Seat, int]] = {}  # by batch and slot: the pod and the task
        self._abandoned: list[Abandoned] = []
        self._depth = 1  # tasks for each executor
        self._turnaround = 0.0
        self._had = 0.0  # executors' seconds, in results that counted
        self._making, self._collating = _Mean(), _Mean()
        self._newest = -1  # of the tasks that have been sent

    def add(self, pod: Hashable, executors: int, *, direct: bool) -> None:
        self._seats[pod] = self._named[str(pod)] = _Seat(pod, executors, direct)

    def remove(self, pod: Hashable) -> list[Task]:
        """Returns the tasks that it took with it."""
        seat = self._seats.pop(pod, None)
        if seat is None:
            return []
        self._named.pop(str(pod), None)
        seat.quiet = True
        entries = [entry for entry in self._entries.values() if seat in entry.seats]
        for entry in entries:
            if seat.direct:
                self._abandon(entry, unsafe=True)
            else:
                self._leave(entry, seat)
        return [entry.task for entry in entries]

    def set_quiet(self, pod: Hashable, quiet: bool) -> None:
        seat = self._seats.get(pod)
        if seat and seat.quiet != quiet:
            seat.quiet = quiet
            for entry in self._entries.values() if quiet else ():
                if seat in entry.seats:
                    self._queue(entry)

    def set_draining(self, pod: Hashable, draining: bool) -> None:
        if pod in self._seats:
            self._seats[pod].draining = draining

    @property
    def transferring(self) -> bool:
        return any(entry.arriving_from for entry in self._entries.values())

    def tasks(self) -> list[int]:
        return list(self._entries)

    def withdraw(self, task: int) -> bool:
        """Takes back a task that no pod has."""
        return task in self._entries and not self._entries[task].seats and bool(self._entries.pop(task))

    def capacity(self) -> tuple[int, int]:
        """The executors of all pods that take tasks, and of the largest."""
        sizes = [seat.executors for seat in self._seats.values() if not seat.quiet and not seat.draining]
        return sum(sizes), max(sizes, default=0)

    def owes(self, pod: Hashable) -> bool:
        seat = self._seats.get(pod)
        return seat is not None and any(seat in entry.seats for entry in self._entries.values())

    def oldest(self) -> tuple[Task, Hashable | None, float] | None:
        """The oldest task, a pod that has it, and since when."""
        entry = self._oldest()
        return (entry.task, entry.seats[-1].pod if entry.seats else None, entry.sent_at) if entry else None

    def submit(self, task: Task) -> None:
        if task.seconds is not None:
            ahead = min(2 + int(_AHEAD_SECONDS / (task.seconds + 1e-6)), 32)
            self._depth = 1 if task.seconds > _SLOW_SECONDS else ahead
        self._entries[task.id] = _Entry(task)
        heapq.heappush(self._by_age, (task.number, task.first, task.id))
        self._queue(self._entries[task.id])

    def cancel(self) -> list[int]:
        """The tasks that are given back at once: all but those that may be writing to the ring."""
        ids = [task for task, entry in self._entries.items() if not any(seat.direct for seat in entry.seats)]
        for task in ids:
            del self._entries[task]
        return ids

    def forget(self, before: int) -> set[Hashable]:
        """Batches before this number are gone. Returns the pods that may hold samples of them."""
        if not self._batch_seats:
            return set()
        pods = {self._batch_seats.pop(number).pod for number in list(self._batch_seats) if number < before}
        pods.update(self._held.pop(key)[0].pod for key in list(self._held) if key[0] < before)
        return pods & self._seats.keys()

    def answered(self, pod: Hashable, task: int) -> Task | None:
        """The pod's result is here, or on its way. None if nobody waits for it, so it must not be read."""
        seat, entry = self._seats.get(pod), self._entries.get(task)
        if seat is None:
            return None
        seat.owes.discard(task)
        if entry is None or seat not in entry.seats:
            return None
        if entry.arriving_from not in (None, seat):
            entry.seats.remove(entry.arriving_from)  # its transfer is dropped from here on
        entry.arriving_from = seat
        return entry.task

    def may_write(self, pod: Hashable, task: int) -> bool:
        """Whether this pod's result is still the one that goes into the task's slots."""
        entry = self._entries.get(task)
        return bool(entry and entry.arriving_from and entry.arriving_from is self._seats.get(pod))

    def spoil(self, task: int) -> None:
        """A transfer that is no longer wanted may yet write to the task's slots, so nobody else may."""
        if entry := self._entries.get(task):
            self._abandon(entry, unsafe=False)  # the transfer has pinned them

    def finished(self, task: int, now: float, *, held: bool = False, seconds: float = 0.0) -> None:
        """`seconds` is what its executor took."""
        entry = self._entries.pop(task)
        seat = entry.arriving_from
        assert seat is not None
        if held and entry.task.spare:
            self._held[entry.task.number, entry.task.spare.offset] = seat, task
        self._had += seconds
        if seconds:
            self._mean_for(entry.task).add(seconds)
        if len(entry.seats) == 1:
            self._turnaround += (now - entry.sent_at - self._turnaround) / 16
            waited = now - entry.sent_at - seconds
            # Where slow tasks wait for longer than they run, more of them would only wait longer.
            crowded = self._depth == 1 and waited > self._making.seconds > 0
            seat.withheld = max(0, min(seat.withheld + (1 if crowded else -1), seat.executors - 1))
        if entry.late and entry.seats[0] is not seat:
            entry.seats[0].benched_until = now + BENCH_SECONDS

    def failed(self, pod: Hashable, task: int, *, retry: bool) -> bool:
        """The pod returned or lost the task. True if that is for the scheduler to hear: no other pod has
        it, and it is not to be retried here."""
        seat, entry = self._seats.get(pod), self._entries.get(task)
        if seat:
            seat.owes.discard(task)
        if seat is None or entry is None or seat not in entry.seats:
            return False
        if retry and self._held_for(entry.task):  # the pod lets go of samples once it has collated them
            self._abandon(entry, unsafe=False, parts_lost=True)
            return False
        if retry or len(entry.seats) > 1:
            self._leave(entry, seat)
            return False
        del self._entries[task]
        return True

    def route(self, now: float) -> tuple[list[Assignment], list[Abandoned]]:
        """Call it after any event, and now and then while tasks are out."""
        seats = [seat for seat in self._seats.values() if not seat.quiet and not seat.draining]
        seats = [seat for seat in seats if seat.benched_until <= now] or seats
        self._note_lateness(now, seats)
        assignments: list[Assignment] = []
        passed_over = []
        while self._waiting and seats:
            item = heapq.heappop(self._waiting)
            entry = self._entries.get(item[1])
            if entry is None or not entry.queued:
                continue
            if self._place(entry, seats, now, assignments):
                entry.queued = False
            else:
                passed_over.append(item)
                # Younger tasks may pass one that no pod may take, but not one that waits for room.
                if any(entry.task.id not in seat.owes for seat in seats):
                    break
        for item in passed_over:
            heapq.heappush(self._waiting, item)
        abandoned, self._abandoned = self._abandoned, []
        return assignments, abandoned

    def _place(self, entry: _Entry, seats: list[_Seat], now: float, out: list[Assignment]) -> bool:
        """False if it has to wait."""
        task = entry.task
        active = [seat for seat in entry.seats if not seat.quiet]
        if len(active) > entry.late:
            return True  # its pod has come back
        held = self._held_for(task)
        holders = {seat for seat, _ in held.values()}
        if any(seat.direct for seat in entry.seats):
            self._abandon(entry, unsafe=True)
        elif len(holders) > 1 or any(s.quiet or s.draining or task.id in s.owes for s in holders):
            self._abandon(entry, unsafe=False, parts_lost=True)
        elif seat := holders.pop() if holders else self._choose(entry, seats):
            # A copy for a late task leaves its samples nowhere but in the ring.
            hold = _has_large_loose_samples(task) and not seat.direct and not entry.seats
            if _has_large_loose_samples(task) and not entry.seats:
                self._batch_seats[task.number] = seat
            if isinstance(task.order, Read):
                self._stream_seats[task.order.stream] = seat
            if seat.direct:
                entry.seats, entry.arriving_from = [], None
            entry.seats.append(seat)
            entry.sent_at = now
            stamped = self._stamped(task, seats)
            seat.owes.add(task.id)
            out.append(Assignment(seat.pod, stamped, hold, tuple((key, held[key][1]) for key in held)))
        else:
            return False
        return True

    def _choose(self, entry: _Entry, seats: list[_Seat]) -> _Seat | None:
        task = entry.task
        home = self._named.get(task.home)
        if home and home in seats and task.id not in home.owes and home not in entry.seats:
            return home
        seats = [seat for seat in seats if task.id not in seat.owes and seat not in entry.seats]
        if isinstance(task.order, Read):
            if (home := self._stream_seats.get(task.order.stream)) in seats:
                return home
            homes = list(self._stream_seats.values())
            return min(seats, key=lambda seat: (homes.count(seat) + 1) / seat.executors, default=None)
        if task.parts is None and (home := self._batch_seats.get(task.number)) in seats:
            return home
        if not seats:
            return None
        loads = [(len(seat.owes) + seat.withheld) / seat.executors for seat in seats]
        least = min(loads)
        urgent = task.parts is not None or entry.late
        return seats[loads.index(least)] if urgent or least < self._depth else None

    def _stamped(self, task: Task, seats: list[_Seat]) -> Task:
        """A copy, a retry and a collate have nothing ahead of them, since their batch is overdue."""
        older = 0
        if task.id > self._newest and task.parts is None:
            self._newest, older = task.id, sum([len(seat.owes) for seat in seats])
        return replace(task, had=self._had, ahead=older * self._making.seconds)

    def _mean_for(self, task: Task) -> _Mean:
        return self._making if task.parts is None else self._collating

    def _held_for(self, task: Task) -> dict[int, tuple[_Seat, int]]:
        if task.parts is None:
            return {}
        offsets = [part.blob.offset for part in task.parts if isinstance(part.blob, Slot)]
        return {at: self._held[task.number, at] for at in offsets if (task.number, at) in self._held}

    def _note_lateness(self, now: float, seats: list[_Seat]) -> None:
        entry = self._oldest()
        if entry is None or len(seats) < 2 or entry.late or entry.arriving_from or len(entry.seats) != 1:
            return
        task = entry.task
        expected = task.seconds if task.seconds is not None else self._mean_for(task).seconds or None
        if expected is None or entry.seats[0].direct or isinstance(task.order, Read):
            return
        patience = max(LATE_SECONDS, LATE_FACTOR * expected, _TURNAROUND_FACTOR * self._turnaround)
        if now - entry.sent_at > patience and not self._held_for(task):
            entry.late = True
            self._queue(entry)

    def _oldest(self) -> _Entry | None:
        while self._by_age and self._by_age[0][2] not in self._entries:
            heapq.heappop(self._by_age)
        return self._entries[self._by_age[0][2]] if self._by_age else None

    def _queue(self, entry: _Entry) -> None:
        if not entry.queued:
            entry.queued = True
            heapq.heappush(self._waiting, (entry.task.number, entry.task.id))

    def _leave(self, entry: _Entry, seat: _Seat) -> None:
        entry.seats.remove(seat)
        entry.late = False
        if entry.arriving_from is seat:
            entry.arriving_from = None
        self._queue(entry)

    def _abandon(self, entry: _Entry, *, unsafe: bool, parts_lost: bool = False) -> None:
        del self._entries[entry.task.id]
        self._abandoned.append(Abandoned(entry.task.id, unsafe, parts_lost))


def _has_large_loose_samples(task: Task) -> bool:
    """Such a batch stays within one pod, or its samples would cross the network three times."""
    split = task.stop - task.first < task.order.rows and not task.rows
    return split and task.layout is None and task.spare is not None and task.parts is None
