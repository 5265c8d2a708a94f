"""Which worker runs which task. A pure state machine: call an event method, then `route`.

A remote worker never touches the ring, so a task may run on several, and the first result counts. A direct
worker writes into the ring, so a task that it has runs nowhere else: it can only be abandoned, with its
slots.
"""

import heapq
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from stoker.receiver.scheduling.credit import Distance
from stoker.receiver.scheduling.homes import Homes, block_name
from stoker_protocol.messages.orders import Read
from stoker_protocol.messages.tasks import Slot, Task
from stoker_protocol.messages.windows import Chore, Items, Window

# The oldest task goes to a second worker once it has taken this long, and this many times its expected time.
LATE_SECONDS = 1.0
LATE_FACTOR = 6
# And this many times what tasks have taken of late, with their wait behind other trainers'.
_TURNAROUND_FACTOR = 5
# How long a worker is passed over after another has beaten it to such a task.
BENCH_SECONDS = 10.0
# No task is queued behind one that takes longer than this, unless the worker is far away.
_SLOW_SECONDS = 0.25
_MEAN_TASKS = 128


class Assignment(NamedTuple):
    handle: Hashable
    task: Task
    hold: bool
    held: tuple[tuple[int, int], ...]  # see wire.Run


class Abandoned(NamedTuple):
    task: int
    unsafe: bool  # something may yet write to its slots
    parts_lost: bool = False


@dataclass(eq=False)
class _Worker:
    handle: Hashable
    executors: int
    direct: bool
    home: str
    owes: set[int] = field(default_factory=set)  # tasks, whether or not anyone still waits for them
    withheld: int = 0  # of its executors, while it is crowded
    quiet: bool = False
    draining: bool = False
    benched_until: float = 0.0


@dataclass(eq=False)
class _Entry:
    task: Task
    workers: list[_Worker] = field(default_factory=list)
    sent_at: float = 0.0
    queued: bool = False
    late: bool = False
    arriving_from: _Worker | None = None


@dataclass
class _Mean:
    seconds: float = 0.0
    count: int = 0

    def add(self, seconds: float) -> None:
        self.count = min(self.count + 1, _MEAN_TASKS)
        self.seconds += (seconds - self.seconds) / self.count


class Router:
    def __init__(self) -> None:
        self.distance = Distance()
        self._workers: dict[Hashable, _Worker] = {}
        self._named: dict[str, _Worker] = {}  # as in Task.home
        self._stand_ins = Homes()
        self._entries: dict[int, _Entry] = {}  # the tasks that the scheduler waits for
        self._waiting: list[tuple[int, int]] = []
        self._by_age: list[tuple[int, int, int]] = []  # a heap, in which tasks linger after their end
        self._batch_workers: dict[int, _Worker] = {}  # of batches whose samples are held
        self._stream_workers: dict[int, _Worker] = {}
        self._held: dict[
            tuple[int, int], tuple[_Worker, int]
        ] = {}  # by batch and slot: the worker and the task
        self._abandoned: list[Abandoned] = []
        self._depth = 1  # tasks for each executor
        self._turnaround = 0.0
        self._had = 0.0  # executors' seconds, in results that counted
        self._making, self._collating, self._chores = _Mean(), _Mean(), _Mean()
        self._newest = -1  # of the tasks that have been sent

    def add(self, handle: Hashable, executors: int, *, direct: bool, home: str = "") -> None:
        """`handle` is the caller's object for the worker, and `home` its name in Task.home."""
        self._workers[handle] = self._named[home] = _Worker(handle, executors, direct, home)

    def remove(self, handle: Hashable) -> list[Task]:
        """Returns the tasks that it took with it."""
        worker = self._workers.pop(handle, None)
        if worker is None:
            return []
        self._named.pop(worker.home, None)
        worker.quiet = True
        entries = [entry for entry in self._entries.values() if worker in entry.workers]
        for entry in entries:
            if worker.direct:
                self._abandon(entry, unsafe=True)
            else:
                self._leave(entry, worker)
        return [entry.task for entry in entries]

    def set_quiet(self, handle: Hashable, quiet: bool) -> None:
        worker = self._workers.get(handle)
        if worker and worker.quiet != quiet:
            worker.quiet = quiet
            for entry in self._entries.values() if quiet else ():
                if worker in entry.workers:
                    self._queue(entry)

    def set_draining(self, handle: Hashable, draining: bool) -> None:
        if handle in self._workers:
            self._workers[handle].draining = draining

    @property
    def transferring(self) -> bool:
        return any(entry.arriving_from for entry in self._entries.values())

    def tasks(self) -> list[int]:
        return list(self._entries)

    def withdraw(self, task: int) -> bool:
        """Takes back a task that no worker has."""
        return task in self._entries and not self._entries[task].workers and bool(self._entries.pop(task))

    def capacity(self) -> tuple[int, int]:
        """The executors of all workers that take tasks, and of the largest."""
        sizes = [
            worker.executors for worker in self._workers.values() if not worker.quiet and not worker.draining
        ]
        return sum(sizes), max(sizes, default=0)

    def serves(self, home: str) -> bool:
        return home in self._named

    def owes(self, handle: Hashable) -> bool:
        worker = self._workers.get(handle)
        return worker is not None and any(worker in entry.workers for entry in self._entries.values())

    def oldest(self) -> tuple[Task, Hashable | None, float] | None:
        """The oldest task, a worker that has it, and since when."""
        entry = self._oldest()
        return (
            (entry.task, entry.workers[-1].handle if entry.workers else None, entry.sent_at)
            if entry
            else None
        )

    def submit(self, task: Task) -> None:
        if task.seconds is not None:
            slow = task.seconds > _SLOW_SECONDS and not self.distance.matters(task.seconds)
            self._depth = (1 if slow else self.distance.depth(task.seconds)) + task.overlap
        self._entries[task.id] = _Entry(task)
        heapq.heappush(self._by_age, (task.number, task.first, task.id))
        self._queue(self._entries[task.id])

    def cancel(self) -> list[int]:
        """The tasks that are given back at once: all but those that may be writing to the ring."""
        ids = [
            task
            for task, entry in self._entries.items()
            if not any(worker.direct for worker in entry.workers)
        ]
        for task in ids:
            del self._entries[task]
        return ids

    def forget(self, before: int) -> set[Hashable]:
        """Batches before this number are gone. Returns the workers that may hold samples of them."""
        if not self._batch_workers:
            return set()
        handles = {
            self._batch_workers.pop(number).handle for number in list(self._batch_workers) if number < before
        }
        handles.update(self._held.pop(key)[0].handle for key in list(self._held) if key[0] < before)
        return handles & self._workers.keys()

    def answered(self, handle: Hashable, task: int) -> Task | None:
        """The worker's result is here, or on its way. None if nobody waits for it, so it must not be read."""
        worker, entry = self._workers.get(handle), self._entries.get(task)
        if worker is None:
            return None
        worker.owes.discard(task)
        if entry is None or worker not in entry.workers:
            return None
        if entry.arriving_from not in (None, worker):
            entry.workers.remove(entry.arriving_from)  # its transfer is dropped from here on
        entry.arriving_from = worker
        return entry.task

    def may_write(self, handle: Hashable, task: int) -> bool:
        """Whether this worker's result is still the one that goes into the task's slots."""
        entry = self._entries.get(task)
        return bool(entry and entry.arriving_from and entry.arriving_from is self._workers.get(handle))

    def spoil(self, task: int) -> None:
        """A transfer that is no longer wanted may yet write to the task's slots, so nobody else may."""
        if entry := self._entries.get(task):
            self._abandon(entry, unsafe=False)  # the transfer holds them

    def finished(self, task: int, now: float, *, held: bool = False, seconds: float = 0.0) -> None:
        """`seconds` is what its executor took."""
        entry = self._entries.pop(task)
        worker = entry.arriving_from
        assert worker is not None
        if held and entry.task.spare:
            self._held[entry.task.number, entry.task.spare.offset] = worker, task
        # A window serves all ranks. Charged to the first that asked, it would hold up that one's batches.
        shared = isinstance(entry.task.order, Chore) and entry.task.order.lease.world > 1
        self._had += 0.0 if shared else seconds
        if seconds:
            self._mean_for(entry.task).add(seconds)
        if len(entry.workers) == 1:
            self._turnaround += (now - entry.sent_at - self._turnaround) / 16
            waited = now - entry.sent_at - seconds
            # Where slow tasks wait for longer than they run, more of them would only wait longer.
            crowded = self._depth == 1 and waited > self._making.seconds > 0
            worker.withheld = max(0, min(worker.withheld + (1 if crowded else -1), worker.executors - 1))
        if entry.late and entry.workers[0] is not worker:
            entry.workers[0].benched_until = now + BENCH_SECONDS

    def failed(self, handle: Hashable, task: int, *, retry: bool) -> bool:
        """The worker returned or lost the task. True if that is for the scheduler to hear: no other worker
        has it, and it is not to be retried here."""
        worker, entry = self._workers.get(handle), self._entries.get(task)
        if worker:
            worker.owes.discard(task)
        if worker is None or entry is None or worker not in entry.workers:
            return False
        if retry and self._held_for(entry.task):  # the worker lets go of samples once it has collated them
            self._abandon(entry, unsafe=False, parts_lost=True)
            return False
        if retry or len(entry.workers) > 1:
            self._leave(entry, worker)
            return False
        del self._entries[task]
        return True

    def route(self, now: float) -> tuple[list[Assignment], list[Abandoned]]:
        """Call it after any event, and now and then while tasks are out."""
        workers = [worker for worker in self._workers.values() if not worker.quiet and not worker.draining]
        workers = [worker for worker in workers if worker.benched_until <= now] or workers
        self._note_lateness(now, workers)
        assignments: list[Assignment] = []
        passed_over = []
        while self._waiting and workers:
            item = heapq.heappop(self._waiting)
            entry = self._entries.get(item[1])
            if entry is None or not entry.queued:
                continue
            if self._place(entry, workers, now, assignments):
                entry.queued = False
            else:
                passed_over.append(item)
                # Younger tasks may pass one that no worker may take, but not one that waits for room.
                if any(entry.task.id not in worker.owes for worker in workers):
                    break
        for item in passed_over:
            heapq.heappush(self._waiting, item)
        abandoned, self._abandoned = self._abandoned, []
        return assignments, abandoned

    def _place(self, entry: _Entry, workers: list[_Worker], now: float, out: list[Assignment]) -> bool:
        """False if it has to wait."""
        task = entry.task
        active = [worker for worker in entry.workers if not worker.quiet]
        if len(active) > entry.late:
            return True  # its worker has come back
        held = self._held_for(task)
        holders = {worker for worker, _ in held.values()}
        if any(worker.direct for worker in entry.workers):
            self._abandon(entry, unsafe=True)
        elif len(holders) > 1 or any(s.quiet or s.draining or task.id in s.owes for s in holders):
            self._abandon(entry, unsafe=False, parts_lost=True)
        elif worker := holders.pop() if holders else self._choose(entry, workers):
            # A copy for a late task leaves its samples nowhere but in the ring.
            hold = _has_large_loose_samples(task) and not worker.direct and not entry.workers
            if _has_large_loose_samples(task) and not entry.workers:
                self._batch_workers[task.number] = worker
            if isinstance(task.order, Read):
                self._stream_workers[task.order.stream] = worker
            if worker.direct:
                entry.workers, entry.arriving_from = [], None
            entry.workers.append(worker)
            entry.sent_at = now
            stamped = self._stamped(task, workers)
            worker.owes.add(task.id)
            out.append(Assignment(worker.handle, stamped, hold, tuple((key, held[key][1]) for key in held)))
        else:
            return False
        return True

    def _choose(self, entry: _Entry, workers: list[_Worker]) -> _Worker | None:
        task = entry.task
        home = self._named.get(task.home) if task.home else None
        if home and home in workers and task.id not in home.owes and home not in entry.workers:
            return home
        workers = [worker for worker in workers if task.id not in worker.owes and worker not in entry.workers]
        if task.home and workers and (window := _first_window(task)):
            # All ranks take the same one in its home's place, or each would have its own make the window.
            named = {worker.home: worker for worker in workers}
            self._stand_ins.set(named)
            return named[self._stand_ins.of(block_name(window))]
        if isinstance(task.order, Read):
            if (home := self._stream_workers.get(task.order.stream)) in workers:
                return home
            homes = list(self._stream_workers.values())
            return min(workers, key=lambda worker: (homes.count(worker) + 1) / worker.executors, default=None)
        if task.parts is None and (home := self._batch_workers.get(task.number)) in workers:
            return home
        if not workers:
            return None
        loads = [(len(worker.owes) + worker.withheld) / worker.executors for worker in workers]
        least = min(loads)
        urgent = task.parts is not None or entry.late
        return workers[loads.index(least)] if urgent or least < self._depth else None

    def _stamped(self, task: Task, workers: list[_Worker]) -> Task:
        """A copy, a retry and a collate have nothing ahead of them, since their batch is overdue."""
        older = 0
        if task.id > self._newest and task.parts is None:
            self._newest, older = task.id, sum([len(worker.owes) for worker in workers])
        return replace(task, had=self._had, ahead=older * self._making.seconds)

    def _mean_for(self, task: Task) -> _Mean:
        if isinstance(task.order, Chore):
            return self._chores
        return self._making if task.parts is None else self._collating

    def _held_for(self, task: Task) -> dict[int, tuple[_Worker, int]]:
        if task.parts is None:
            return {}
        offsets = [part.blob.offset for part in task.parts if isinstance(part.blob, Slot)]
        return {at: self._held[task.number, at] for at in offsets if (task.number, at) in self._held}

    def _note_lateness(self, now: float, workers: list[_Worker]) -> None:
        entry = self._oldest()
        if entry is None or len(workers) < 2 or entry.late or entry.arriving_from or len(entry.workers) != 1:
            return
        task = entry.task
        expected = task.seconds if task.seconds is not None else self._mean_for(task).seconds or None
        if expected is None or entry.workers[0].direct or _is_bound(task):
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

    def _leave(self, entry: _Entry, worker: _Worker) -> None:
        entry.workers.remove(worker)
        entry.late = False
        if entry.arriving_from is worker:
            entry.arriving_from = None
        self._queue(entry)

    def _abandon(self, entry: _Entry, *, unsafe: bool, parts_lost: bool = False) -> None:
        del self._entries[entry.task.id]
        self._abandoned.append(Abandoned(entry.task.id, unsafe, parts_lost))


def _is_bound(task: Task) -> bool:
    """Another worker would have to replay a stream for it, or make its windows again."""
    return isinstance(task.order, Read | Chore) or (isinstance(task.order, Items) and bool(task.home))


def _first_window(task: Task) -> Window | None:
    if isinstance(task.order, Items):
        return task.order.windows[0]
    return task.order.window if isinstance(task.order, Chore) else None


def _has_large_loose_samples(task: Task) -> bool:
    """Such a batch stays within one worker, or its samples would cross the network three times."""
    split = task.stop - task.first < task.order.rows and not task.rows
    return split and task.layout is None and task.spare is not None and task.parts is None
