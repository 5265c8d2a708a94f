"""Simulated: 1,000 trainers on 2,000 workers, with skewed samples, mixed jobs and 5% of pods lost a minute.

The product's scheduler, router, job placement and queue run on a simulated clock, with costs that are first
measured on a real worker. Smaller pools with as many trainers for each worker show what grows with the pool.
"Busy" counts only results that were used. "Independent of the pool's size" is taken as within 10% of the
smallest pool's figure. benchmarks/README.md has the model. It is seeded, so it runs once.
"""

from dataclasses import asdict

from benchmarks.contestants import STOKER
from benchmarks.report import Figure, Target
from benchmarks.runner import Runner, Values
from benchmarks.simulation import scenario
from benchmarks.simulation.world import World

FOOTPRINTS = "trainer connections", "worker connections", "trainer kB", "worker kB"


def measure(runner: Runner) -> list[Figure]:
    pools, seconds = ((20, 40), 10) if runner.quick else ((200, 500, 2000), 120)
    costs = costs_of(runner)
    results = {
        count: runner.run(trial, STOKER, workers=count, seconds=seconds, costs=costs) for count in pools
    }
    quicker = runner.run(trial, STOKER, workers=pools[0] // 2, seconds=seconds / 2, costs=costs, speed=10)
    small, full = results[pools[0]], results[pools[-1]]

    def across(name: str, target: Target | None) -> list[Figure]:
        rival = f"{pools[0]} workers"
        return [
            Figure(f"{name}, {n:,} workers", results[n][name], rival, small[name], target) for n in pools[1:]
        ]

    return [
        Figure("executors busy", full["busy"], target=Target("value", ">=", 0.9)),
        Figure("executor time, most over least", full["most over least"], target=Target("value", "<=", 1.1)),
        Figure("the same under an ideal scheduler", full["most over least, ideal"]),
        Figure("executor time, 95th over 5th percentile", full["95th over 5th"]),
        Figure(
            f"most over least, {pools[0] // 2} workers, samples ten times quicker", quicker["most over least"]
        ),
        Figure("samples delivered in one job, most over least", full["most over least, samples"]),
        Figure("longest wait of a trainer that is its own limit", full["wait of the fed"]),
        *(figure for name in FOOTPRINTS for figure in across(name, Target("ratio", "<=", 1.1))),
        *(
            figure
            for name in ("most trainer connections", "most worker connections", "worker jobs", "list kB")
            for figure in across(name, None)
        ),
        *(Figure(f"measured cost: {name}, ms", cost * 1e3) for name, cost in costs.items()),
    ]


def costs_of(runner: Runner) -> Values:
    return runner.compare(costs_trial, [STOKER], once=[STOKER], seconds=0.3 if runner.quick else 2)[STOKER]


def costs_trial(contestant: str, seconds: float) -> Values:
    from benchmarks.simulation import real

    return asdict(real.measure_costs(seconds))


def trial(contestant: str, workers: int, seconds: float, costs: Values, speed: float = 1) -> Values:
    return World(scenario.mixed(workers, seconds=seconds, speed=speed), scenario.Costs(**costs)).run()
