"""Objects of 4 kB from a loopback HTTP store that takes 30 ms for each, shuffled, at batch 8.

`Pipeline(keys).map(fetch, concurrency=128)` fetches them by `http.client` on threads, or by aiohttp in tasks.
The store shares the cores. Memory is the PSS of the loader's processes and of a trainer without a framework.
"""

import functools

import numpy as np

from benchmarks.corpus import fetching
from benchmarks.report import Figure, Target
from benchmarks.rows import _store
from benchmarks.runner import Runner, Values
from benchmarks.sources import ENDLESS
from benchmarks.throughput import repeat_for
from benchmarks.tree import Tree

BATCH_SIZE, CONCURRENCY, DELAY = 8, 128, 0.03
FETCHES = {"threads": fetching.on_a_thread, "tasks": fetching.as_a_task}
RATE, MEMORY, CPU = "objects/s", "MB", "us of CPU an object"


def measure(runner: Runner) -> list[Figure]:
    with _store.serving(fetching.folder(), DELAY) as store:
        results = runner.compare(trial, list(FETCHES), url=store.url, seconds=0.05 if runner.quick else 1)
    targets = {RATE: Target("value", ">=", 3500), MEMORY: Target("value", "<", 150), CPU: None}
    return [
        Figure(f"{name}, {way}", values[name], target=target)
        for way, values in results.items()
        for name, target in targets.items()
    ]


def trial(contestant: str, url: str, seconds: float) -> Values:
    import stoker

    fetch, tree = functools.partial(FETCHES[contestant], url), Tree()
    source = stoker.Pipeline(range(ENDLESS)).map(fetch, concurrency=CONCURRENCY)
    with stoker.Loader(source, BATCH_SIZE, shuffle=True) as loader:
        batches = iter(loader)

        def step() -> None:
            objects, keys = next(batches)
            if objects.shape != (BATCH_SIZE, fetching.BYTES) or np.any(
                objects[:, -1] != keys % fetching.COUNT
            ):
                raise AssertionError("a batch has other objects than its keys name")

        step()
        repeat_for(seconds / 2, step)
        used = tree.cpu_clock()
        steps, elapsed = repeat_for(seconds, step)
        count = steps * BATCH_SIZE
        return {RATE: count / elapsed, CPU: used() / count * 1e6, MEMORY: tree.megabytes()}
