"""The steady-state trial behind the rows on rates and on the trainer's CPU.

The trainer takes batches as fast as it can, in the warm-up as well as on the clock. So the queue of
prefetched batches is as full when the clock stops as when it starts, and no contestant gains by a deep one.
"""

import itertools
import mmap
import multiprocessing
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks import sources
from benchmarks.contestants import CEILING, DATALOADER, STOKER, WORKERS, prepare
from benchmarks.runner import Runner, Values
from benchmarks.trainer import touch, verify

# source, batch size, seconds on the clock
WORKLOADS = {"ready": (sources.Ready, 256, 3), "tiny": (sources.Tiny, 1024, 2), "jpeg": (sources.Jpeg, 64, 5)}
WARM_UP = 0.25  # as a share of the time on the clock


def compare(runner: Runner, workload: str, *, ceiling: bool = True) -> dict[str, Values]:
    seconds = 0.2 if runner.quick else WORKLOADS[workload][2]
    contestants = [STOKER, DATALOADER, CEILING] if ceiling else [STOKER, DATALOADER]
    return runner.compare(trial, contestants, workload=workload, seconds=seconds)


def trial(contestant: str, workload: str, seconds: float) -> Values:
    if contestant == CEILING:
        return ceiling(workload, seconds)
    make_source, batch_size, _ = WORKLOADS[workload]
    source = make_source()
    with prepare(contestant)(source, batch_size) as loader:
        return steady(loader, source, batch_size, seconds)


def steady(loader: Iterable[Any], source: Any, batch_size: int, seconds: float) -> Values:
    """The rates of a loader that has not been iterated yet, and what each batch costs the trainer."""
    batches = iter(loader)
    touching = 0.0

    def step() -> None:
        nonlocal touching
        batch = next(batches)
        started = time.thread_time()
        touch(batch)
        touching += time.thread_time() - started

    batch_bytes = touch(next(batches))
    warm_steps, _ = repeat_for(seconds * WARM_UP, step)
    touching, cpu_before = 0.0, time.process_time()
    steps, elapsed = repeat_for(seconds, step)
    cpu = time.process_time() - cpu_before  # of all threads
    verify(next(batches), source, (1 + warm_steps + steps) * batch_size, batch_size)
    costs = {"loader_ms": (cpu - touching) / steps * 1e3, "touch_ms": touching / steps * 1e3}
    return rates(steps / elapsed, batch_size, batch_bytes) | costs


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


def ceiling(workload: str, seconds: float) -> Values:
    """Bare processes that call the source and copy its rows into shared memory, with nobody to tell."""
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork")) as pool:
        each = list(pool.map(bare_loop, [workload] * WORKERS, [seconds] * WORKERS))
    return {name: sum(values[name] for values in each) for name in each[0]}


def bare_loop(workload: str, seconds: float) -> Values:
    make_source, batch_size, _ = WORKLOADS[workload]
    source = make_source()
    # Two slots: the fewest that let a trainer read one batch while the next is written.
    slots = [[shared_rows(leaf, batch_size) for leaf in source[0]] for _ in range(2)]
    rotation, indices = itertools.cycle(slots), itertools.count()

    def step() -> None:
        data, labels = next(rotation)
        for row, index in zip(range(batch_size), indices, strict=False):
            data[row], labels[row] = source[index]

    repeat_for(seconds * WARM_UP, step)
    steps, elapsed = repeat_for(seconds, step)
    return rates(steps / elapsed, batch_size, sum(leaf.nbytes for leaf in slots[0]))


def shared_rows(leaf: Any, count: int) -> np.ndarray:
    row = np.asarray(leaf)
    return np.ndarray((count, *row.shape), row.dtype, mmap.mmap(-1, count * row.nbytes))
