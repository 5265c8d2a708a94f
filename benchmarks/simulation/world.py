"""Runs a scenario: starts trainers, loses and replaces workers, and takes the readings."""

import gc
import random
import statistics
from collections import defaultdict

from benchmarks.simulation import ideal
from benchmarks.simulation.clock import Clock
from benchmarks.simulation.scenario import Costs, Scenario
from benchmarks.simulation.trainer import Trainer
from benchmarks.simulation.weighing import weigh
from benchmarks.simulation.worker import Worker
from stoker_protocol.net.addresses import Endpoint

# How long a lost pod is still listed, and until its replacement is.
REPLACE_SECONDS = 10.0
_WEIGHED = 100  # trainers, and workers


class World:
    def __init__(self, scenario: Scenario, costs: Costs) -> None:
        self.clock = Clock()
        self.costs = costs
        self.workers: dict[Endpoint, Worker] = {}  # the dead too
        self.listed: list[Endpoint] = []  # replaced, never changed
        self.lost = 0
        self.rates: list[float] = []  # each trainer's samples a second, once it has run
        self._scenario = scenario
        self._chance = random.Random(scenario.seed)
        self._alive: list[Worker] = []
        self._offered = self._offered_at = 0.0  # executors' seconds
        self.listed = [self._start_worker() for _ in range(scenario.workers)]
        self.trainers = [Trainer(self, rank) for rank in scenario.ranks]
        if scenario.loss_per_minute:
            self.clock.later(self._between_losses(), self._lose)

    def run(self) -> dict[str, float]:
        """The readings, over the time after the warm-up."""
        scenario = self._scenario
        self._run_until(scenario.warm_up)
        self._offered, self.lost = 0.0, 0
        before = [(each.batches, each.waiting) for each in self.trainers]
        for each in self.trainers:
            each.worked = each.wasted = each.thread.used = 0.0
            each.most_pods = len(each.workers)
        self._run_until(scenario.warm_up + scenario.seconds)
        self.rates = [
            (each.batches - batches) * each.rank.job.batch_size / scenario.seconds
            for each, (batches, _) in zip(self.trainers, before, strict=True)
        ]
        waits = [
            (each.waiting - waiting) / scenario.seconds
            for each, (_, waiting) in zip(self.trainers, before, strict=True)
            if each.rank.step_seconds
        ]
        return self._shares() | {"wait of the fed": max(waits, default=0.0)} | self._footprints()

    def _run_until(self, when: float) -> None:
        collecting = gc.isenabled()
        gc.disable()  # it would take a third of the time, and find little
        try:
            self.clock.run(when)
        finally:
            if collecting:
                gc.enable()
        self._count_offered()

    def _shares(self) -> dict[str, float]:
        hungry = sorted(each.worked for each in self.trainers if not each.rank.step_seconds) or [1.0]
        by_job = defaultdict(list)
        for each, rate in zip(self.trainers, self.rates, strict=True):
            if not each.rank.step_seconds:
                by_job[each.rank.job].append(rate)
        return {
            "busy": sum(each.worked for each in self.trainers) / self._offered,
            "wasted": sum(each.wasted for each in self.trainers) / self._offered,
            "most over least": _ratio(hungry),
            "most over least, ideal": _ratio(ideal.shares(self._scenario) if by_job else [1.0]),
            "95th over 5th": _ratio(hungry[len(hungry) // 20 : len(hungry) - len(hungry) // 20]),
            "most over least, samples": max(map(_ratio, by_job.values()), default=1.0),
            "lost": self.lost,
        }

    def _footprints(self) -> dict[str, float]:
        trainers, workers, seconds = self.trainers, self._alive, self._scenario.seconds
        kept = [
            weigh(each.scheduler, each.router, each.placement, without=[each.endpoints])
            for each in trainers[:: max(1, len(trainers) // _WEIGHED)]
        ]
        return {
            "trainer connections": statistics.mean(len(each.workers) for each in trainers),
            "most trainer connections": max(each.most_pods for each in trainers),
            "worker connections": statistics.mean(len(each.links) for each in workers),
            "most worker connections": max(len(each.links) for each in workers),
            "worker jobs": statistics.mean(len(each.ready_at) for each in workers),
            "most running": max(each.most_running for each in workers),
            "trainer kB": statistics.mean(kept) / 1e3,
            "worker kB": statistics.mean(weigh(each.queue) for each in workers[:_WEIGHED]) / 1e3,
            "list kB": weigh(self.listed) / 1e3,
            "receiver CPU": max(each.thread.used for each in trainers) / seconds,
        }

    def _count_offered(self) -> None:
        self._offered += (self.clock.now - self._offered_at) * len(self._alive) * self._scenario.executors
        self._offered_at = self.clock.now

    def _start_worker(self) -> Endpoint:
        self._count_offered()
        endpoint = Endpoint("10." + ".".join(map(str, len(self.workers).to_bytes(3))), 7070)
        self.workers[endpoint] = Worker(self.clock, self.costs, self._scenario, endpoint)
        self._alive.append(self.workers[endpoint])
        return endpoint

    def _between_losses(self) -> float:
        return 60 / (self._scenario.loss_per_minute * self._scenario.workers)

    def _lose(self) -> None:
        """In turn, a pod is killed, which closes its connections, and one goes silent with its node."""
        self.clock.later(self._between_losses(), self._lose)
        self._count_offered()
        worker = self._alive.pop(self._chance.randrange(len(self._alive)))
        worker.alive = False
        self.lost += 1
        for link in list(worker.links.values()):
            link.worker_died(silently=self.lost % 2 == 0)
        self.clock.later(REPLACE_SECONDS, self._replace, worker.endpoint)

    def _replace(self, lost: Endpoint) -> None:
        self.listed = [endpoint for endpoint in self.listed if endpoint != lost] + [self._start_worker()]


def _ratio(values: list[float]) -> float:
    return max(values) / max(min(values), 1e-3)  # the report cannot show infinity
