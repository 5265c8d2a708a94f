"""Stoker with its default settings."""

import contextlib
import math
import operator
from collections.abc import Iterator

from benchmarks.corpus.photographs import decode
from benchmarks.race.pipelines.job import ROW, SEED, Job, Loading
from benchmarks.race.workloads import Workload

TITLE, PACKAGE, IMPORTS = "Stoker", "stoker", ("stoker.loader",)
ELASTIC = True
BURST = 8 * 1024  # it makes a round of windows before it gives any of their rows


def variants(workload: Workload) -> list[str]:
    return ["defaults"]


@contextlib.contextmanager
def load(job: Job) -> Iterator[Loading]:
    import stoker

    records = stoker.read(job.paths)
    items = records.map(job.tokens_of).pack(ROW) if job.column else records.map(decode)
    options = {"shuffle": True, "seed": SEED, "drop_last": True, "steps": math.inf, "shard": (0, job.world)}
    with stoker.Loader(items, job.workload.batch_size, **options) as loader:
        if job.state:
            loader.load_state_dict(job.state)
        fields = operator.itemgetter("tokens", "positions", "segments")
        yield Loading(map(fields, loader) if job.column else iter(loader), loader.state_dict)
