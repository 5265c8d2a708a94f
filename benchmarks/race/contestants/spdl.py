"""SPDL: forked subprocesses that each have a `SharedMemorySegmentPool`, or a pipeline of threads.

Both make a whole batch in one call, with a NumPy collate. A subprocess collates into the same memory each
time, since the pool takes a copy. Under skew the threads take single samples, with 256 in flight.
"""

import contextlib
import functools
import itertools
import mmap
import multiprocessing
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.race.collates import Slots
from benchmarks.race.workloads import THREADS, Batches, Workload

TITLE, PACKAGE, IMPORTS = "SPDL", "spdl", ("spdl.pipeline",)
SUBPROCESSES = "subprocesses"


def variants(workload: Workload) -> list[str]:
    return [THREADS] if workload.name == "skew" else [SUBPROCESSES, THREADS]


@contextlib.contextmanager
def opener(source: Any, workload: Workload, variant: str) -> Iterator[Any]:
    if variant == THREADS:
        yield functools.partial(threads, source, workload)
    else:
        sample = sum(leaf.nbytes for leaf in workload.collated([source[0]]))
        segment = max(sample * workload.batch_size * 9 // 8, 4 << 20)  # the longest texts fit the least
        yield functools.partial(subprocesses, source, workload, segment)


def share(source: Any, workload: Workload, worker: int, over: Any) -> Iterator[Any]:
    yield "begun"
    slots = Slots(1)
    batches = Batches(source, workload, slots.empty)
    for number in range(worker, len(batches), workload.workers):
        if over[0]:
            return
        slots.turn()
        yield batches[number]


@contextlib.contextmanager
def subprocesses(source: Any, workload: Workload, segment: int) -> Iterator[Any]:
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    depth = 1 if workload.name == "ready" else 3
    over = multiprocessing.RawArray("b", 1) if workload.ranks else mmap.mmap(-1, 1)  # spawning pickles it
    iterables = [
        iterate_in_subprocess(
            functools.partial(share, source, workload, worker, over),
            buffer_size=depth,
            mp_context=workload.start_method,
            arena=SharedMemorySegmentPool(segment, depth + 2),
        )
        for worker in range(workload.workers)
    ]
    iterators = list(map(iter, iterables))
    for iterator in iterators:
        next(iterator)  # a subprocess begins only when it is first asked
    try:
        yield map(next, itertools.cycle(iterators))
    finally:  # a subprocess that is stopped before its end takes seconds over it
        over[0] = 1
        for _ in itertools.chain(*iterators):
            pass


@contextlib.contextmanager
def threads(source: Any, workload: Workload) -> Iterator[Any]:
    from spdl.pipeline import PipelineBuilder

    skew, workers = workload.name == "skew", workload.workers
    items, executor = source if skew else Batches(source, workload), ThreadPoolExecutor(workers)
    over = threading.Event()
    builder = PipelineBuilder().add_source(
        itertools.takewhile(lambda _: not over.is_set(), itertools.count())
    )
    builder.pipe(
        lambda index: None if over.is_set() else items[index],
        concurrency=256 if skew else workers + 1,
        executor=executor,
        output_order="input",
    )
    if skew:
        builder.aggregate(workload.batch_size).pipe(workload.collated)
    pipeline = builder.add_sink(3).build(
        num_threads=1, max_failures=0, task_hook_factory=lambda _: [], use_thread_output_queue=True
    )
    with executor, pipeline.auto_stop():
        batches = iter(pipeline)
        try:
            yield batches
        finally:  # a pipeline that is stopped before its end takes seconds over it
            over.set()
            for _ in batches:
                pass
