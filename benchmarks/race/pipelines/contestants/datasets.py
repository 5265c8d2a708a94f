"""Hugging Face datasets: a streaming dataset in the workers of torchdata's StatefulDataLoader.

It has no packer. Its manual has a batched `map` do that, which here is NumPy on Arrow's tables.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.corpus.documents import TokensOf
from benchmarks.corpus.photographs import decoded
from benchmarks.race.pipelines.job import BUFFER, PROCESSES, ROW, SEED, Job, Loading
from benchmarks.race.workloads import Workload

TITLE, PACKAGE, IMPORTS = (
    "datasets",
    "datasets",
    ("datasets", "torchdata.stateful_dataloader", "scipy.sparse"),
)
ELASTIC = EXACT = False
FIELDS = "tokens", "positions", "segments"
PACKED_TOGETHER = 256  # records


def variants(workload: Workload) -> list[str]:
    return [PROCESSES]


def notes(workload: Workload) -> list[str]:
    if workload.depth:
        return ["cannot change the world size, resumes on the same one, and loses its shuffle buffer"]
    return ["has no packer, and runs one that was written for the race"] if workload.column else []


@dataclass(frozen=True)
class Pack:
    column: str
    tokens_of: TokensOf

    def __call__(self, table: Any) -> Any:
        import pyarrow as pa

        samples = [self.tokens_of({self.column: value}) for value in table[self.column].to_numpy()]
        ends = np.cumsum(list(map(len, samples)))
        total = ends[-1]
        tokens, positions, segments = fields = np.zeros((3, -(-total // ROW) * ROW), np.int32)
        np.concatenate(samples, out=tokens[:total])
        cuts = np.union1d(ends, np.arange(0, total, ROW))
        starts, lengths = cuts[:-1].astype(np.int32), np.diff(cuts)
        positions[:total] = np.arange(total, dtype=np.int32) - starts.repeat(lengths)
        numbers = np.arange(1, len(cuts)) - np.searchsorted(starts, starts - starts % ROW)
        segments[:total] = numbers.astype(np.int32).repeat(lengths)
        return pa.table([pa.FixedSizeListArray.from_arrays(field, ROW) for field in fields], FIELDS)


def stack_rows(tables: list[Any]) -> list[np.ndarray]:
    return [np.stack([table[name].chunk(0).flatten().to_numpy() for table in tables]) for name in FIELDS]


def decode(record: Any) -> dict[str, Any]:
    return {"pixels": decoded(record["jpg"]["bytes"]), "label": record["cls"]}


@contextlib.contextmanager
def load(job: Job) -> Iterator[Loading]:
    from datasets import load_dataset
    from torchdata.stateful_dataloader import StatefulDataLoader

    kind = "parquet" if job.column else "webdataset"
    records = load_dataset(kind, data_files=job.paths, split="train", streaming=True)
    if job.column:
        records = records.with_format("arrow").shuffle(SEED, buffer_size=BUFFER, max_buffer_input_shards=1)
        pack = Pack(job.column, job.tokens_of)
        items = records.map(pack, batched=True, batch_size=PACKED_TOGETHER)
    else:
        records = records.decode(False).shuffle(SEED, buffer_size=BUFFER, max_buffer_input_shards=1)
        items = records.map(decode, remove_columns=records.column_names)
    loader = StatefulDataLoader(
        items.repeat(None),
        job.workload.batch_size,
        collate_fn=stack_rows if job.column else None,
        num_workers=job.workload.workers,
        prefetch_factor=4,
        multiprocessing_context="fork",
        snapshot_every_n_steps=job.workload.depth or None,
    )
    if job.state:
        loader.load_state_dict(job.state)
    batches = iter(loader) if job.column else ((batch["pixels"], batch["label"]) for batch in loader)
    yield Loading(batches, loader.state_dict)
