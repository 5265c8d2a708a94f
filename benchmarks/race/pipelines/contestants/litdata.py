"""LitData, on chunks in its own format: its Pipeline for rows, and its StreamingDataLoader for images.

The Pipeline has a lane for each core. `batch_decode` is off, since its shuffle then decodes 256 records for
each that it takes. TokensLoader is left out: it serves blocks that were packed in the conversion, without
positions or segments.
"""

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.corpus import cache
from benchmarks.corpus.documents import ORIGINALS, TEXT, TOKENS
from benchmarks.corpus.photographs import decode
from benchmarks.race.pipelines.job import PROCESSES, ROW, SEED, Job, Loading, Named
from benchmarks.race.workloads import INLINE, THREADS, Workload

TITLE, PACKAGE, IMPORTS = "LitData", "litdata", ("litdata", "litdata.pipeline")
ELASTIC = True


def variants(workload: Workload) -> list[str]:
    return {TEXT: [THREADS], TOKENS: [THREADS, INLINE], None: [PROCESSES]}[workload.column]


def notes(workload: Workload) -> list[str]:
    found = ["reads its own format, converted off the clock"]
    if workload.depth:
        return [*found, "resumes on world sizes up to the number of lanes, which was fixed at the start"]
    return [*found, "gives the pieces' lengths in place of segments"] if workload.column else found


def records(job: Job) -> Iterable[dict[str, Any]]:
    if not job.column:
        return job.data.records()
    return [{job.column: value} for value in job.data.values(job.column)] * (job.data.files // ORIGINALS)


def converted(job: Job) -> str:
    """By the writer that `optimize` uses, without its processes. A chunk has the records of a file."""

    def write(folder: Path) -> None:
        from litdata.streaming import Cache

        chunks = Cache(str(folder), chunk_size=job.data.per_file)
        for number, record in enumerate(records(job)):
            chunks[number] = record
        chunks.done()
        chunks.merge()

    return str(cache.folder(f"{job.data.name}-{job.column or 'jpg'}-litdata", write))


def images(job: Job) -> Loading:
    from litdata import StreamingDataLoader, StreamingDataset

    loader = StreamingDataLoader(
        StreamingDataset(converted(job), shuffle=True, seed=SEED, drop_last=True, transform=decode),
        batch_size=job.workload.batch_size,
        num_workers=job.workload.workers,
        persistent_workers=True,
    )
    return Loading(batch for _ in itertools.count() for batch in loader)


def rows(job: Job) -> Loading:
    from litdata import StreamingDataset
    from litdata.pipeline import Pipeline

    workers = job.workload.workers
    pipeline = Pipeline.mix(
        {"all": StreamingDataset(converted(job), shuffle=True, seed=SEED, batch_decode=0)},
        exhaustion_policy="repeat",
        seed=SEED,
        num_lanes=2 * workers if job.workload.depth else workers,
    )
    if job.tokens_of.tokenise:
        pipeline = pipeline.map(Named(job.tokens_of))
    pipeline = pipeline.pack(ROW, field=TOKENS, drop_remainder=True).batch(job.workload.batch_size)
    runner = "thread" if job.variant == THREADS else job.variant
    pipeline = pipeline.with_runtime(runner=runner, num_workers=workers, world_size=job.world, rank=0)
    if job.state:
        pipeline.load_state_dict(job.state)
    fields = operator.itemgetter("input_ids", "position_ids")
    return Loading((fields(batch) for batch in pipeline), pipeline.state_dict)


@contextlib.contextmanager
def load(job: Job) -> Iterator[Loading]:
    loading = (rows if job.column else images)(job)
    with contextlib.closing(loading.batches):
        yield loading
