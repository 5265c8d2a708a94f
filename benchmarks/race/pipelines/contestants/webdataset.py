"""WebDataset: DataLoader's workers each read their own shards, and collate into shared memory."""

import contextlib
from collections.abc import Iterator

from benchmarks.corpus.photographs import decode
from benchmarks.race.pipelines.job import BUFFER, PROCESSES, SEED, Job, Loading
from benchmarks.race.workloads import Workload

TITLE, PACKAGE, IMPORTS = "WebDataset", "webdataset", ("webdataset",)


def variants(workload: Workload) -> list[str]:
    return [] if workload.column else [PROCESSES]


def notes(workload: Workload) -> list[str]:
    if workload.depth:
        return ["saves no state"]
    return ["reads only tar, and has no packer"] if workload.column else []


@contextlib.contextmanager
def load(job: Job) -> Iterator[Loading]:
    from torch.utils.data import DataLoader
    from webdataset import WebDataset

    shards = WebDataset(job.paths, resampled=True, shardshuffle=False, seed=SEED)
    loader = DataLoader(
        shards.shuffle(BUFFER).map(decode),
        job.workload.batch_size,
        num_workers=job.workload.workers,
        multiprocessing_context="fork",
    )
    yield Loading(iter(loader))
