"""Which executor runs which task next. A pure state machine: events in, assignments out, no clock of its own.

Each feed has a lane of tasks, oldest batch first. The owner that has used the least executor time goes first.

That alone would make a trainer's share depend on how crowded the pods of its subset are. So its time on other
workers counts too, as its tasks tell it, and so does what its older tasks will add before this one is needed.
This is start-time fair queueing: each lane has a clock, and the worker's own is that of the last lane served.
"""

import heapq
from collections.abc import Hashable
from dataclasses import dataclass, field

from stoker_protocol.messages import Task
from stoker_protocol.orders import Read

# Tasks wait inside an executor only up to this much expected work. That spares tiny tasks a round trip
# each, and keeps anything slower free to go to whichever executor is first.
PIPELINE_SECONDS = 0.012
PIPELINE_TASKS = 16
# A lane that has been shut out for this long, while no executor came free, may run one over the budget, so
# that another loader's stuck samples cannot stop it. Each further one takes twice as long.
PATIENCE_SECONDS = 1.0
# It waits at least as long as this many of its own tasks take, since slow samples are not stuck ones.
_PATIENCE_TASKS = 6
# The share of the work ahead of a task that counts. In simulation, all of it made shares swing for longer.
_AHEAD_SHARE = 0.7
# How far a lane's clock may be behind and ahead of the worker's, in multiples of its `out`.
_MOST_CREDIT = 3
_MOST_LEAD = 2
# No lead elsewhere keeps a lane waiting for longer than all lanes take for this many tasks each.
MOST_ROUNDS = 16


@dataclass(eq=False, slots=True)
class _Seat:
    executor: int
    exclusive: bool
    tasks: list[Task] = field(default_factory=list)  # all of one feed; the first is running
    streams: int = 0
    open: bool = True


@dataclass(eq=False, slots=True)
class _Lane:
    job: Hashable
    limit: int
    waiting: list[tuple[int, int, Task]] = field(default_factory=list)
    running: list[_Seat] = field(default_factory=list)
    streams: dict[int, _Seat] = field(default_factory=dict)
    owner: Hashable = None
    spent: float = 0.0  # its clock: by it anywhere, and while it had work by its owner's other lanes
    own: float = 0.0  # by it alone, which decides among the lanes of one owner
    elsewhere: float = 0.0  # the part of `spent` that was on other workers
    last_id: int = -1
    had: float = 0.0  # by its loader in all, as far as is known here
    out: float = 0.0  # the work ahead of its newest task, as far as that counts
    cost: float = 0.0  # of one task
    turn_at: float = 0.0  # when it last had a turn or began to wait, in `Queue._served`
    shut_out_since: float | None = None
    excused: bool = False  # it may run one executor over the budget

    @property
    def due(self) -> float:
        """Its clock, with the work that is still ahead of its first task on other workers."""
        task = self.waiting[0][2]
        left = (task.had or 0.0) + task.ahead * _AHEAD_SHARE - self.had
        return self.spent + left if left > 0 else self.spent

    def forgive(self, lead: float) -> None:
        """Time on this worker is never forgiven."""
        lead = max(0.0, min(lead, self.elsewhere))
        self.spent -= lead
        self.elsewhere -= lead


class Queue:
    """Runs at most as many executors at once as the largest of its feeds asks for."""

    def __init__(self) -> None:
        self._lanes: dict[int, _Lane] = {}
        self._seats: dict[int, _Seat] = {}
        self._pools: dict[Hashable, list[_Seat]] = {}
        self._budget = 0
        self._clock = 0.0
        self._served = 0.0  # executors' seconds, in all
        self._moved_at: float | None = None  # when a lane last had a chance; None for just now

    def add_feed(self, feed: int, job: Hashable, limit: int, owner: Hashable = None) -> None:
        self._lanes[feed] = _Lane(job, limit, owner=owner)
        self._budget = max(self._budget, limit)

    def remove_feed(self, feed: int) -> None:
        """Its running tasks still have to be finished, or their executors removed."""
        for seat in self._lanes.pop(feed).streams.values():
            seat.streams -= 1
        self._budget = max((lane.limit for lane in self._lanes.values()), default=0)

    def add_executor(self, executor: int, job: Hashable, *, exclusive: bool = False) -> None:
        """An exclusive one takes one stream at most."""
        self._seats[executor] = _Seat(executor, exclusive)
        self._pools.setdefault(job, []).append(self._seats[executor])

    def close_executor(self, executor: int) -> None:
        """It gets no more tasks."""
        self._seats[executor].open = False

    def remove_executor(self, executor: int, job: Hashable) -> list[Task]:
        """The tasks that it had been given, in order."""
        seat = self._seats.pop(executor, None)
        if seat is None:
            return []
        self._pools[job].remove(seat)
        if not self._pools[job]:
            del self._pools[job]
        for lane in self._lanes.values():
            lane.running = [other for other in lane.running if other is not seat]
            lane.streams = {stream: other for stream, other in lane.streams.items() if other is not seat}
        return list(seat.tasks)

    def submit(self, task: Task) -> None:
        lane = self._lanes[task.feed]
        busy = [other for other in self._lanes.values() if other.waiting or other.running]
        new = lane.last_id < 0
        self._count_elsewhere(lane, task)
        lane.cost, lane.out = task.seconds or lane.cost, task.ahead * _AHEAD_SHARE or lane.out
        if new or (not any(o.waiting for o in busy) and sum([len(o.running) for o in busy]) < self._budget):
            lane.spent = self._clock  # what nobody else wanted is no debt
        # Time spent idle is no credit, beyond what a trainer can fall behind by chance.
        lane.spent = max(lane.spent, self._clock - _MOST_CREDIT * lane.out)
        if lane.out:
            lane.forgive(lane.spent - self._clock - _MOST_LEAD * lane.out)
        if not lane.waiting:
            lane.turn_at = self._served
        if not lane.waiting and not lane.running:
            lane.own = max(
                lane.own, min([other.own for other in busy if other.owner == lane.owner], default=0.0)
            )
        heapq.heappush(lane.waiting, (task.number, task.id, task))

    def cancel(self, feed: int) -> list[Task]:
        """Takes back the tasks that no executor has."""
        lane = self._lanes[feed]
        tasks = [task for _, _, task in lane.waiting]
        lane.waiting.clear()
        lane.shut_out_since, lane.excused = None, False
        return tasks

    def finish(self, executor: int, seconds: float) -> Task:
        """The executor has ended its first task."""
        seat = self._seats[executor]
        task = seat.tasks.pop(0)
        self._served += seconds
        if lane := self._lanes.get(task.feed):
            for each in self._with_siblings(lane):
                each.spent += seconds
            lane.had += seconds
            lane.own += seconds
            if not seat.tasks:
                lane.running.remove(seat)
                if not lane.excused:
                    self._moved_at = None
        return task

    def running(self, executor: int) -> Task | None:
        seat = self._seats.get(executor)
        return seat.tasks[0] if seat and seat.tasks else None

    def not_begun(self) -> int:
        """The tasks that wait, here or inside an executor."""
        lanes = self._lanes.values()
        return sum([len(lane.waiting) + sum([len(s.tasks) - 1 for s in lane.running]) for lane in lanes])

    def backlog(self) -> float:
        """The least expected work that any busy executor has behind its running task."""
        seats = [seat for lane in self._lanes.values() for seat in lane.running]
        return min([(len(seat.tasks) - 1) * (seat.tasks[-1].seconds or 0) for seat in seats], default=0.0)

    def holds_stream(self, executor: int) -> bool:
        return self._seats[executor].streams > 0

    def assign(self, now: float) -> list[tuple[int, Task]]:
        """Call it after any event, and now and then while tasks run."""
        assigned: list[tuple[int, Task]] = []
        if self._moved_at is None:
            self._moved_at = now
            for lane in self._lanes.values():
                lane.excused = False
        lanes = [lane for lane in self._lanes.values() if lane.waiting]
        free = self._budget - sum([len(lane.running) for lane in self._lanes.values()])
        if len(lanes) > 1 and free > 0:
            self._forgive_overdue(lanes)
        line = self._in_order(lanes) if len(lanes) > 1 else [(lane.spent, lane) for lane in lanes]
        contended = False  # a lane with a better claim waits for the budget, so let executors run dry
        for due, lane in line:
            pool = self._pools.get(lane.job, [])
            before, given = len(lane.running), len(assigned)
            room = min(lane.limit - before, free)
            if not before and room <= 0 and lane.shut_out_since is not None:
                waited = now - max(lane.shut_out_since, self._moved_at)
                patience = max(PATIENCE_SECONDS, _PATIENCE_TASKS * lane.cost)
                if not lane.excused and waited >= patience * 2**-free:
                    lane.excused, self._moved_at = True, now
                room = int(lane.excused)
            if room > 0 or not contended:
                self._fill(lane, pool, room, not contended, assigned)
            if len(assigned) > given:
                lane.turn_at = self._served
                if not lane.excused:
                    self._clock = max(self._clock, due)
            free -= len(lane.running) - before
            contended = contended or bool(lane.waiting and pool and len(lane.running) < lane.limit)
            if lane.running and free >= 0:
                lane.shut_out_since, lane.excused = None, False
            elif lane.shut_out_since is None and not lane.running:
                lane.shut_out_since = now
        return assigned

    def _with_siblings(self, lane: _Lane) -> list[_Lane]:
        """It, and its owner's other lanes that have work."""
        lanes = self._lanes.values() if lane.owner is not None else [lane]
        return [o for o in lanes if o is lane or (o.owner == lane.owner and (o.waiting or o.running))]

    def _count_elsewhere(self, lane: _Lane, task: Task) -> None:
        last, lane.last_id = lane.last_id, max(task.id, lane.last_id)
        # An older trainer does not say, but it numbers its tasks in sequence: the missing ones ran elsewhere.
        gained = (task.id - last - 1) * (task.seconds or 0.0) if task.had is None else task.had - lane.had
        if gained > 0:
            lane.had += gained
            for each in self._with_siblings(lane) if last >= 0 else ():
                each.spent += gained
                each.elsewhere += gained

    def _in_order(self, lanes: list[_Lane]) -> list[tuple[float, _Lane]]:
        """Each with its owner's place in the line."""
        first: dict[Hashable, float] = {}
        for lane in lanes:
            owner, due = lane.owner or lane, lane.due
            if owner not in first or due < first[owner]:
                first[owner] = due
        return sorted([(first[lane.owner or lane], lane) for lane in lanes], key=lambda p: (p[0], p[1].own))

    def _forgive_overdue(self, lanes: list[_Lane]) -> None:
        usual = sum([lane.cost for lane in lanes]) / len(lanes)
        for lane in lanes:
            if self._served - lane.turn_at > MOST_ROUNDS * (len(lanes) - 1) * max(usual, lane.cost):
                lane.forgive(lane.due - self._clock)

    def _fill(
        self, lane: _Lane, pool: list[_Seat], room: int, pipeline: bool, assigned: list[tuple[int, Task]]
    ) -> None:
        passed_over = []
        while lane.waiting:
            task = lane.waiting[0][2]
            stream = task.order.stream if isinstance(task.order, Read) else None
            seats = pool if stream is None else _seats_for_stream(lane, pool, stream)
            seat = next((s for s in seats if s.open and not s.tasks), None) if room > 0 else None
            if seat:
                room -= 1
                lane.running.append(seat)
            elif pipeline:
                seat = _with_room_behind(seats, task)
            if seat:
                heapq.heappop(lane.waiting)
                seat.tasks.append(task)
                assigned.append((seat.executor, task))
                if stream is not None and stream not in lane.streams:
                    lane.streams[stream] = seat
                    seat.streams += 1
            elif stream is None:
                break
            else:
                passed_over.append(heapq.heappop(lane.waiting))
        for entry in passed_over:
            heapq.heappush(lane.waiting, entry)


def _seats_for_stream(lane: _Lane, pool: list[_Seat], stream: int) -> list[_Seat]:
    """A stream stays where it was opened. A new one waits for an executor that has the fewest."""
    if stream in lane.streams:
        return [lane.streams[stream]]
    fewest = min((seat.streams for seat in pool), default=0)
    return [seat for seat in pool if seat.streams == fewest and not (seat.exclusive and fewest)]


def _with_room_behind(seats: list[_Seat], task: Task) -> _Seat | None:
    if task.seconds is None:
        return None
    best, fewest = None, PIPELINE_TASKS
    for seat in seats:
        count = len(seat.tasks)
        if seat.open and 0 < count < fewest:
            last = seat.tasks[-1]
            # Never behind a younger batch: if that one hangs, the older must still arrive.
            if last.feed == task.feed and last.number <= task.number and last.seconds is not None:
                expected = max(last.seconds, task.seconds) * (count + 1)
                best, fewest = (seat, count) if expected <= PIPELINE_SECONDS else (best, fewest)
    return best
