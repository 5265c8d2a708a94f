"""JPEGs from tar shards, whose decoding sleeps for 20 ms, at batch 8, on 1, 4 and 16 workers of one executor.

It is `scale` for a pipeline. There are 8 shards, so the records must leave the workers that read them. A
sample is the checksum of its JPEG and its label, which must agree. It runs once.
"""

import functools
import math
import zlib
from typing import Any

import numpy as np

from benchmarks.contestants import STOKER
from benchmarks.corpus.photographs import Photographs, checksum_slowly
from benchmarks.pool import Pool
from benchmarks.report import Figure, Target
from benchmarks.rows.scale import BATCH_SIZE, SAMPLE_SECONDS, label
from benchmarks.runner import Runner, Values
from benchmarks.throughput import repeat_for
from benchmarks.tree import Tree


def measure(runner: Runner) -> list[Figure]:
    counts, seconds = ([1, 2], 0.1) if runner.quick else ([1, 4, 16], 2)
    ours = runner.run(trial, STOKER, counts=counts, seconds=seconds, quick=runner.quick)
    target = Target("ratio", ">=", 0.9)
    return [
        *(Figure(label(n), ours[label(n)], "linear", n * ours[label(1)], target) for n in counts[1:]),
        Figure(label(1), ours[label(1)], "the sleep alone", 1 / SAMPLE_SECONDS),
    ]


def trial(contestant: str, counts: list[int], seconds: float, quick: bool) -> Values:
    import stoker

    photographs, tree, rates = Photographs().shrunk() if quick else Photographs(), Tree(), {}
    source = stoker.read(photographs.paths()).map(functools.partial(checksum_slowly, SAMPLE_SECONDS))
    checksums = np.array(list(map(zlib.crc32, photographs.jpegs())))
    with Pool() as pool:
        workers = [pool.start(1) for _ in range(max(counts))]
        with pool.warm_loader(workers, source, BATCH_SIZE):
            tree.settle()  # after a cold job, each worker starts a new standby interpreter
        for count in counts:
            with pool.warm_loader(
                workers[:count], source, BATCH_SIZE, shuffle=True, steps=math.inf
            ) as loader:
                rates[label(count)] = rate(iter(loader), checksums, seconds)
    return rates


def rate(batches: Any, checksums: np.ndarray, seconds: float) -> float:
    def step() -> None:
        found, labels = next(batches)
        if len(labels) != BATCH_SIZE or not np.array_equal(found, checksums[labels]):
            raise AssertionError("a batch has JPEGs with other labels than their own")

    step()
    repeat_for(seconds / 2, step)
    steps, elapsed = repeat_for(seconds, step)
    return steps * BATCH_SIZE / elapsed
