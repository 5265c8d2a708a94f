"""The steady-state measurement behind the rows on rates.

The trainer takes batches as fast as it can, in the warm-up as well as on the clock. So the queue of
prefetched batches is as full when the clock stops as when it starts, and no contestant gains by a deep one.
"""

import mmap
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from benchmarks.contestants import WORKERS
from benchmarks.runner import Values
from benchmarks.trainer import touch, verify

WARM_UP = 0.25  # as a share of the time on the clock


def steady(loader: Iterable[Any], source: Any, batch_size: int, seconds: float) -> Values:
    """The rates of a loader that has not been iterated yet."""
    batches = iter(loader)

    def step() -> int:
        return touch(next(batches))

    batch_bytes = step()
    warm_steps, _ = repeat_for(seconds * WARM_UP, step)
    steps, elapsed = repeat_for(seconds, step)
    verify(next(batches), source, (1 + warm_steps + steps) * batch_size, batch_size)
    return rates(steps / elapsed, batch_size, batch_bytes)


def repeat_for(seconds: float, step: Callable[[], object], burst: int = WORKERS) -> tuple[int, float]:
    """Steps made and the time they took. Workers may deliver in bursts of one each, so rounds are whole."""
    steps, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        for _ in range(burst):
            step()
        steps += burst
    return steps, elapsed


def rates(batches_per_second: float, batch_size: int, batch_bytes: int) -> Values:
    return {"samples/s": batches_per_second * batch_size, "GB/s": batches_per_second * batch_bytes / 1e9}


def shared_rows(leaf: Any, count: int) -> np.ndarray:
    row = np.asarray(leaf)
    return np.ndarray((count, *row.shape), row.dtype, mmap.mmap(-1, count * row.nbytes))
