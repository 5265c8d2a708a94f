"""The time that next() takes to give a batch of 39 MB on a GPU, when the loader is ahead.

The trainer pauses for 50 ms before each call, which lets either loader get ahead. It then starts a matrix
product of many milliseconds, so a loader that waits for the device shows it. Dropping the previous batch is
on the clock, as is starting the copy of DataLoader's pinned batch.
"""

import time

import numpy as np

from benchmarks import gpu, sources
from benchmarks.contestants import DATALOADER, STOKER
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner, Values

PAUSE_SECONDS = 0.05


def measure(runner: Runner) -> list[Figure]:
    return figures(runner, gpu.required())


def figures(runner: Runner, device: str) -> list[Figure]:
    steps, side = (2, 64) if runner.quick else (200, 8192)
    results = runner.compare(
        trial, [STOKER, DATALOADER], steps=steps, side=side, **gpu.setting(runner, device)
    )
    return [
        versus(results, "median, ms", DATALOADER, Target("value", "<", 0.2)),
        versus(results, "99th percentile, ms", DATALOADER),
    ]


def trial(contestant: str, device: str, workers: int, batch_size: int, steps: int, side: int) -> Values:
    import torch

    matrix, times, held = torch.ones(side, side, device=device), [], [None]
    with gpu.batches(contestant, sources.Ready(), batch_size, device, workers) as take:
        for _ in range(steps // 2 + steps):  # the first third is the warm-up
            time.sleep(PAUSE_SECONDS)
            gpu.synchronize(device)
            torch.mm(matrix, matrix)
            started = time.perf_counter()
            held[0] = take()
            times.append(time.perf_counter() - started)
    median, high = np.percentile(times[-steps:], [50, 99]).tolist()
    return {"median, ms": median * 1e3, "99th percentile, ms": high * 1e3}
