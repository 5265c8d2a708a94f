"""The time for each leaf of a sample, from 2,000 leaves up to the limit, beside the time at 2,000.

A leaf is 4 float32, and a batch is 8 samples. The two largest cases can be slow, and run once.
"""

from typing import Any

import numpy as np

import stoker
from benchmarks import sources, throughput
from benchmarks.contestants import WORKERS
from benchmarks.report import Figure, Target
from benchmarks.runner import Runner, Values
from stoker_protocol.limits import MAX_LEAVES

BATCH_SIZE = 8
COST = "ns a leaf"


class Leafy(sources.Cycle):
    """Samples of `leaves` leaves, of which the last is the label."""

    def __init__(self, leaves: int) -> None:
        super().__init__([list(np.random.default_rng(0).random((leaves - 1, 4), np.float32))])

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return *self.items[0], index


def measure(runner: Runner) -> list[Figure]:
    base, *others = map(str, (2_000, 2_100) if runner.quick else (2_000, 2_100, 10_000, MAX_LEAVES))
    results = runner.compare(trial, [base, *others], once=others[1:], seconds=0.1 if runner.quick else 0.6)
    return [
        Figure(
            f"{COST}, {int(count):,} leaves",
            results[count][COST],
            f"{int(base):,} leaves",
            results[base][COST],
            Target("ratio", "<=", 1.5),
        )
        for count in others
    ]


def trial(contestant: str, seconds: float) -> Values:
    """The contestant is the number of leaves."""
    source, taken = Leafy(int(contestant)), 0
    with stoker.Loader(source, BATCH_SIZE, workers=WORKERS) as loader:
        batches = iter(loader)
        batch = next(batches)

        def step() -> None:
            nonlocal batch, taken
            batch, taken = next(batches), taken + 1

        throughput.repeat_for(seconds * throughput.WARM_UP, step)
        steps, elapsed = throughput.repeat_for(seconds, step)
    rows = np.array(source.items[0])[:, None]
    if batch[-1][0] != taken * BATCH_SIZE or not (np.array(batch[:-1]) == rows).all():
        raise AssertionError("the last batch differs from a plain collate of its samples")
    return {COST: elapsed / steps / BATCH_SIZE / int(contestant) * 1e9}
