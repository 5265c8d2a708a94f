"""A round trip of 40 ms to a worker: the rate beside that without delay, and what `stats()` blames.

Both of the worker's ports are behind a proxy, with the delay and without it. Its 4 executors make batches of
8 tiny samples that sleep 2 ms each. Sleeps set the pace, so each case runs once. With `prefetch=1` the round
trip has to be the limit, and `stats()` has to name it.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import stoker
from benchmarks import sources, throughput
from benchmarks.pool import Pool
from benchmarks.report import Figure, Target
from benchmarks.rows import _delay
from benchmarks.runner import Runner, Values
from benchmarks.trainer import verify
from stoker.reporting.bottleneck import CAUSES

ROUND_TRIP, SAMPLE_SECONDS = 0.04, 0.002
EXECUTORS, BATCH_SIZE = 4, 8
INDEXED, STREAMS, NARROW = "indexed", "streams", "prefetch=1"
SHARES = {INDEXED: 0.95, STREAMS: 0.9}
LIMITS = [None, *CAUSES]  # a trial gives only numbers


def measure(runner: Runner) -> list[Figure]:
    run = functools.partial(runner.run, trial, seconds=0.3 if runner.quick else 2)
    figures = []
    for case, share in SHARES.items():
        near, far = run(case, round_trip=0), run(case, round_trip=ROUND_TRIP)
        label = f"samples/s, {case} (limit: {LIMITS[int(far['limit'])]})"
        figures.append(
            Figure(label, far["samples/s"], "no delay", near["samples/s"], Target("ratio", ">=", share))
        )
    limit = LIMITS[int(run(NARROW, round_trip=ROUND_TRIP)["limit"])]
    label = f"network named, {NARROW} (limit: {limit})"
    return [*figures, Figure(label, int(limit == "network"), target=Target("value", "=", 1))]


def trial(contestant: str, round_trip: float, seconds: float) -> Values:
    indexed = sources.Sleepy(SAMPLE_SECONDS)

    def stream(index: int, count: int) -> Iterator[Any]:
        """Together the streams give the indexed source's batches."""
        for first in itertools.count(index * BATCH_SIZE, count * BATCH_SIZE):
            yield from (indexed[first + row] for row in range(BATCH_SIZE))

    source = stoker.Streams(stream, EXECUTORS) if contestant == STREAMS else indexed
    with Pool() as pool:
        listening = pool.start(EXECUTORS).listening()
        port = int(listening["address"].rpartition(":")[2])
        with (
            _delay.proxy([port, listening["data_port"]], round_trip),
            stoker.connect(f"tcp://{_delay.HOST}:{port}", token=pool.token) as cluster,
            stoker.Loader(
                source, BATCH_SIZE, cluster=cluster, prefetch=1 if contestant == NARROW else None
            ) as loader,
        ):
            step = iter(loader).__next__
            step()
            warm_steps, _ = throughput.repeat_for(seconds / 2, step, EXECUTORS)
            steps, elapsed = throughput.repeat_for(seconds, step, EXECUTORS)
            limit = loader.stats()["limit"]
            verify(step(), indexed, (1 + warm_steps + steps) * BATCH_SIZE, BATCH_SIZE)
    return {"samples/s": steps * BATCH_SIZE / elapsed, "limit": LIMITS.index(limit)}
