"""Runs a mix: starts its ranks, takes their steps together, and takes the readings."""

import gc
import random
import statistics
from collections import Counter
from typing import NamedTuple

from benchmarks.simulation.clock import Clock
from benchmarks.simulation.mix.meter import Meter
from benchmarks.simulation.mix.rank import Rank
from benchmarks.simulation.mix.scenario import ROWS, Mix
from benchmarks.simulation.mix.worker import Worker
from benchmarks.simulation.scenario import Costs
from stoker.receiver.messages import Cursor

START_SECONDS = 0.5  # within which the ranks start, and after which all workers are ready
_FIRST_READY = 4  # workers, of which a rank finds one ready as it starts
_LOSS_SECONDS = 2.0
_STUCK_SECONDS = 600.0
_SLICE_SECONDS = 0.01


class _Moment(NamedTuple):
    """The totals as a step begins."""

    now: float
    ranks: list[Meter]
    workers: list[Meter]
    worked: list[float]
    windows: int


class World:
    def __init__(self, mix: Mix, costs: Costs, cursor: Cursor | None = None) -> None:
        self.mix, self.costs = mix, costs
        self.clock = Clock()
        self.shape, self.listing = mix.shape(), mix.listing()
        self.reads: Counter[bytes] = Counter()  # by window
        self.makes: Counter[bytes] = Counter()
        self.items: dict[int, tuple[bytes, int]] = {}  # by position: a window, and an item of that
        self.workers = [Worker(self, f"worker {number}") for number in range(mix.workers)]
        self.ranks = [Rank(self, number, cursor or Cursor()) for number in range(mix.ranks)]
        self._steps: list[float] = []  # when each began
        self._moments: dict[int, _Moment] = {}
        self._lacking = mix.ranks  # their next batch
        self._stepping = False
        chance = random.Random(0)
        for rank in self.ranks:
            first = chance.choice(self.workers[:_FIRST_READY])
            others = [worker for worker in chance.sample(self.workers, mix.workers) if worker is not first]
            self.clock.at(chance.uniform(0, START_SECONDS), rank.join, [first])
            self.clock.at(START_SECONDS, rank.join, others)
        if mix.loses_a_worker:
            self.clock.at(_LOSS_SECONDS, self._lose_busiest)

    def has_batch(self) -> None:
        """One more rank has."""
        self._lacking -= 1
        self._step_if_due()

    def run(self) -> dict[str, float]:
        first, last = self.mix.warm_up, self.mix.warm_up + self.mix.steps
        collecting = gc.isenabled()
        gc.disable()  # it would count as the time of whatever it interrupts
        try:
            while last not in self._moments:
                self.clock.run(self.clock.now + _SLICE_SECONDS)
                assert self.clock.now < max(self._steps, default=0) + _STUCK_SECONDS, "the ranks are stuck"
        finally:
            if collecting:
                gc.enable()
        assert len(set(self.items.values())) == len(self.items), "an item has come twice"
        return self._of_run(self._moments[first]) | self._of_steps(self._moments[first], self._moments[last])

    def _step_if_due(self) -> None:
        if self._lacking or self._stepping:
            return
        if len(self._steps) in (self.mix.warm_up, self.mix.warm_up + self.mix.steps):
            self._moments[len(self._steps)] = _Moment(
                self.clock.now,
                [rank.meter.copy() for rank in self.ranks],
                [worker.meter.copy() for worker in self.workers],
                [worker.worked for worker in self.workers],
                len(self.makes),
            )
        self._steps.append(self.clock.now)
        for rank in self.ranks:
            rank.take()
        self._lacking, self._stepping = sum([not rank.deliveries for rank in self.ranks]), True
        self.clock.later(self.mix.step_seconds, self._end_step)

    def _end_step(self) -> None:
        self._stepping = False
        self._step_if_due()

    def _lose_busiest(self) -> None:
        worker = max(self.workers, key=lambda worker: worker.meter["tasks"])
        worker.alive = False
        for rank in self.ranks:
            rank.lose(worker)

    def _of_run(self, warm: _Moment) -> dict[str, float]:
        stored = [worker.most_stored / 1e6 for worker in self.workers]
        return {
            "first step, s": self._steps[0],
            "listings": sum([worker.meter["listings"] for worker in self.workers]),
            "windows made": len(self.makes),
            "reads a window": statistics.mean(self.reads.values()),
            "makes a window": statistics.mean(self.makes.values()),
            "most makes of a window": max(self.makes.values()),
            "store MB": statistics.mean(stored),
            "most store MB": max(stored),
            "chores a rank in the warm-up": statistics.mean([meter["chores"] for meter in warm.ranks]),
        }

    def _of_steps(self, start: _Moment, end: _Moment) -> dict[str, float]:
        mix, seconds = self.mix, end.now - start.now
        readings = {
            "wait a step, s": round(abs(seconds / mix.steps - mix.step_seconds), 6),
            "windows used a second": mix.steps * mix.ranks * mix.batch_size / ROWS / seconds,
            "windows made a second": (end.windows - start.windows) / seconds,
        }

        def add(name: str, before: list[float], after: list[float], scale: float) -> None:
            values = [(later - earlier) * scale for earlier, later in zip(before, after, strict=True)]
            readings[name], readings[f"most {name}"] = statistics.mean(values), max(values)

        for name, key, scale in (
            ("chores", "chores", 1),
            ("batch tasks", "batch tasks", 1),
            ("planner CPU ms", "planner", 1e3),
            ("router CPU ms", "router", 1e3),
        ):
            before, after = ([meter[key] for meter in each.ranks] for each in (start, end))
            add(f"{name} a rank and step", before, after, scale / mix.steps)
        for name, key, scale in (
            ("tasks", "tasks", 1),
            ("server ms", "server", 1e3),
            ("store CPU ms", "store", 1e3),
            ("queue CPU ms", "queue", 1e3),
        ):
            before, after = ([meter[key] for meter in each.workers] for each in (start, end))
            add(f"{name} a worker and step", before, after, scale / mix.steps)
        add("executors busy", start.worked, end.worked, 1 / seconds / mix.executors)
        return readings
