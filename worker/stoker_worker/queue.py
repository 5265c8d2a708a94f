"""Which executor runs which task next. A pure state machine: events in, assignments out, no clock of its own.

Each feed has a lane of tasks, oldest batch first. The owner that has used the least executor time goes first.

That alone would make a trainer's share depend on how crowded the pods of its subset are. So time here counts
for more, the more that an owner has had on other workers than its rivals have. A loader numbers its tasks in
sequence, and the numbers that never come here tell how much that is.
"""

import heapq
from collections import deque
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
# A lead elsewhere of this many tasks for each executor here doubles a lane's weight. A trainer has about that
# much out on 16 pods, and with less, weights would swing before their effect could be seen.
_DOUBLING_TASKS = 16
_LEAST_TASK_SECONDS = 0.05
MOST_DOUBLINGS = 2  # either way
# A lead fades over this many times that work here, or one that has stopped growing would count for ever.
_FADING = 4


@dataclass(eq=False)
class _Seat:
    executor: int
    exclusive: bool
    tasks: deque[Task] = field(default_factory=deque)  # all of one feed; the first is running
    streams: int = 0
    open: bool = True


@dataclass(eq=False)
class _Lane:
    job: Hashable
    limit: int
    waiting: list[tuple[int, int, Task]] = field(default_factory=list)
    running: list[_Seat] = field(default_factory=list)
    streams: dict[int, _Seat] = field(default_factory=dict)
    owner: Hashable = None
    spent: float = 0.0  # by it, and while it had work by its owner's other lanes
    own: float = 0.0  # by it alone, which decides among the lanes of one owner
    last_task: Task | None = None
    elsewhere: float = 0.0  # its owner's seconds on other workers, from an arbitrary start
    weight: float = 1.0  # of a second here
    shut_out_since: float | None = None
    excused: bool = False  # it may run one executor over the budget


class Queue:
    """Runs at most as many executors at once as the largest of its feeds asks for."""

    def __init__(self) -> None:
        self._lanes: dict[int, _Lane] = {}
        self._seats: dict[int, _Seat] = {}
        self._pools: dict[Hashable, list[_Seat]] = {}
        self._budget = 0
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
        if task.seconds is not None and (lane.last_task is None or task.id > lane.last_task.id):
            self._weigh(lane, task, busy)
        if not lane.waiting and not lane.running:
            # Time spent idle is no credit.
            most = max([other.spent for other in self._lanes.values()])
            lane.spent = max(lane.spent, min([other.spent for other in busy], default=most))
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
        task = seat.tasks.popleft()
        if lane := self._lanes.get(task.feed):
            for each in self._with_siblings(lane):
                each.spent += seconds * lane.weight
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
        if len(lanes) > 1:
            least: dict[Hashable, float] = {}
            for lane in lanes:
                least[lane.owner or lane] = min(lane.spent, least.get(lane.owner or lane, lane.spent))
            lanes.sort(key=lambda lane: (least[lane.owner or lane], lane.own))
        free = self._budget - sum([len(lane.running) for lane in self._lanes.values()])
        contended = False  # a lane with a better claim waits for the budget, so let executors run dry
        for lane in lanes:
            pool = self._pools.get(lane.job, [])
            before = len(lane.running)
            room = min(lane.limit - before, free)
            if not before and room <= 0 and lane.shut_out_since is not None:
                waited = now - max(lane.shut_out_since, self._moved_at)
                if not lane.excused and waited >= PATIENCE_SECONDS * 2**-free:
                    lane.excused, self._moved_at = True, now
                room = int(lane.excused)
            if room > 0 or not contended:
                self._fill(lane, pool, room, not contended, assigned)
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

    def _weigh(self, lane: _Lane, task: Task, busy: list[_Lane]) -> None:
        last, lane.last_task = lane.last_task, task
        rivals = [other for other in busy if other.last_task and other is not lane]
        if not rivals:
            lane.weight = 1.0
            return
        known = sorted([other.elsewhere for other in rivals])
        usual = (known[len(known) // 2] + known[~(len(known) // 2)]) / 2  # the median
        gained = (task.id - last.id - 1) * (task.seconds or 0) if last else 0.0
        for each in self._with_siblings(lane):
            each.elsewhere += gained
        # What is known of the rivals is older, by half such a step.
        usual += gained / 2
        if last is None:
            lane.elsewhere = usual
        seconds = sum([o.last_task.seconds or 0 for o in (lane, *rivals) if o.last_task]) / (len(rivals) + 1)
        doubling = _DOUBLING_TASKS * self._budget * max(seconds, _LEAST_TASK_SECONDS)
        lead = max(-MOST_DOUBLINGS, min((lane.elsewhere - usual) / doubling, MOST_DOUBLINGS))
        lead *= max(0.0, 1 - (task.seconds or 0) / (_FADING * doubling))
        lane.elsewhere, lane.weight = usual + lead * doubling, 2**lead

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
