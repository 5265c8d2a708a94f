"""A worker: the product's queue, with a stand-in for its server and executors."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from benchmarks.simulation.clock import Clock, Thread
from benchmarks.simulation.scenario import Costs, Job, Scenario
from benchmarks.simulation.source import ROW_BYTES
from stoker_protocol.messages import wire
from stoker_protocol.messages.tasks import Done, Form, Layout, Task
from stoker_protocol.net.addresses import Endpoint
from stoker_worker.server.fair_queue import PATIENCE_SECONDS, FairQueue

if TYPE_CHECKING:
    from benchmarks.simulation.link import Link

LAYOUT = Layout(b"", ROW_BYTES, (ROW_BYTES,))


@dataclass(slots=True)
class _Work:
    link: "Link"
    task: Task
    began: float
    seconds: float  # on a core of its own
    ends_at: float  # in the worker's `_progress`


class Worker:
    def __init__(self, clock: Clock, costs: Costs, scenario: Scenario, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.executors = scenario.executors
        self.queue = FairQueue()
        self.thread = Thread()
        self.links: dict[int, Link] = {}  # by feed
        self.ready_at: dict[Job, float] = {}
        self.alive = True
        self.most_running = 0
        self._clock = clock
        self._costs = costs
        self._cores = float("inf") if scenario.samples_sleep else scenario.executors
        self._ids = itertools.count()
        self._running: dict[int, _Work] = {}  # by executor
        self._progress = self._progress_at = 0.0  # the seconds of a core that any running task has had
        self._alarm = 0.0

    def open(self, link: "Link") -> int:
        job, feed = link.job, next(self._ids)
        if job not in self.ready_at:
            self.ready_at[job] = self._clock.now + self._costs.set_up + job.set_up_seconds
            for _ in range(self.executors):
                self.queue.add_executor(next(self._ids), job.name)
        self.links[feed] = link
        self.queue.add_feed(feed, job.name, self.executors, id(link))
        self._clock.at(max(self._clock.now, self.ready_at[job]) + 2 * self._costs.latency, link.ready)
        return feed

    def close(self, feed: int) -> None:
        if self.links.pop(feed, None):
            self.queue.remove_feed(feed)

    def submit(self, feed: int, task: Task) -> None:
        if self.alive and feed in self.links:
            self.queue.submit(replace(task, feed=feed))
            self._catch_up()
            self._dispatch()

    def _catch_up(self) -> None:
        now = self._clock.now
        pings = (now - self._progress_at) / wire.PING_SECONDS * len(self.links)
        self.thread.spend(self._progress_at, pings * self._costs.message)
        self._progress += (now - self._progress_at) * self._speed()
        self._progress_at = now

    def _speed(self) -> float:
        return 1.0 if len(self._running) <= self._cores else self._cores / len(self._running)

    def _dispatch(self) -> None:
        now, running = self._clock.now, self._running
        for executor, task in self.queue.assign(now):
            if executor not in running:
                self._begin(executor, task)
        if running:
            self.most_running = max(self.most_running, len(running))
            left = (min([work.ends_at for work in running.values()]) - self._progress) / self._speed()
            # The queue's patience needs a look now and then. Most of the server's ticks would change nothing.
            alarm = now + min(max(left, 0.0), PATIENCE_SECONDS)
            if not now < self._alarm <= alarm:
                self._alarm = alarm
                self._clock.at(alarm, self._wake, alarm)

    def _begin(self, executor: int, task: Task) -> None:
        if link := self.links.get(task.feed):
            samples, start = link.job.samples, task.order.start
            rows = () if task.parts is not None else range(start + task.first, start + task.stop)
            seconds = sum([samples[row % len(samples)] for row in rows])
        else:
            seconds = task.seconds or 0.0
        now = self._clock.now
        overhead = self.thread.spend(now, self._costs.server) - now + self._costs.executor
        self._running[executor] = _Work(
            link, task, now + overhead, seconds, self._progress + overhead + seconds
        )

    def _wake(self, alarm: float) -> None:
        if alarm != self._alarm or not self.alive:
            return
        self._catch_up()
        for executor, work in list(self._running.items()):
            if work.ends_at <= self._progress + 1e-9:
                del self._running[executor]
                done = result_of(work.task, max(0.0, self._clock.now - work.began), LAYOUT)
                self.queue.finish(executor, done.seconds)
                if work.task.feed in self.links:
                    work.link.answer(done, work.seconds)
                if following := self.queue.running(executor):
                    self._begin(executor, following)
        self._dispatch()


def result_of(task: Task, seconds: float, layout: Layout) -> Done:
    rows = task.stop - task.first
    if task.layout and task.parts is None:
        return Done(task.id, Form.ROWS, count=rows, seconds=seconds)
    form = Form.BATCH if rows == task.order.rows else Form.SAMPLES
    return Done(task.id, form, size=rows * layout.row_bytes, count=rows, seconds=seconds, layout=layout)
