"""The simulation beside a real run: 4 trainers and 2 jobs on 16 workers of one executor each.

Samples are skewed and sleep. The trainers' addresses have all, half and three quarters of the workers, so
their shares depend on how workers weigh what a trainer gets elsewhere. The fourth is its own limit. Both runs
come from one description. Starting 16 workers is slow, so it runs once.
"""

from benchmarks.report import Figure
from benchmarks.rows.simulated import costs_of
from benchmarks.runner import Runner, Values
from benchmarks.simulation import scenario
from benchmarks.simulation.world import World

SIMULATED, REAL = "simulated", "real"


def measure(runner: Runner) -> list[Figure]:
    workers, seconds = (4, 2) if runner.quick else (16, 20)
    costs, both = costs_of(runner), [SIMULATED, REAL]
    results = runner.compare(trial, both, once=both, workers=workers, seconds=seconds, costs=costs)
    return [
        Figure(f"simulated {name}", value, REAL, results[REAL][name])
        for name, value in results[SIMULATED].items()
    ]


def trial(contestant: str, workers: int, seconds: float, costs: Values) -> Values:
    described = scenario.sixteen(seconds, workers)
    if contestant == REAL:
        from benchmarks.simulation import real

        rates = real.run(described)
    else:
        world = World(described, scenario.Costs(**costs))
        world.run()
        rates = world.rates
    busy = sum(rate * rank.job.sample_seconds for rate, rank in zip(rates, described.ranks, strict=True))
    return {f"samples/s, trainer {n}": rate for n, rate in enumerate(rates, 1)} | {"executors busy": busy}
