"""What is simulated: costs, jobs, trainers and the pool."""

import functools
import itertools
import math
import random
from dataclasses import dataclass
from statistics import NormalDist

SLOW_SHARE, SLOW_FACTOR, SIGMA = 0.05, 5, 0.5
_DISTINCT_SAMPLES = 61  # a prime, so that ranks at any stride meet all of them


@dataclass(frozen=True)
class Costs:
    """In seconds, as `real.measure_costs` finds them."""

    receiver: float  # CPU for each task, its messages and its row included
    server: float
    executor: float
    message: float  # CPU for a message that stands alone, as a ping does
    latency: float  # one way
    dial: float
    set_up: float  # of a job that has none of its own


# As measured on the EPYC of docs/performance.md, with nothing else running.
RECORDED = Costs(
    receiver=0.89e-3, server=0.79e-3, executor=0.32e-3, message=0.08e-3, latency=9e-6, dial=0.01, set_up=0.24
)


@dataclass(frozen=True)
class Job:
    name: str
    sample_seconds: float  # the mean
    set_up_seconds: float
    batch_size: int = 8

    @functools.cached_property
    def samples(self) -> list[float]:
        """Each sample's seconds, in rotation: lognormal, and a few far slower than the rest."""
        count, chance = _DISTINCT_SAMPLES, random.Random(self.name)
        seconds = [math.exp(SIGMA * NormalDist().inv_cdf((n + 0.5) / count)) for n in range(count)]
        slow = round(SLOW_SHARE * count)
        seconds[-slow:] = [SLOW_FACTOR] * slow
        chance.shuffle(seconds)
        return [each * self.sample_seconds * count / sum(seconds) for each in seconds]


@dataclass(frozen=True)
class Rank:
    """One trainer. Without a step it takes whatever it can get."""

    job: Job
    rank: int = 0
    world: int = 1
    step_seconds: float = 0.0
    starts_at: float = 0.0
    prefetch: int | None = None
    reach: slice | None = None  # the workers in its address, if not all


@dataclass(frozen=True)
class Scenario:
    workers: int
    executors: int  # on each
    ranks: list[Rank]
    warm_up: float  # seconds before the measurement
    seconds: float
    loss_per_minute: float = 0.0  # as a share of the pool
    samples_sleep: bool = False  # else they compute, on as many cores as a worker has executors
    seed: int = 0


def mixed(workers: int, *, seconds: float = 120, speed: float = 1, seed: int = 0) -> Scenario:
    """A trainer for every two workers, in jobs of 1 to 32 ranks. Every fifth job is its own limit.

    Samples are slow, since the simulation's own time goes by the number of tasks. `speed` shortens them.
    """
    chance, ranks, trainers = random.Random(seed), [], workers // 2
    for number, world in enumerate(itertools.cycle((8, 1, 32, 4, 16, 8))):
        if not (world := min(world, trainers - len(ranks))):
            break
        job = Job(f"job {number}", chance.choice((0.8, 1.2, 2.0)) / speed, chance.choice((1, 5, 15)))
        # Such a trainer keeps one and a half executors busy, which is well under its share. It would
        # not be its own limit until it had filled the automatic window, which takes minutes of such samples.
        step, prefetch = (job.batch_size * job.sample_seconds / 1.5, 8) if number % 5 == 4 else (0.0, None)
        start = chance.uniform(0, 5)
        ranks += [Rank(job, rank, world, step, start + chance.random(), prefetch) for rank in range(world)]
    return Scenario(workers, 2, ranks, warm_up=40, seconds=seconds, loss_per_minute=0.05, seed=seed)


def sixteen(seconds: float = 20, workers: int = 16) -> Scenario:
    """Small enough to run for real. Subsets overlap unevenly, and the last trainer is its own limit."""
    quick, slow, half = Job("quick", 0.05, 0), Job("slow", 0.1, 0), workers // 2
    ranks = [
        Rank(quick, 0, 2),
        Rank(quick, 1, 2, reach=slice(half)),
        Rank(slow, reach=slice(half // 2, None)),
        Rank(slow, step_seconds=0.5, prefetch=4),
    ]
    return Scenario(workers, 1, ranks, warm_up=seconds / 2, seconds=seconds, samples_sleep=True)
