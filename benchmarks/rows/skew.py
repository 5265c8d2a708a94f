"""Samples of skewed cost at batch 4, with 8 workers and 120 steps of 60 ms: the trainer's stall.

The stall is the time spent in next() after the first batch. The wait for that one is shown too, since a
loader could hide stalls in it. Sleeps alone decide DataLoader's figure, so it runs once.
"""

import time

from benchmarks import sources
from benchmarks.contestants import DATALOADER, STOKER, prepare
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner, Values
from benchmarks.trainer import touch

STEP_SECONDS = 0.06


def measure(runner: Runner) -> list[Figure]:
    results = runner.compare(
        trial, [STOKER, DATALOADER], once=[DATALOADER], steps=10 if runner.quick else 120
    )
    return [
        versus(results, "stall, s", DATALOADER, Target("ratio", "<=", 0.25)),
        versus(results, "first batch, s", DATALOADER),
    ]


def trial(contestant: str, steps: int) -> Values:
    open_loader, source, waits = prepare(contestant), sources.Skewed(), []
    asked = time.perf_counter()
    with open_loader(source, 4, workers=8) as loader:
        for _, batch in zip(range(steps), loader, strict=False):
            waits.append(time.perf_counter() - asked)
            touch(batch)
            time.sleep(STEP_SECONDS)
            asked = time.perf_counter()
    return {"stall, s": sum(waits[1:]), "first batch, s": waits[0]}
