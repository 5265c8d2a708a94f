"""Which executor runs which task next. A pure state machine: events in, assignments out, no clock of its own.

Each feed has a queue of tasks, oldest batch first. The owner that has used the least executor time, divided
by its priority, goes first.

That alone would make a trainer's share depend on how crowded the workers of its subset are. So its time on
other workers counts too, as its tasks tell it, and so does what its older tasks will add before this one is
needed. This is start-time fair queueing: each queue has a clock, and the worker's own is that of the last
queue served.
"""

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from stoker_protocol.messages.orders import Read
from stoker_protocol.messages.tasks import Task
from stoker_protocol.messages.windows import Chore

# Tasks wait inside an executor only up to this much expected work. That spares tiny tasks a round trip
# each, and keeps anything slower free to go to whichever executor is first.
PIPELINE_SECONDS = 0.012
PIPELINE_TASKS = 16
# A queue that has been shut out for this long, while no executor came free, may run one over the budget, so
# that another loader's stuck samples cannot stop it. Each further one takes twice as long.
PATIENCE_SECONDS = 1.0
# It waits at least as long as this many of its own tasks take, since slow samples are not stuck ones.
_PATIENCE_TASKS = 6
# The share of the work ahead of a task that counts. In simulation, all of it made shares swing for longer.
_AHEAD_SHARE = 0.7
# How far a queue's clock may be behind and ahead of the worker's, in multiples of its `out`.
_MOST_CREDIT = 3
_MOST_LEAD = 2
# No lead elsewhere keeps a queue waiting for longer than all queues take for this many tasks each.
MOST_ROUNDS = 16
_MOST_AFFINITIES = 4096
# With more waiting queues than this, as with a thousand ranks, their order is kept for a while.
_CROWD, _LINE_SECONDS = 64, 0.05


@dataclass(eq=False, slots=True)
class _Executor:
    executor_id: int
    exclusive: bool
    tasks: list[Task] = field(default_factory=list)  # all of one feed; the first is running
    streams: int = 0
    open: bool = True


@dataclass(eq=False, slots=True)
class _FeedQueue:
    job: Hashable
    limit: int
    waiting: list[tuple[int, int, Task]] = field(default_factory=list)
    running: list[_Executor] = field(default_factory=list)
    streams: dict[int, _Executor] = field(default_factory=dict)
    owner: Hashable = None
    priority: float = 1.0  # its clocks run so many times slower
    run: int | None = None  # of a pipeline, whose ranks share their windows
    spent: float = 0.0  # its clock: by it anywhere, and while it had work by its owner's other queues
    own: float = 0.0  # by it alone, which decides among the queues of one owner
    elsewhere: float = 0.0  # the part of `spent` that was on other workers
    staffed: bool = False  # all its executors have started, or have had their time
    served_since: float | None = None  # when it first had a task and an executor
    known: bool = False  # it has had a task
    had: float = 0.0  # by its loader in all, as far as is known here
    out: float = 0.0  # the work ahead of its newest task, as far as that counts
    cost: float = 0.0  # of one task
    turn_at: float = 0.0  # when it last had a turn or began to wait, in `FairQueue._served`
    shut_out_since: float | None = None
    excused: bool = False  # it may run one executor over the budget

    @property
    def due(self) -> float:
        """Its clock, with the work that is still ahead of its first task on other workers."""
        task = self.waiting[0][2]
        left = (task.had or 0.0) + task.ahead * _AHEAD_SHARE - self.had
        return self.spent + left / self.priority if left > 0 else self.spent

    def forgive(self, lead: float) -> None:
        """Time on this worker is never forgiven."""
        lead = max(0.0, min(lead, self.elsewhere))
        self.spent -= lead
        self.elsewhere -= lead


class FairQueue:
    """Runs at most as many executors at once as the largest of its feeds asks for."""

    def __init__(self) -> None:
        self._queues: dict[int, _FeedQueue] = {}
        self._executors: dict[int, _Executor] = {}
        self._by_job: dict[Hashable, list[_Executor]] = {}
        self._affinities: OrderedDict[tuple[Hashable, int], _Executor] = OrderedDict()
        self._owned: dict[Hashable, list[_FeedQueue]] = {}
        self._line: deque[tuple[float, _FeedQueue]] = deque()  # the rest of a crowd, in order
        self._lined_at = 0.0
        self._budget = 0
        self._clock = 0.0
        self._served = 0.0  # executors' seconds, in all
        self._moved_at: float | None = None  # when a queue last had a chance; None for just now

    def add_feed(
        self, feed: int, job: Hashable, limit: int, owner: Hashable = None, priority: float = 1.0
    ) -> None:
        self._queues[feed] = _FeedQueue(job, limit, owner=owner, priority=priority)
        self._owned.setdefault(owner, []).append(self._queues[feed])
        self._budget = max(self._budget, limit)

    def remove_feed(self, feed: int) -> None:
        """Its running tasks still have to be finished, or their executors removed."""
        queue = self._queues.pop(feed)
        self._line.clear()
        self._owned[queue.owner].remove(queue)
        if not self._owned[queue.owner]:
            del self._owned[queue.owner]
        for executor in queue.streams.values():
            executor.streams -= 1
        self._budget = max((queue.limit for queue in self._queues.values()), default=0)

    def add_executor(self, executor_id: int, job: Hashable, *, exclusive: bool = False) -> None:
        """An exclusive one takes one stream at most."""
        self._executors[executor_id] = _Executor(executor_id, exclusive)
        self._by_job.setdefault(job, []).append(self._executors[executor_id])

    def close_executor(self, executor_id: int) -> None:
        """It gets no more tasks."""
        self._executors[executor_id].open = False

    def remove_executor(self, executor_id: int, job: Hashable) -> list[Task]:
        """The tasks that it had been given, in order."""
        executor = self._executors.pop(executor_id, None)
        if executor is None:
            return []
        self._by_job[job].remove(executor)
        self._affinities = OrderedDict(each for each in self._affinities.items() if each[1] is not executor)
        if not self._by_job[job]:
            del self._by_job[job]
        for queue in self._queues.values():
            queue.running = [other for other in queue.running if other is not executor]
            queue.streams = {
                stream: other for stream, other in queue.streams.items() if other is not executor
            }
        return list(executor.tasks)

    def submit(self, task: Task) -> None:
        queue = self._queues[task.feed]
        new = not queue.known
        if isinstance(task.order, Chore) and task.order.lease.world > 1:
            queue.run = task.order.lease.run
        self._count_elsewhere(queue, task)
        queue.cost, queue.out = (
            task.seconds or queue.cost,
            task.ahead * _AHEAD_SHARE / queue.priority or queue.out,
        )
        if new or (len(self._running()) < self._budget and not any(o.waiting for o in self._queues.values())):
            queue.spent = self._clock  # what nobody else wanted is no debt
        # Time spent idle is no credit, beyond what a trainer can fall behind by chance.
        queue.spent = max(queue.spent, self._clock - _MOST_CREDIT * queue.out)
        if queue.out:
            queue.forgive(queue.spent - self._clock - _MOST_LEAD * queue.out)
        if not queue.waiting:
            queue.turn_at = self._served
        if not queue.waiting and not queue.running:
            busy = [other.own for other in self._owned[queue.owner] if other.waiting or other.running]
            queue.own = max(queue.own, min(busy, default=0.0))
        heapq.heappush(queue.waiting, (task.number, task.id, task))

    def cancel(self, feed: int) -> list[Task]:
        """Takes back the tasks that no executor has."""
        queue = self._queues[feed]
        tasks = [task for _, _, task in queue.waiting]
        queue.waiting.clear()
        queue.shut_out_since, queue.excused = None, False
        return tasks

    def finish(self, executor_id: int, seconds: float) -> Task:
        """The executor has ended its first task."""
        executor = self._executors[executor_id]
        task = executor.tasks.pop(0)
        self._served += seconds
        if queue := self._queues.get(task.feed):
            if isinstance(task.order, Chore):  # one rank asks for it, and all share it
                seconds /= max(1, task.order.lease.world)
            for each in self._with_siblings(queue):
                each.spent += seconds / queue.priority
            queue.had += seconds
            queue.own += seconds / queue.priority
            if not executor.tasks:
                queue.running.remove(executor)
                if not queue.excused:
                    self._moved_at = None
        return task

    def running(self, executor_id: int) -> Task | None:
        executor = self._executors.get(executor_id)
        return executor.tasks[0] if executor and executor.tasks else None

    def not_begun(self) -> int:
        """The tasks that wait, here or inside an executor."""
        queues = self._queues.values()
        return sum([len(queue.waiting) + sum([len(s.tasks) - 1 for s in queue.running]) for queue in queues])

    def backlog(self) -> float:
        """The least expected work that any busy executor has behind its running task."""
        return min(
            [(len(executor.tasks) - 1) * (executor.tasks[-1].seconds or 0) for executor in self._running()],
            default=0.0,
        )

    def awaits_executors(self) -> bool:
        """Whether time alone may let a task run: one that waits for an executor that is slow to start."""
        return any(q.waiting and not q.staffed and q.served_since is not None for q in self._queues.values())

    def holds_stream(self, executor_id: int) -> bool:
        return self._executors[executor_id].streams > 0

    def assign(self, now: float) -> list[tuple[int, Task]]:
        """Call it after any event, and now and then while tasks run."""
        assigned: list[tuple[int, Task]] = []
        if self._line and now - self._lined_at < _LINE_SECONDS and self._serve_line(assigned):
            return assigned
        if self._moved_at is None:
            self._moved_at = now
            for queue in self._queues.values():
                queue.excused = False
        queues = [queue for queue in self._queues.values() if queue.waiting]
        free = self._budget - len(self._running())
        if len(queues) > 1 and free > 0:
            self._forgive_overdue(queues)
        line = self._in_order(queues) if len(queues) > 1 else [(queue.spent, queue) for queue in queues]
        contended = False  # a queue with a better claim waits for the budget, so let executors run dry
        for due, queue in line:
            candidates = self._by_job.get(queue.job, [])
            if candidates and not queue.staffed:
                queue.served_since = now if queue.served_since is None else queue.served_since
                queue.staffed = len(candidates) >= queue.limit or now - queue.served_since >= PATIENCE_SECONDS
            before, given = len(queue.running), len(assigned)
            room = min(queue.limit - before, free)
            if not before and room <= 0 and queue.shut_out_since is not None:
                waited = now - max(queue.shut_out_since, self._moved_at)
                patience = max(PATIENCE_SECONDS, _PATIENCE_TASKS * queue.cost)
                if not queue.excused and waited >= patience * 2**-free:
                    queue.excused, self._moved_at = True, now
                room = int(queue.excused)
            if room > 0 or not contended:
                self._fill(queue, candidates, room, not contended, assigned)
            if len(assigned) > given:
                queue.turn_at = self._served
                if not queue.excused:
                    self._clock = max(self._clock, due)
            free -= len(queue.running) - before
            contended = contended or bool(queue.waiting and candidates and len(queue.running) < queue.limit)
            if queue.running and free >= 0:
                queue.shut_out_since, queue.excused = None, False
            elif queue.shut_out_since is None and not queue.running:
                queue.shut_out_since = now
        self._line.clear()
        if len(line) > _CROWD:
            self._line += [each for each in line if not each[1].running]
            self._lined_at = now
        return assigned

    def _serve_line(self, assigned: list[tuple[int, Task]]) -> bool:
        """Gives each of the next queues an executor. Whether that has used up the budget."""
        free = self._budget - len(self._running())
        while free > 0 and self._line:
            due, queue = self._line.popleft()
            self._fill(queue, self._by_job.get(queue.job, []), 1, True, assigned)
            if queue.running:
                free, self._clock = free - 1, max(self._clock, due)
                queue.turn_at, queue.shut_out_since = self._served, None
        return free <= 0

    def _running(self) -> list[_Executor]:
        """Without those whose feeds have gone."""
        return [
            each for each in self._executors.values() if each.tasks and each.tasks[0].feed in self._queues
        ]

    def _with_siblings(self, queue: _FeedQueue) -> list[_FeedQueue]:
        """It, and its owner's other queues that have work."""
        queues = self._owned[queue.owner] if queue.owner is not None else [queue]
        return [other for other in queues if other is queue or other.waiting or other.running]

    def _count_elsewhere(self, queue: _FeedQueue, task: Task) -> None:
        known, queue.known = queue.known, True
        if (gained := (task.had or 0.0) - queue.had) > 0:
            queue.had += gained
            for each in self._with_siblings(queue) if known else ():
                each.spent += gained / queue.priority
                each.elsewhere += gained / queue.priority

    def _in_order(self, queues: list[_FeedQueue]) -> list[tuple[float, _FeedQueue]]:
        """Each with its owner's place in the line. A pipeline's ranks have one place, in which the oldest
        batch goes first, or one rank's batches would wait for the windows that another asks for far ahead."""
        first: dict[Hashable, float] = {}
        groups = [queue.owner or queue if queue.run is None else (queue.job, queue.run) for queue in queues]
        for group, queue in zip(groups, queues, strict=True):
            if (due := queue.due) < first.get(group, math.inf):
                first[group] = due
        line = zip(map(first.__getitem__, groups), queues, strict=True)
        return sorted(line, key=lambda p: (p[0], p[1].own if p[1].run is None else p[1].waiting[0][0]))

    def _forgive_overdue(self, queues: list[_FeedQueue]) -> None:
        usual = sum([queue.cost for queue in queues]) / len(queues)
        for queue in queues:
            if self._served - queue.turn_at > MOST_ROUNDS * (len(queues) - 1) * max(usual, queue.cost):
                queue.forgive(queue.due - self._clock)

    def _fill(
        self,
        queue: _FeedQueue,
        candidates: list[_Executor],
        room: int,
        pipeline: bool,
        assigned: list[tuple[int, Task]],
    ) -> None:
        passed_over = []
        held_back: set[int] = set()  # streams, whose reads must not pass each other
        while queue.waiting:
            task = queue.waiting[0][2]
            stream = task.order.stream if isinstance(task.order, Read) else None
            executors = candidates if stream is None else _executors_for_stream(queue, candidates, stream)
            executors = [] if stream in held_back else executors
            bound = self._affinities.get((queue.job, task.affinity)) if task.affinity else None
            if bound and bound.open:
                executors = [bound]
            executor = next((s for s in executors if s.open and not s.tasks), None) if room > 0 else None
            if executor:
                room -= 1
                queue.running.append(executor)
            elif pipeline:
                executor = _with_room_behind(executors, task)
            if executor:
                heapq.heappop(queue.waiting)
                executor.tasks.append(task)
                assigned.append((executor.executor_id, task))
                if stream is not None and stream not in queue.streams:
                    queue.streams[stream] = executor
                    executor.streams += 1
                if task.affinity:
                    self._bind(queue.job, task.affinity, executor)
            elif bound and bound.open:  # which gets nothing more until it has run dry
                candidates = [each for each in candidates if each is not bound]
                passed_over.append(heapq.heappop(queue.waiting))
            elif stream is None:
                break
            else:
                held_back.add(stream)
                passed_over.append(heapq.heappop(queue.waiting))
        for entry in passed_over:
            heapq.heappush(queue.waiting, entry)

    def _bind(self, job: Hashable, affinity: int, executor: _Executor) -> None:
        self._affinities[job, affinity] = executor
        self._affinities.move_to_end((job, affinity))
        if len(self._affinities) > _MOST_AFFINITIES:
            self._affinities.popitem(last=False)


def _executors_for_stream(queue: _FeedQueue, candidates: list[_Executor], stream: int) -> list[_Executor]:
    """A stream stays where it was opened. A new one waits for an executor that has the fewest, which may be
    one that is still starting."""
    if stream in queue.streams:
        return [queue.streams[stream]]
    fewest = min((executor.streams for executor in candidates), default=0) if queue.staffed else 0
    return [
        executor
        for executor in candidates
        if executor.streams == fewest and not (executor.exclusive and fewest)
    ]


def _with_room_behind(executors: list[_Executor], task: Task) -> _Executor | None:
    if task.seconds is None:
        return None
    best, fewest = None, max(PIPELINE_TASKS, task.overlap)
    for executor in executors:
        count = len(executor.tasks)
        if executor.open and 0 < count < fewest:
            last = executor.tasks[-1]
            # Never behind a younger batch: if that one hangs, the older must still arrive.
            if last.feed == task.feed and last.number <= task.number and last.seconds is not None:
                expected = max(last.seconds, task.seconds) * (count + 1)
                best, fewest = (
                    (executor, count)
                    if expected <= PIPELINE_SECONDS or count < task.overlap
                    else (best, fewest)
                )
    return best
