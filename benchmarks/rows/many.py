"""10,000 Parquet shards, as one source and as a mix of 100: the first batch, and memory.

A shard is random tokens, which are packed into rows of 2,048, shuffled. Files that any process opens are
counted until the first batch is in hand. The shards are small, so that three passes are quick. Memory is the
median of a pass's readings, and "level" is taken as within 5%.

Then the mix reads larger shards, with the default `memory` and with a low one. What those add to the small
shards' memory, at its most, must be within that setting. It all runs once.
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
PASSES, READINGS = 3, 8
SETTING = 128 << 20
OPENED, FIRST_BATCH, MOST, RATE = "files opened", "s to the first batch", "MB at most", "rows/s"


def measure(runner: Runner) -> list[Figure]:
    if not importlib.util.find_spec("pyarrow"):
        raise UnavailableError("it needs pyarrow")
    sources, each = (2, 64) if runner.quick else (100, 100)
    small, large = (str(shards(sources, each, records)) for records in (SMALL, LARGE))
    steps, figures, results = math.ceil(sources * each * SMALL * RECORD / ROW / BATCH_SIZE), [], {}
    for mixed, case in (False, "one source"), (True, f"{sources} sources"):
        values = results[mixed] = runner.run(
            trial, STOKER, folder=small, mixed=mixed, steps=steps, passes=PASSES
        )
        last, level = values[f"MB in pass {PASSES}"], Target("ratio", "<=", 1.05)
        figures += [
            Figure(f"{OPENED}, {case}", values[OPENED], "all", sources * each, Target("ratio", "<", 1)),
            Figure(f"{FIRST_BATCH}, {case}", values[FIRST_BATCH]),
            Figure(f"MB in pass {PASSES}, {case}", last, "in pass 1", values["MB in pass 1"], level),
        ]
    arguments = {"folder": large, "mixed": True, "steps": 2 if runner.quick else 24, "passes": 1}
    free, held = (runner.run(trial, STOKER, **arguments, memory=memory) for memory in (None, SETTING))
    base, setting, within = results[True][MOST], f"memory={SETTING >> 20} MiB", Target("ratio", "<=", 1)
    return [
        *figures,
        Figure("MB more for large shards, by default", free[MOST] - base),
        Figure(
            f"MB more for large shards, {setting}", held[MOST] - base, "the setting", SETTING / 1e6, within
        ),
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
            loader = stoker.Loader(rows, BATCH_SIZE, shuffle=True, steps=math.inf, memory=memory)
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
