"""Simulated: 8, 125 and 1,000 ranks of one mix of 10 sources, tokenised and packed on 100 workers.

The product's planner, scheduler, router, homes, window store and queue run on a simulated clock. The costs of
tasks are the recorded ones, and those of windows are made up. Only the CPU figures are real. The pool's limit
is what 4 ranks get that never pause. benchmarks/README.md has the model. It is seeded, so it runs once.
The largest run takes six minutes of one core.
"""

from typing import Any

from benchmarks.contestants import STOKER
from benchmarks.report import Figure, Target
from benchmarks.runner import Runner, Values
from benchmarks.simulation.mix.deep_state import deep_state
from benchmarks.simulation.mix.scenario import Mix
from benchmarks.simulation.mix.world import World
from benchmarks.simulation.scenario import RECORDED

GROWING = (
    "chores a rank and step",
    "planner CPU ms a rank and step",
    "most tasks a worker and step",
    "most store MB",
    "wait a step, s",
)
FIRST_STEP = "first step, s"


def measure(runner: Runner) -> list[Figure]:
    sizes, pool = ((1, 2, 4), {"workers": 8, "sources": 2}) if runner.quick else ((8, 125, 1000), {})
    results = {ranks: runner.run(trial, STOKER, ranks=ranks, **pool) for ranks in sizes}
    resumed = runner.run(trial, STOKER, resumed=True, ranks=sizes[1], warm_up=0, steps=1, **pool)
    hungry = {"batch_size": 2000, "step_seconds": 0.001, "prefetch": 10}
    steps = {} if runner.quick else {"warm_up": 50, "steps": 70}
    limit = runner.run(trial, STOKER, ranks=4, **hungry, **steps, **pool)
    most, once = results[sizes[-1]], Target("value", "=", 1)
    return [
        *(Figure(name, most[name], target=once) for name in ("reads a window", "makes a window")),
        *(Figure(f"{name}, {ranks:,} ranks", results[ranks][name]) for name in GROWING for ranks in sizes),
        Figure(f"{FIRST_STEP}, resumed", resumed[FIRST_STEP], "a first start", results[sizes[1]][FIRST_STEP]),
        Figure("executors busy at the pool's limit", limit["executors busy"]),
        Figure("windows a second at the pool's limit", limit["windows used a second"]),
    ]


def trial(contestant: str, resumed: bool = False, **settings: Any) -> Values:
    mix = Mix(**settings)
    return World(mix, RECORDED, deep_state(mix, RECORDED) if resumed else None).run()
