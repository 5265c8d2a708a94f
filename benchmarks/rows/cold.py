"""8 ranks at once on 2 cold workers: set-ups on each worker, and the time beside a single set-up.

The source is a Factory that builds a million strings and sleeps for 1.5 s, so two set-ups in a row cannot
meet the target. The workers listen already, and the ranks have done their imports and wait at a barrier. The
clock runs from there until every rank has a batch, and until every worker has finished a set-up. The ceiling
builds the source once in a bare process.
"""

import contextlib
import multiprocessing
import tempfile
import time
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

from benchmarks import sources
from benchmarks.contestants import CEILING, STOKER, WORKERS, prepare
from benchmarks.pool import PATIENCE_SECONDS, Pool, address_of, wait_for
from benchmarks.report import Figure, Target
from benchmarks.runner import Runner, Values
from benchmarks.trainer import verify

RANKS, PODS, BATCH_SIZE = 8, 2, 64
SET_UPS, SINGLE = "most set-ups on a worker", "a single set-up"
ALL_RANKS, ALL_PODS = "until all ranks have a batch, s", "until all workers are set up, s"


def measure(runner: Runner) -> list[Figure]:
    strings, sleep = (10_000, 0.2) if runner.quick else (1_000_000, 1.5)
    results = runner.compare(trial, [STOKER, CEILING], once=[CEILING], strings=strings, sleep=sleep)
    ours, single, target = results[STOKER], results[CEILING][SINGLE], Target("excess", "<=", 1)
    return [
        Figure(SET_UPS, ours[SET_UPS], target=Target("value", "=", 1)),
        *(Figure(name, ours[name], SINGLE, single, target) for name in (ALL_RANKS, ALL_PODS)),
    ]


def trial(contestant: str, strings: int, sleep: float) -> Values:
    if contestant == CEILING:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            started = time.monotonic()
            sources.Costly(strings, sleep)
            return {SINGLE: finished_at(Path(folder)) - started}

    fork = multiprocessing.get_context("fork")
    barrier, times = fork.Barrier(RANKS + 1, timeout=PATIENCE_SECONDS), fork.SimpleQueue()
    with Pool() as pool:
        workers = [pool.start(WORKERS) for _ in range(PODS)]
        prepare(contestant)
        arguments = address_of(workers), pool.token, (strings, sleep), barrier, times
        ranks = [fork.Process(target=train, args=(rank, *arguments)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        barrier.wait()
        all_set_up = max(finished_at(worker.folder) for worker in workers)
        barrier.wait()
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks):
            raise RuntimeError("a rank failed")
        set_ups = max((worker.folder / sources.Costly.BEGUN).stat().st_size for worker in workers)
    starts, ends = zip(*(times.get() for _ in ranks), strict=True)
    return {SET_UPS: set_ups, ALL_RANKS: max(ends) - min(starts), ALL_PODS: all_set_up - min(starts)}


def train(rank: int, address: str, token: str, cost: tuple[int, float], barrier: Barrier, times: Any) -> None:
    import stoker

    source = stoker.Factory(sources.Costly, cost)
    barrier.wait()
    started = time.monotonic()
    with (
        stoker.connect(address, token=token) as cluster,
        stoker.Loader(source, BATCH_SIZE, cluster=cluster, shard=(rank, RANKS)) as loader,
    ):
        batch = next(iter(loader))
        times.put((started, time.monotonic()))
        barrier.wait()  # no rank closes while the clock runs
    verify(batch, sources.Strings(RANKS * BATCH_SIZE), rank * BATCH_SIZE, BATCH_SIZE)


def finished_at(folder: Path) -> float:
    """When the first set-up in `folder` finished. Waits for that."""
    notes = folder / sources.Costly.FINISHED
    return float(wait_for("a set-up to finish", lambda: notes.exists() and notes.read_text().split())[0])
