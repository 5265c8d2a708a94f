"""What chance alone leaves of equal shares: a scenario's samples under a scheduler that no cluster has.

One queue serves the whole pool, with no subsets, delays or lost pods. A free executor goes to the starved
trainer that has had the least, with running samples counted at their mean. Trainers that are their own limit
keep the executors that they need.
"""

import heapq
import itertools

from benchmarks.simulation.clock import Clock
from benchmarks.simulation.scenario import Scenario


def shares(scenario: Scenario) -> list[float]:
    """Each starved trainer's executor time, counted as `World` counts it: when a sample ends."""
    clock, ranks = Clock(), [rank for rank in scenario.ranks if not rank.step_seconds]
    fed = [rank for rank in scenario.ranks if rank.step_seconds]
    kept = sum(rank.job.batch_size * rank.job.sample_seconds / rank.step_seconds for rank in fed)
    had, worked = [0.0] * len(ranks), [0.0] * len(ranks)
    taken = [itertools.count() for _ in ranks]
    line = [(0.0, trainer) for trainer in range(len(ranks))]  # a heap, in which outdated entries linger

    def charge(trainer: int, seconds: float) -> None:
        had[trainer] += seconds
        heapq.heappush(line, (had[trainer], trainer))

    def begin() -> None:
        least, trainer = heapq.heappop(line)
        while least != had[trainer]:
            least, trainer = heapq.heappop(line)
        rank = ranks[trainer]
        job = rank.job
        batch, row = divmod(next(taken[trainer]), job.batch_size)
        seconds = job.samples[((batch * rank.world + rank.rank) * job.batch_size + row) % len(job.samples)]
        charge(trainer, job.sample_seconds)
        clock.later(seconds, end, trainer, seconds)

    def end(trainer: int, seconds: float) -> None:
        charge(trainer, seconds - ranks[trainer].job.sample_seconds)
        if clock.now > scenario.warm_up:
            worked[trainer] += seconds
        begin()

    for _ in range(round(scenario.workers * scenario.executors - kept)):
        begin()
    clock.run(scenario.warm_up + scenario.seconds)
    return worked
