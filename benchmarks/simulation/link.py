"""The network between one trainer and one worker."""

from typing import TYPE_CHECKING

from benchmarks.simulation.clock import Clock
from benchmarks.simulation.scenario import Costs
from benchmarks.simulation.worker import Worker
from stoker.receiver.remote.remote_worker import LOST_SECONDS, QUIET_SECONDS, RemoteWorker
from stoker_protocol.messages import wire
from stoker_protocol.messages.tasks import Done, Task
from stoker_protocol.version import RELEASE

if TYPE_CHECKING:
    from benchmarks.simulation.trainer import Trainer


class Link(RemoteWorker):
    """To the job placement it is a RemoteWorker. No address is used twice, so one that is down stays down."""

    def __init__(self, clock: Clock, costs: Costs, trainer: "Trainer", worker: Worker) -> None:
        self.endpoint = worker.endpoint
        self.job = trainer.rank.job
        self.welcome = self.problem = None
        self.quiet = self.draining = self.direct = False
        self._clock = clock
        self._costs = costs
        self._trainer = trainer
        self._worker = worker
        self._feed = -1
        self._closed = False
        clock.later(costs.dial, self._up)

    def open(self) -> int:
        self._feed = self._worker.open(self)
        return self._feed

    def ready(self) -> None:
        if self.welcome and self._worker.alive:
            self._trainer.ready(self)

    def submit(self, task: Task, sent_at: float) -> None:
        self._clock.at(sent_at + self._costs.latency, self._worker.submit, self._feed, task)

    def answer(self, done: Done, seconds: float) -> None:
        self._clock.later(self._costs.latency, self._trainer.answered, self, done, seconds)

    def worker_died(self, *, silently: bool) -> None:
        if silently:
            self._clock.later(QUIET_SECONDS, self._fall_quiet)
        self._clock.later(LOST_SECONDS if silently else self._costs.latency, self.close)

    def close(self) -> None:
        self._closed, self.welcome = True, None
        self._worker.close(self._feed)
        self._trainer.changed(self)

    def _up(self) -> None:
        if self._worker.alive and not self._closed:
            self.welcome = wire.Welcome(1, RELEASE, "", self.endpoint.host, self._worker.executors)
            self._trainer.changed(self)

    def _fall_quiet(self) -> None:
        self.quiet = True
        self._trainer.changed(self)
