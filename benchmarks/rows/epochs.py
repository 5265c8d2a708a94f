"""Short epochs of `stoker.torch.DataLoader` beside torch's: 256 tiny samples in batches of 16.

Each round forks a process for each contestant from one that has done the imports. That process builds a few
loaders, one after another, and takes a few epochs from each. The process's first loader is shown apart, since
it can reuse nothing. Dropping a loader is off the clock.
"""

import gc
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks import sources
from benchmarks.contestants import DATALOADER, DROP_IN, WORKERS, prepare
from benchmarks.report import Figure, Target
from benchmarks.runner import Runner, Values, medians
from benchmarks.trainer import verify

SAMPLES, BATCH_SIZE = 256, 16
LOADERS, EPOCHS = 3, 3
FIRST, NEW, LATER = "a process's first loader and an epoch", "a new loader and an epoch", "a later epoch"
BOUNDS = {WORKERS: 1, 0: 2}  # on the ratio to torch's time, by num_workers


def measure(runner: Runner) -> list[Figure]:
    ms = runner.run(trial, "both", rounds=1 if runner.quick else 2 * runner.repeats)
    return [
        Figure(
            f"{what}, {workers} workers, ms",
            ms[f"{DROP_IN}, {workers}, {what}"],
            DATALOADER,
            ms[f"{DATALOADER}, {workers}, {what}"],
            Target("ratio", "<=", bound),
        )
        for workers, bound in BOUNDS.items()
        for what in (FIRST, NEW, LATER)
    ]


def trial(contestant: str, rounds: int) -> Values:
    prepare(DROP_IN)
    results: list[Values] = []
    for number in range(rounds):
        results.append({})
        for workers in BOUNDS:
            for name in (DATALOADER, DROP_IN) if number % 2 else (DROP_IN, DATALOADER):
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                    ms = process.submit(milliseconds, name, workers).result()
                results[-1] |= {f"{name}, {workers}, {what}": value for what, value in ms.items()}
    return medians(results)


def milliseconds(contestant: str, workers: int) -> Values:
    import torch.utils.data

    import stoker.torch

    build = stoker.torch.DataLoader if contestant == DROP_IN else torch.utils.data.DataLoader
    source = sources.Tiny(SAMPLES)
    seconds: dict[str, list[float]] = {FIRST: [], NEW: [], LATER: []}
    gc.freeze()  # so that each collection below is short
    for number in range(LOADERS):
        started = time.perf_counter()
        loader = build(source, BATCH_SIZE, num_workers=workers)
        for epoch in range(EPOCHS):
            batches = list(loader)
            seconds[LATER if epoch else NEW if number else FIRST].append(time.perf_counter() - started)
            verify(batches[-1], source, SAMPLES - BATCH_SIZE, BATCH_SIZE)
            del batches
            started = time.perf_counter()
        del loader
        gc.collect()
    return {what: statistics.median(each) * 1e3 for what, each in seconds.items()}
