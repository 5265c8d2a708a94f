"""Stoker with its default settings. It is told the number of workers only where the workload fixes it.

For the warm start, a `stoker worker` already has the job, under a key. Connecting is on the clock.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from benchmarks.pool import Pool
from benchmarks.race import collates
from benchmarks.race.workloads import Workload

TITLE, PACKAGE, IMPORTS = "Stoker", "stoker", ("stoker.loader",)


def variants(workload: Workload) -> list[str]:
    return ["defaults"]


@contextlib.contextmanager
def opener(source: Any, workload: Workload, variant: str) -> Iterator[Any]:
    import stoker

    if workload.name != "warm":
        yield functools.partial(load, source, workload, workers=workload.fixed_workers)
        return
    with Pool() as pool:
        address = pool.start(workload.workers).address()
        with stoker.connect(address, token=pool.token) as cluster:
            cluster.warm(source, key="paths")
        connect = functools.cache(lambda: pool.enter_context(stoker.connect(address, token=pool.token)))
        yield lambda: load(source, workload, cluster=connect(), key="paths")


@contextlib.contextmanager
def load(source: Any, workload: Workload, **options: Any) -> Iterator[Any]:
    import stoker

    pad = workload.collate is collates.padded
    with stoker.Loader(source, workload.batch_size, collate="pad" if pad else "stack", **options) as loader:
        yield ((*tokens, labels) for tokens, labels in loader) if pad else iter(loader)
