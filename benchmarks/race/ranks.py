"""A trial on several ranks that each need the same costly source: the time until all have a batch.

The ranks have done their imports, and start together. A peer's rank builds the source and spawns its workers.
A contestant with `node(workload)` opens its ranks' loaders in its own way.
"""

import contextlib
import functools
import multiprocessing
import multiprocessing.connection
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from benchmarks.pool import PATIENCE_SECONDS
from benchmarks.race import check
from benchmarks.race.sources import Paths
from benchmarks.race.workloads import CUT_OFF, FIRST_BATCH, Workload
from benchmarks.runner import Values
from benchmarks.trainer import touch

CUT_OFF_SECONDS = 25
CLOSING_SECONDS = 2  # for the ranks to remove their shared memory; some peers hang in closing

OpenRank = Callable[[int], AbstractContextManager[Iterator[Any]]]


@contextlib.contextmanager
def run(contestant: ModuleType, variant: str, workload: Workload) -> Iterator[Values]:
    """Ranks that do not close in time are killed, and the host ends what they leave."""
    fork, count = multiprocessing.get_context("fork"), workload.loaders
    with contextlib.ExitStack() as stack:
        open_rank, earlier = functools.partial(build_and_open, contestant, variant, workload), 0.0
        if node := getattr(contestant, "node", None):
            open_rank, earlier = stack.enter_context(node(workload))
        pipes, sentinels = [], []
        for rank in range(count):
            pipe, theirs = map(stack.enter_context, fork.Pipe())
            process = fork.Process(target=train, args=(open_rank, rank, workload, theirs))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(pipe)
            sentinels.append(process.sentinel)
            theirs.close()
        for pipe in pipes:
            pipe.recv()
        for pipe in pipes:
            pipe.send("start")
        spans = gather(pipes, sentinels)
        if len(spans) < count:
            yield {FIRST_BATCH: CUT_OFF_SECONDS + earlier, CUT_OFF: count - len(spans)}
        else:
            starts, ends = zip(*spans, strict=True)
            yield {FIRST_BATCH: max(ends) - min(starts) + earlier}
            for pipe in pipes:
                pipe.send("close")
            deadline = time.monotonic() + CLOSING_SECONDS
            for sentinel in sentinels:
                multiprocessing.connection.wait([sentinel], deadline - time.monotonic())


def gather(pipes: list[Any], sentinels: list[int]) -> list[tuple[float, float]]:
    """When each rank began and had its batch, for those that are in time."""
    deadline, spans = time.monotonic() + CUT_OFF_SECONDS, []
    while pipes and (
        ready := multiprocessing.connection.wait(pipes + sentinels, deadline - time.monotonic())
    ):
        for pipe in [each for each in ready if each in pipes]:
            pipes.remove(pipe)
            if isinstance(span := pipe.recv(), str):
                raise RuntimeError(f"a rank failed: {span}")
            spans.append(span)
        if any(each in sentinels for each in ready):
            raise RuntimeError("a rank died")
    return spans


@contextlib.contextmanager
def build_and_open(contestant: ModuleType, variant: str, workload: Workload, rank: int) -> Iterator[Any]:
    multiprocessing.set_start_method(workload.start_method, force=True)  # SPDL's locks follow the default
    with (
        contestant.opener(workload.make_source(), workload, variant) as open_loader,
        open_loader() as batches,
    ):
        yield batches


def train(open_rank: OpenRank, rank: int, workload: Workload, pipe: Any) -> None:
    signal.alarm(2 * PATIENCE_SECONDS)  # ends this process if the trial has died
    reference = Paths(workload.loaders * workload.batch_size)
    pipe.send("ready")
    pipe.recv()
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        try:
            batch = next(stack.enter_context(open_rank(rank)))
            touch(batch)
            ended = time.monotonic()
            check.contents(batch, reference, workload, None)
        except Exception as error:
            pipe.send(repr(error))
            raise
        pipe.send((started, ended))
        pipe.recv()  # no rank closes while the clock runs
