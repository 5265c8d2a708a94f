"""Stoker with its default settings. It is told the number of workers only where the workload fixes it.

For the warm start, a `stoker worker` already has the job, under a key. Connecting is on the clock.
Ranks share one worker over ipc://, and name their source by a Factory. When cold, its start is on the clock.
"""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.pool import Pool
from benchmarks.race import collates
from benchmarks.race.ranks import OpenRank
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
def node(workload: Workload) -> Iterator[tuple[OpenRank, float]]:
    """How a rank opens its loader, and the seconds that count before the ranks start."""
    import stoker

    source = stoker.Factory(workload.make_source.func, workload.make_source.args)

    @contextlib.contextmanager
    def open_rank(rank: int) -> Iterator[Any]:
        with (
            stoker.connect(address, token=pool.token) as cluster,
            load(source, workload, cluster=cluster, shard=(rank, workload.loaders)) as batches,
        ):
            yield batches

    with Pool() as pool:
        started = time.perf_counter()
        address = pool.start(workload.workers, None).address()
        seconds = time.perf_counter() - started
        if workload.peers_from:
            with stoker.connect(address, token=pool.token) as cluster:
                cluster.warm(source)
        yield open_rank, 0.0 if workload.peers_from else seconds


@contextlib.contextmanager
def load(source: Any, workload: Workload, **options: Any) -> Iterator[Any]:
    import stoker

    pad = workload.collate is collates.padded
    with stoker.Loader(source, workload.batch_size, collate="pad" if pad else "stack", **options) as loader:
        yield ((*tokens, labels) for tokens, labels in loader) if pad else iter(loader)
