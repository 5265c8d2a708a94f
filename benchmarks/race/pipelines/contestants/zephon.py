"""Zephon: its engine, on threads or inline. On processes it starts much later, and is slower.

It fetches a row group at a time. It flushes its packer after each chunk of as many records, as Stoker does
after a window, since a resume replays from the last flush. A run that is to be resumed has two lanes.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.corpus import cache
from benchmarks.corpus.documents import ROW_GROUP, TEXT, TOKENS
from benchmarks.race.pipelines.job import BUFFER, ROW, SEED, Job, Loading, Named
from benchmarks.race.workloads import INLINE, THREADS, Workload

TITLE, PACKAGE, IMPORTS = "Zephon", "zephon", ("zephon.pipeline", "zephon.io", "zephon.work", "pandas")
ELASTIC = True


def variants(workload: Workload) -> list[str]:
    return {TEXT: [THREADS], TOKENS: [THREADS, INLINE], None: []}[workload.column]


def notes(workload: Workload) -> list[str]:
    if not workload.column:
        return ["has no reader of tar"]
    if workload.depth:
        return ["resumes on world sizes that divide the number of lanes, which was fixed at 2"]
    return ["gives no segments, drops the part of a row at each flush, and has an index made off the clock"]


def converted(job: Job) -> Path:
    def write(folder: Path) -> None:
        from zephon.build_index import build_index

        cache.multiply(list(map(Path, job.paths)), folder, len(job.paths))
        build_index("parquet", folder, progress=False)

    return cache.folder(f"{job.data.name}-{job.column}-zephon", write)


def arrays(batch: Any) -> tuple[np.ndarray, np.ndarray]:
    made = batch.to_training(tokens_field=TOKENS, dtype=np.int32)
    return made["input_ids"], made["positions"]


@contextlib.contextmanager
def load(job: Job) -> Iterator[Loading]:
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    workers = job.workload.workers
    work = StaticMixtureWorkSource(
        [Dataset.from_path("all", str(converted(job)), fmt="parquet")],
        {"all": 1.0},
        chunk_size=min(ROW_GROUP, job.data.per_file),
        seed=SEED,
        shuffle_block_size=BUFFER,
        exhausted_policy="repeat",
    )
    pipeline = Pipeline(work).fetch(parallelism=workers, max_batch=ROW_GROUP)
    if job.tokens_of.tokenise:
        pipeline = pipeline.map_transform(Named(job.tokens_of), parallelism=workers)
    pipeline = pipeline.pack_flat(ROW, algorithm="wrap", tokens_field=TOKENS).batch(job.workload.batch_size)
    pipeline = pipeline.options(
        runner=job.variant,
        flush_every_k_chunks=1,
        canonical_replicas=2 if job.workload.depth else 1,
        world_size=job.world,
        aggregate_dir=str(Path("zephon-states").absolute()),
        shutdown_mode="hard",
        auto_validation="off",
    )
    if job.state:
        pipeline.restore(job.state)
    with contextlib.closing(iter(pipeline)) as batches:
        yield Loading(map(arrays, batches), pipeline.checkpoint)
