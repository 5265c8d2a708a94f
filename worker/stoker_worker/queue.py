"""Which executor runs which task next. A pure state machine: events in, assignments out, no clock of its own.

Each feed has a lane of tasks, oldest batch first. The owner that has used the least executor time goes first.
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
# A lane that has been shut out for this long may run one executor over the budget, so that another
# loader's stuck samples cannot stop it.
PATIENCE_SECONDS = 1.0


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
    shut_out_since: float | None = None


class Queue:
    """Runs at most as many executors at once as the largest of its feeds asks for."""

    def __init__(self) -> None:
        self._lanes: dict[int, _Lane] = {}
        self._seats: dict[int, _Seat] = {}
        self._pools: dict[Hashable, list[_Seat]] = {}
        self._budget = 0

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
        if not lane.waiting and not lane.running:
            # Time spent idle is no credit.
            busy = [other for other in self._lanes.values() if other.waiting or other.running]
            lane.spent = max(lane.spent, min([other.spent for other in busy], default=0.0))
            lane.own = max(
                lane.own, min([other.own for other in busy if other.owner == lane.owner], default=0.0)
            )
        heapq.heappush(lane.waiting, (task.number, task.id, task))

    def cancel(self, feed: int) -> list[Task]:
        """Takes back the tasks that no executor has."""
        lane = self._lanes[feed]
        tasks = [task for _, _, task in lane.waiting]
        lane.waiting.clear()
        lane.shut_out_since = None
        return tasks

    def finish(self, executor: int, seconds: float) -> Task:
        """The executor has ended its first task."""
        seat = self._seats[executor]
        task = seat.tasks.popleft()
        if lane := self._lanes.get(task.feed):
            lane.spent += seconds
            if lane.owner is not None:
                for other in self._lanes.values():
                    if other.owner == lane.owner and other is not lane and (other.waiting or other.running):
                        other.spent += seconds
            lane.own += seconds
            if not seat.tasks:
                lane.running.remove(seat)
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
            if (
                not before
                and lane.shut_out_since is not None
                and now - lane.shut_out_since >= PATIENCE_SECONDS
            ):
                room = max(room, 1)
            self._fill(lane, pool, room, not contended, assigned)
            free -= len(lane.running) - before
            contended = contended or bool(lane.waiting and pool and len(lane.running) < lane.limit)
            if lane.running and free >= 0:
                lane.shut_out_since = None
            elif lane.shut_out_since is None and not lane.running:
                lane.shut_out_since = now
        return assigned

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
