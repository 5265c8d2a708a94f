"""The time that next() takes to give a batch of 39 MB on a GPU, when the loader is ahead.

The trainer pauses for 50 ms before each call, which lets either loader get ahead. It then starts a matrix
product of many milliseconds, so a loader that waits for the device shows it. Dropping the previous batch is
on the clock, as is starting the copy of DataLoader's pinned batch.

A second batch has 200 small arrays, and is compared with Stoker when it starts a copy for each of them.
"""

import sys
import time
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import gpu, sources
from benchmarks.contestants import DATALOADER, STOKER
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner, Values

PAUSE_SECONDS = 0.05
SEPARATE = "a copy each"


class SmallArrays(sources.Cycle):
    """200 arrays of 4 float32, and a label."""

    def __init__(self) -> None:
        super().__init__(np.random.default_rng(0).random((101, 200, 4), np.float32))

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        arrays, label = super().__getitem__(index)
        return *arrays, label


def measure(runner: Runner) -> list[Figure]:
    return figures(runner, gpu.required())


def figures(runner: Runner, device: str, steps: int = 200) -> list[Figure]:
    steps, side = (2, 64) if runner.quick else (steps, 8192)
    results = runner.compare(
        trial, [STOKER, DATALOADER], steps=steps, side=side, **gpu.setting(runner, device)
    )
    small = runner.compare(
        small_arrays, [STOKER, SEPARATE], steps=steps // 2, side=side, **gpu.setting(runner, device, 64)
    )
    return [
        versus(results, "median, ms", DATALOADER, Target("value", "<", 0.1)),
        versus(results, "99th percentile, ms", DATALOADER),
        versus(small, "median, ms", SEPARATE, label="200 small arrays, median, ms"),
    ]


def trial(contestant: str, **setting: Any) -> Values:
    return time_next(contestant, sources.Ready(), **setting)


def small_arrays(contestant: str, **setting: Any) -> Values:
    from stoker.outputs import stretches

    least = sys.maxsize if contestant == SEPARATE else stretches.MIN_ARRAYS
    with mock.patch.object(stretches, "MIN_ARRAYS", least):
        return time_next(STOKER, SmallArrays(), **setting)


def time_next(
    contestant: str, source: Any, device: str, workers: int, batch_size: int, steps: int, side: int
) -> Values:
    import torch

    matrix, times, held = torch.ones(side, side, device=device), [], [None]
    with gpu.batches(contestant, source, batch_size, device, workers) as take:
        for _ in range(steps // 2 + steps):  # the first third is the warm-up
            time.sleep(PAUSE_SECONDS)
            gpu.synchronize(device)
            torch.mm(matrix, matrix)
            started = time.perf_counter()
            held[0] = take()
            times.append(time.perf_counter() - started)
    median, high = np.percentile(times[-steps:], [50, 99]).tolist()
    return {"median, ms": median * 1e3, "99th percentile, ms": high * 1e3}
