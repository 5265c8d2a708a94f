"""What no loader can avoid, and nothing else.

Mostly it is a bare process on each core that calls the source for each sample, writes as many bytes, and
touches a batch's pages, with nobody to tell. The processes start together, and all work until the last has
stopped its clock.

Compiled code gathers samples faster than NumPy can. So small ones are written to shared memory in one copy
for each batch. Large ones are all copied to the same row, which stays in the CPU's cache.

In the training loop it is the step alone, on a batch in hand, or any faster step of the same round. Under
skew even a perfect loader waits for a slow sample among the first, so there the workers are bare threads that
take the samples in order, any distance ahead. Start-up has no ceiling.
"""

import collections
import gc
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.pool import PATIENCE_SECONDS
from benchmarks.race.collates import Empty, Slots
from benchmarks.race.trial import ALL_CPU, MEMORY, Trainer, train
from benchmarks.race.workloads import Batches, Workload
from benchmarks.runner import Values
from benchmarks.throughput import WARM_UP, rates, repeat_for
from benchmarks.trainer import touch
from benchmarks.tree import Tree

TITLE, PACKAGE, IMPORTS = "Ceiling", "numpy", ()

Step = tuple[int, int]  # the samples and the bytes that it made


def variants(workload: Workload) -> list[str]:
    if workload.steps:
        return ["bare threads"]
    return [] if workload.loaders else ["the step alone" if workload.step else "bare processes"]


def trial(workload: Workload, seconds: float, tree: Tree) -> Values:
    source = workload.make_source()
    if workload.steps:
        with ThreadPoolExecutor(workload.workers) as threads:
            samples = threads.map(source.__getitem__, range(workload.steps * workload.batch_size))
            groups = zip(*[samples] * workload.batch_size, strict=True)
            trainer = Trainer(map(workload.collated, groups), workload, tree)
            trainer.step()
            return train(trainer, workload, seconds) | {MEMORY: tree.megabytes()}
    if workload.step:
        trainer = Trainer(itertools.repeat(Batches(source, workload)[0]), workload, tree)
        return train(trainer, workload, seconds) | {MEMORY: tree.megabytes()}
    return side_by_side(lambda: collate(source, workload), workload.workers, seconds, tree)


def side_by_side(begin: Callable[[], Iterator[Step]], count: int, seconds: float, tree: Tree) -> Values:
    """`begin` is a generator function, which each of `count` processes runs until it is closed."""
    context = multiprocessing.get_context("fork")
    together, results, stop = context.Barrier(count), context.Queue(), context.RawValue("b", 0)
    arguments = begin, seconds, together, results, stop
    processes = [context.Process(target=work, args=arguments, daemon=True) for _ in range(count)]
    for process in processes:
        process.start()
    each = [results.get(timeout=seconds + PATIENCE_SECONDS) for _ in processes]
    megabytes = tree.megabytes()
    stop.value = 1
    for process in processes:
        process.join()
        if process.exitcode:
            raise AssertionError(f"a bare process exited with status {process.exitcode}")
    return {name: sum(values[name] for values in each) for name in each[0]} | {MEMORY: megabytes}


class Ungathered(Batches):
    """Calls the source and writes as many bytes as a batch has, but gives a batch that was made earlier."""

    def __init__(self, source: Any, workload: Workload, empty: Empty) -> None:
        super().__init__(source, workload, empty)
        batches = [Batches(source, workload)[number] for number in range(16)]  # padded ones differ in size
        self._ready = [(each, np.frombuffer(b"".join(each), np.uint8)) for each in batches]

    def __getitem__(self, number: int) -> list[np.ndarray]:
        collections.deque(
            map(self.source.__getitem__, range(number * self.size, (number + 1) * self.size)), 0
        )
        batch, data = self._ready[number % len(self._ready)]
        self.empty(data.shape, data.dtype)[:] = data
        return batch


class InOneRow(Batches):
    """Calls the source and copies each sample, but gives a batch that was made earlier."""

    def __init__(self, source: Any, workload: Workload, empty: Empty) -> None:
        super().__init__(source, workload, empty)
        self._ready, self._row = Batches(source, workload, empty)[0], np.empty_like(source[0][0])

    def __getitem__(self, number: int) -> list[np.ndarray]:
        for index in range(number * self.size, (number + 1) * self.size):
            self._row[...] = self.source[index][0]
        return self._ready


def collate(source: Any, workload: Workload) -> Iterator[Step]:
    slots = Slots(2)
    slots.turn()
    batches = (InOneRow if workload.large else Ungathered)(source, workload, slots.empty)
    for number in itertools.count():
        slots.turn()
        yield workload.batch_size, touch(batches[number])


def work(begin: Callable[[], Any], seconds: float, together: Any, results: Any, stop: Any) -> None:
    gc.disable()
    steps, made = begin(), []
    next(steps)  # with its set-up
    together.wait(PATIENCE_SECONDS)
    repeat_for(seconds * WARM_UP, steps.__next__, 2)
    cpu_before = time.process_time()
    _, elapsed = repeat_for(seconds, lambda: made.append(next(steps)), 1)
    cpu = time.process_time() - cpu_before
    samples, size = map(sum, zip(*made, strict=True))
    results.put(rates(1 / elapsed, samples, size) | {ALL_CPU: cpu / samples * 1e6 / together.parties})
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not stop.value and time.monotonic() < deadline:
        next(steps)
    steps.close()
