"""Grain: worker processes, each of which reads its own files and packs their records.

It has no reader of tar, so the photographs are in ArrayRecord, its own format.
"""

import contextlib
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.corpus import cache
from benchmarks.corpus.documents import TOKENS
from benchmarks.corpus.photographs import decoded
from benchmarks.race.contestants.grain import set_up
from benchmarks.race.pipelines.job import BUFFER, PROCESSES, ROW, SEED, Job, Loading, Named
from benchmarks.race.workloads import Workload

TITLE, PACKAGE, IMPORTS = "Grain", "grain", ("grain",)
ELASTIC = False


def variants(workload: Workload) -> list[str]:
    return [PROCESSES]


def notes(workload: Workload) -> list[str]:
    if workload.depth:
        return ["cannot change the world size after packing, and resumes on the same one"]
    return [] if workload.column else ["reads ArrayRecord, converted off the clock"]


def converted(job: Job) -> Path | None:
    def write(folder: Path) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        with contextlib.closing(
            ArrayRecordWriter(str(folder / "all"), "group_size:1,uncompressed")
        ) as writer:
            for record in job.data.records():
                writer.write(record["cls"] + b" " + record["jpg"])

    return None if job.column else cache.folder(f"{job.data.name}-grain", write) / "all"


def decode(record: bytes) -> tuple[Any, int]:
    label, _, jpeg = record.partition(b" ")
    return decoded(jpeg), int(label)


def images(job: Job) -> Any:
    import grain

    source = grain.sources.ArrayRecordDataSource(str(converted(job)))
    samples = grain.MapDataset.source(source).shuffle(SEED).repeat().map(decode)
    return samples.batch(job.workload.batch_size).to_iter_dataset(grain.ReadOptions(0, 0))


def rows(job: Job) -> Any:
    import grain
    from grain import experimental

    files = grain.MapDataset.source(job.paths).shuffle(SEED).repeat().map(experimental.ParquetIterDataset)
    records = experimental.InterleaveIterDataset(files, cycle_length=1, iter_buffer_size=BUFFER)
    records = experimental.WindowShuffleIterDataset(records, window_size=BUFFER, seed=SEED)
    packed = experimental.ConcatThenSplitIterDataset(
        records.map(Named(job.tokens_of)), length_struct={TOKENS: ROW}
    )
    return packed.batch(job.workload.batch_size)


@contextlib.contextmanager
def load(job: Job) -> Iterator[Loading]:
    import grain

    set_up()
    options = grain.MultiprocessingOptions(job.workload.workers, per_worker_buffer_size=2)
    with contextlib.closing(iter((rows if job.column else images)(job).mp_prefetch(options))) as batches:
        if job.state:
            batches.set_state(job.state)
        fields = operator.itemgetter(TOKENS, f"{TOKENS}_positions", f"{TOKENS}_segment_ids")
        yield Loading(map(fields, batches) if job.column else batches, batches.get_state)
