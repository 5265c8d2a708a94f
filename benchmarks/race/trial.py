"""One contestant on one workload. All of a cell's figures come from the same trial.

The clock of a steady trial starts after a warm-up at the same pace, so the queue of prefetched batches is as
full at its end as at its start. It runs for whole rounds of one batch a worker, since workers deliver in
bursts. The trainer's CPU is that of all the process's threads, less what the trainer itself spends on its
step and on touching pages. Memory is read when the clock stops, with the loader still open.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from benchmarks.race import check, ranks
from benchmarks.race.workloads import FIRST_BATCH, STALL, Workload
from benchmarks.runner import Values
from benchmarks.throughput import WARM_UP, rates, repeat_for
from benchmarks.trainer import touch
from benchmarks.tree import Tree

CPU, MEMORY, STALLED, LONGEST = "trainer CPU, ms", "PSS, MB", "stalled, %", "longest stall, ms"

ALL_CPU = "all CPU, us"
RING_ROUNDS = 4  # before the warm-up, so that every buffer of a deep ring has had its page faults


class Trainer:
    def __init__(self, batches: Iterator[Sequence[Any]], workload: Workload, tree: Tree) -> None:
        self._batches, self._workload, self._tree = batches, workload, tree
        self.firsts: list[int] = []
        self._waits: list[float] = []
        self._samples, self._bytes, self._own_cpu = 0, 0, 0.0

    def start_clock(self) -> None:
        self._all_cpu, self._waits = self._tree.cpu_clock(), []
        self._samples, self._bytes, self._own_cpu = 0, 0, 0.0
        self._cpu_before, self._started = time.process_time(), time.perf_counter()

    def take(self) -> None:
        asked = time.perf_counter()
        self.batch = next(self._batches)
        self._waits.append(time.perf_counter() - asked)

    def use(self) -> None:
        before = time.thread_time()
        self._bytes += touch(self.batch)
        self._samples += self.count()
        if self._workload.step:
            self._workload.step()
        self._own_cpu += time.thread_time() - before

    def count(self) -> int:
        """The samples of the batch in hand."""
        self.firsts.append(int(self.batch[-1][0]))
        return self._workload.batch_size

    def step(self) -> None:
        self.take()
        self.use()

    def stop_clock(self) -> Values:
        elapsed, steps = time.perf_counter() - self._started, len(self._waits)
        return rates(1 / elapsed, self._samples, self._bytes) | {
            STALL: sum(self._waits),
            STALLED: sum(self._waits) / elapsed * 100,
            LONGEST: max(self._waits) * 1e3,
            CPU: (time.process_time() - self._cpu_before - self._own_cpu) / steps * 1e3,
            ALL_CPU: self._all_cpu() / self._samples * 1e6,
        }


@contextlib.contextmanager
def run(
    contestant: ModuleType, variant: str, workload: Workload, seconds: float, tree: Tree
) -> Iterator[Values]:
    """Gives the figures before the loader is closed, which some peers can hang in.

    With no `seconds`, the trial ends with the first batch.
    """
    if workload.ranks:
        with ranks.run(contestant, variant, workload) as values:
            yield values
        return
    if own := getattr(contestant, "trial", None):
        yield own(workload, seconds, tree)
        return
    source = workload.make_source()
    ordered = getattr(contestant, "ORDERED", True)
    with contestant.opener(source, workload, variant) as open_loader, contextlib.ExitStack() as stack:

        def start() -> Iterator[Any]:
            return stack.enter_context(open_loader())

        if workload.loaders:
            yield start_up(start, source, workload, tree, ordered)
            return
        started = time.perf_counter()
        trainer = Trainer(start(), workload, tree)
        trainer.take()
        values = {FIRST_BATCH: time.perf_counter() - started}
        trainer.use()
        if seconds:
            values |= train(trainer, workload, seconds) | {MEMORY: tree.megabytes()}
        check.order(trainer.firsts, workload.batch_size, ordered)
        check.contents(trainer.batch, source, workload, trainer.firsts[-1] if ordered else None)
        yield values


def train(trainer: Trainer, workload: Workload, seconds: float) -> Values:
    if workload.steps:
        trainer.start_clock()
        for _ in range(workload.steps - 1):
            trainer.step()
    else:
        burst = 1 if workload.step else workload.workers
        for _ in range(RING_ROUNDS * burst if workload.limit == "loader" else 0):
            trainer.step()
        repeat_for(seconds * WARM_UP, trainer.step, burst)
        trainer.start_clock()
        repeat_for(seconds, trainer.step, burst)
    return trainer.stop_clock()


def start_up(start: Callable[[], Any], source: Any, workload: Workload, tree: Tree, ordered: bool) -> Values:
    """All the loaders are started before any is waited for."""
    cpu_before, started = time.process_time(), time.perf_counter()
    loaders = [start() for _ in range(workload.loaders)]
    batches = [next(loader) for loader in loaders]
    for batch in batches:
        touch(batch)
    elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu_before
    values = {FIRST_BATCH: elapsed, CPU: cpu / len(batches) * 1e3, MEMORY: tree.megabytes()}
    for batch in batches:
        check.contents(batch, source, workload, 0 if ordered else None)
    return values
