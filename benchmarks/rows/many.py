"""10,000 Parquet shards, as one source and as a mix of 100: the first batch, and memory.

A shard is random tokens, which are packed into rows of 2,048, shuffled. Files that any process opens are
counted until the first batch is in hand. The four passes are over 1,000 shards, to save minutes. Memory is
the median of a pass's readings, and "level" is taken as within 5%.

Then the mix reads 10,000 larger shards, with the default `memory` and with a low one. What those add to the
small shards' memory, at its most, must be within that setting. It all runs once.
"""

import contextlib
import importlib.util
import math
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contestants import STOKER
from benchmarks.corpus import cache
from benchmarks.corpus.documents import TOKENS, TokensOf
from benchmarks.report import Figure, Target
from benchmarks.rows import _opens
from benchmarks.runner import Runner, UnavailableError, Values
from benchmarks.tree import Tree

ROW, BATCH_SIZE, RECORD = 2048, 32, 512  # a record's tokens
SMALL, LARGE = 4, 256  # the records of a shard
PASSES, READINGS = 4, 8
SETTING = 128 << 20
OPENED, FIRST_BATCH, MOST, RATE = "files opened", "s to the first batch", "MB at most", "rows/s"


def measure(runner: Runner) -> list[Figure]:
    if not importlib.util.find_spec("pyarrow"):
        raise UnavailableError("it needs pyarrow")
    sources, each, fewer = (2, 64, 16) if runner.quick else (100, 100, 10)
    steps, figures = math.ceil(sources * fewer * SMALL * RECORD / ROW / BATCH_SIZE), []

    def run(each: int, records: int, mixed: bool, **arguments: Any) -> Values:
        return runner.run(trial, STOKER, folder=str(shards(sources, each, records)), mixed=mixed, **arguments)

    for mixed, case in (False, "one source"), (True, f"{sources} sources"):
        start = run(each, SMALL, mixed, steps=1, passes=1)
        passes, level = run(fewer, SMALL, mixed, steps=steps, passes=PASSES), Target("ratio", "<=", 1.05)
        last = f"MB in pass {PASSES}"
        figures += [
            Figure(f"{OPENED}, {case}", start[OPENED], "all", sources * each, Target("ratio", "<", 1)),
            Figure(f"{FIRST_BATCH}, {case}", start[FIRST_BATCH]),
            Figure(f"{last}, {case}", passes[last], "in pass 2", passes["MB in pass 2"], level),
        ]
    free, held = (run(each, LARGE, True, steps=4, passes=1, memory=size) for size in (None, SETTING))
    more, setting = "MB more for large shards", f"memory={SETTING >> 20} MiB"
    within = "the setting", SETTING / 1e6, Target("ratio", "<=", 1)
    return [
        *figures,
        Figure(f"{more}, by default", free[MOST] - start[MOST]),
        Figure(f"{more}, {setting}", held[MOST] - start[MOST], *within),
        *(Figure(f"{name}, {setting}", held[name], "by default", free[name]) for name in (FIRST_BATCH, RATE)),
    ]


def shards(sources: int, each: int, records: int) -> Path:
    """A folder for each source."""

    def write(folder: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        tokens = np.random.default_rng(0).integers(1, 50_000, records * RECORD, np.int32)
        column = pa.FixedSizeListArray.from_arrays(tokens, RECORD)
        pq.write_table(pa.table({TOKENS: column}), original := folder / "original.parquet")
        for number in range(sources):
            cache.multiply([original], folder / f"source-{number}", each)
        original.unlink()

    return cache.folder(f"shards-{sources}-{each}-{records}", write)


def trial(
    contestant: str, folder: str, mixed: bool, steps: int, passes: int, memory: int | None = None
) -> Values:
    """`steps` are those of a pass."""
    import stoker

    folders, tree = sorted(Path(folder).iterdir()), Tree()
    with contextlib.ExitStack() as stack:
        with _opens.watching(folders) as opened:
            started = time.perf_counter()
            sources = {each.name: stoker.read(each) for each in folders}
            records = stoker.mix(sources, dict.fromkeys(sources, 1)) if mixed else stoker.read(folder)
            rows = records.map(TokensOf()).pack(ROW)
            loader = stoker.Loader(
                rows, BATCH_SIZE, shuffle=True, drop_last=True, steps=math.inf, memory=memory
            )
            batches = iter(stack.enter_context(loader))
            take(batches, 1)
            values = {FIRST_BATCH: time.perf_counter() - started, OPENED: opened()}
        readings, seconds, stride = [tree.megabytes()], 0.0, math.ceil(steps / READINGS)
        for number in range(1, passes + 1):
            for _ in range(0, steps, stride):
                seconds += take(batches, stride)
                readings.append(tree.megabytes())
            values[f"MB in pass {number}"] = statistics.median(readings[-math.ceil(steps / stride) :])
    return values | {MOST: max(readings), RATE: (len(readings) - 1) * stride * BATCH_SIZE / seconds}


def take(batches: Any, steps: int) -> float:
    """The seconds that they took."""
    started = time.perf_counter()
    for _ in range(steps):
        segments = next(batches)["segments"]
        if segments.shape != (BATCH_SIZE, ROW) or np.any(segments[:, -1] != ROW // RECORD):
            raise AssertionError(f"a batch is not {BATCH_SIZE} rows of {ROW // RECORD} records")
    return time.perf_counter() - started
