"""A worker: the product's window store and queue, with a stand-in for its server and executors."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from benchmarks.simulation.clock import Thread
from benchmarks.simulation.mix.meter import Meter
from benchmarks.simulation.mix.scenario import LAYOUT, ROWS
from benchmarks.simulation.trainer import MEMORY
from benchmarks.simulation.worker import result_of
from stoker_protocol.determinism.blocks import following
from stoker_protocol.messages.local import Kept
from stoker_protocol.messages.tasks import Done, Report, Task
from stoker_protocol.messages.windows import Chore, Items, Known, Listing, Verb, Window
from stoker_worker.server.fair_queue import FairQueue
from stoker_worker.server.window_store import WindowStore

if TYPE_CHECKING:
    from benchmarks.simulation.mix.rank import Rank
    from benchmarks.simulation.mix.world import World


class Worker:
    """A rank's number is its feed."""

    def __init__(self, world: "World", home: str) -> None:
        self.home = home
        self.alive = True
        self.meter = Meter()
        self.most_stored = 0  # bytes
        self._world, self._clock, self._mix = world, world.clock, world.mix
        self._thread = Thread()
        self._queue = FairQueue()
        self._store = WindowStore(MEMORY, self._enqueue, self._tell, lambda _: None, lambda: self._clock.now)
        self._ranks: dict[int, Rank] = {}
        self._readers: set[tuple[object, ...]] = set()  # an executor, its open block and where that stands
        self._dispatching = False
        self._ends_at = [0.0] * self._mix.executors
        for executor in range(self._mix.executors):
            self._queue.add_executor(executor, "mix")

    @property
    def worked(self) -> float:
        """Its executors' seconds up to now."""
        return self.meter["seconds"] - sum([max(0.0, end - self._clock.now) for end in self._ends_at])

    def open(self, rank: "Rank") -> None:
        self._ranks[rank.number] = rank
        self._queue.add_feed(rank.number, "mix", self._mix.executors, rank)

    def receive(self, task: Task) -> None:
        self.meter["tasks"] += 1
        self._clock.at(self._spend(self._world.costs.message), self._submit, task)

    def _spend(self, seconds: float) -> float:
        self.meter["server"] += seconds
        return self._thread.spend(self._clock.now, seconds)

    def _submit(self, task: Task) -> None:
        if isinstance(task.order, Chore | Items):
            self.meter.timed("store", self._store.submit, task)
        else:
            self._enqueue(task)

    def _enqueue(self, task: Task) -> None:
        self._clock.at(self._clock.now, self._queue_up, task)  # outside the store's time

    def _queue_up(self, task: Task) -> None:
        self.meter.timed("queue", self._queue.submit, task)
        self._dispatch_soon()

    def _tell(self, feed: int, report: Report) -> None:
        assert isinstance(report, Done), f"the store says {report}"
        costs = self._world.costs
        self._clock.at(self._spend(costs.message) + costs.latency, self._ranks[feed].answered, self, report)

    def _dispatch_soon(self) -> None:
        if not self._dispatching:
            self._dispatching = True
            self._clock.at(self._spend(0.0), self._dispatch)

    def _dispatch(self) -> None:
        self._dispatching = False
        for executor, task in self.meter.timed("queue", self._queue.assign, self._clock.now):
            if self._queue.running(executor) is task:
                self._begin(executor, task)

    def _begin(self, executor: int, task: Task) -> None:
        if not self.alive:
            return
        costs, kept = self._world.costs, list[Kept]()
        done = self._run(executor, task, kept)
        seconds = costs.executor + done.seconds
        self.meter["seconds"] += seconds
        self._ends_at[executor] = self._spend(costs.server - 2 * costs.message) + seconds
        self._clock.at(self._ends_at[executor], self._end, executor, task, done, kept)

    def _end(self, executor: int, task: Task, done: Done, kept: list[Kept]) -> None:
        for each in kept:
            self.meter.timed("store", self._store.keep, task, each, None)
        self.most_stored = max(self.most_stored, self._store.size)
        self.meter.timed("queue", self._queue.finish, executor, done.seconds)
        self._tell(task.feed, done)
        self.meter.timed("store", self._store.ended, task.feed, task.id, done)
        if following := self._queue.running(executor):
            self._begin(executor, following)
        self._dispatch_soon()

    def _run(self, executor: int, task: Task, kept: list[Kept]) -> Done:
        """As an executor does, it makes any window that the store lacks."""
        order, mix = task.order, self._mix
        if isinstance(order, Chore) and order.window is None:
            self.meter["listings"] += 1
            return Done(task.id, seconds=mix.list_seconds, finding=Listing(self._world.listing))
        if isinstance(order, Chore):
            work = self._read if order.verb is Verb.READ else self._make
            seconds = work(executor, order.window, kept)
            while len(kept) <= order.more and (at := kept[-1].summary.following):
                seconds += self._read(executor, following(order.window, at), kept)
            finding = Known({each.key: each.summary for each in kept}) if order.more else kept[-1].summary
            return Done(task.id, seconds=seconds, finding=finding)
        seconds = mix.row_seconds * (task.stop - task.first)
        if isinstance(order, Items):
            lacking = [window for window in order.windows if window.key not in self._store]
            seconds += sum([self._make(executor, window, kept) for window in lacking])
            for row, (window, item) in order.picks.items():
                self._world.items[order.start + row] = order.windows[window].key, item
        return result_of(task, seconds, LAYOUT)

    def _read(self, executor: int, window: Window, kept: list[Kept]) -> float:
        made, block = self._mix.made(window), (executor, window.block.file.path, window.block.start)
        self._world.reads[window.raw_key] += 1
        kept.append(Kept(window.raw_key, b"", replace(made, items=made.records), []))
        is_open = (*block, window.at) in self._readers
        self._readers.discard((*block, window.at))
        self._readers.add((*block, made.following))
        return self._mix.read_seconds + (0.0 if is_open else self._mix.open_seconds)

    def _make(self, executor: int, window: Window, kept: list[Kept]) -> float:
        seconds = 0.0 if window.raw_key in self._store else self._read(executor, window, kept)
        self._world.makes[window.key] += 1
        kept.append(Kept(window.key, window.raw_key, self._mix.made(window), []))
        return seconds + self._mix.make_seconds * kept[-1].summary.items / ROWS
