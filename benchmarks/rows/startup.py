"""8 spawned loaders on one source of a million strings (84 MB): the time until all have a batch.

All loaders are started before any is waited for. Stoker's share a `key`. DataLoader is slow here, and runs
once.
"""

import contextlib
import time

from benchmarks import sources
from benchmarks.contestants import DATALOADER, STOKER, prepare
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner, Values
from benchmarks.trainer import verify

BATCH_SIZE = 64
ALL_READY = "until all have a batch, s"


def measure(runner: Runner) -> list[Figure]:
    loaders, strings = (2, 10_000) if runner.quick else (8, 1_000_000)
    results = runner.compare(trial, [STOKER, DATALOADER], once=[DATALOADER], loaders=loaders, strings=strings)
    return [versus(results, ALL_READY, DATALOADER, Target("ratio", "<=", 0.1))]


def trial(contestant: str, loaders: int, strings: int) -> Values:
    open_loader, source = prepare(contestant), sources.Strings(strings)
    with contextlib.ExitStack() as stack:
        started = time.perf_counter()
        opened = [stack.enter_context(open_loader(source, BATCH_SIZE, spawn=True)) for _ in range(loaders)]
        iterators = [iter(loader) for loader in opened]
        batches = [next(iterator) for iterator in iterators]
        seconds = time.perf_counter() - started
    for batch in batches:
        verify(batch, source, 0, BATCH_SIZE)
    return {ALL_READY: seconds}
