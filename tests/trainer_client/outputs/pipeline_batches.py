"""A pipeline of each kind, and its batches as worked out with no loader. It imports no framework."""

import itertools

import corpora
import numpy as np

import stoker

KINDS = ("rows", "buckets", "mix")
BATCHES, BATCH_SIZE = 12, 4
LENGTH = 2048  # so that a batch is worth pinning
FIELDS = ("tokens", "positions", "segments")


def tokens_of(record):
    return np.tile(record["tokens"], 50)


def case(kind, folder):
    """The pipeline, the loader's arguments, and the arrays of each batch."""
    corpora.shards(folder / kind, "jsonl", 3, 40)
    files = stoker.read(folder / kind)
    if kind == "buckets":
        pipeline = files.map(tokens_of).bucket(BATCH_SIZE * LENGTH)
        expected = [padded(samples) for samples in itertools.islice(pipeline, BATCHES)]
        return pipeline, {"batch_size": None, "collate": "pad", "steps": BATCHES}, expected
    if kind == "mix":
        sources = {"files": files, "indexed": corpora.documents(9, first=1000)}
        pipeline = stoker.mix(sources, {"files": 3, "indexed": 1}).map(tokens_of).pack(LENGTH)
    else:
        pipeline = files.map(tokens_of).pack(LENGTH, method="best_fit")
    rows = iter(pipeline)
    expected = [stacked(list(itertools.islice(rows, BATCH_SIZE))) for _ in range(BATCHES)]
    return pipeline, {"batch_size": BATCH_SIZE, "steps": BATCHES}, expected


def stacked(rows):
    return [np.stack([row[field] for row in rows]) for field in FIELDS]


def padded(samples):
    longest = max(map(len, samples))
    data = np.stack([np.pad(sample, (0, longest - len(sample))) for sample in samples])
    return [data, np.array([sample.shape for sample in samples])]


def arrays_of(batch):
    return list(batch) if isinstance(batch, stoker.Padded) else [batch[field] for field in FIELDS]


def assert_equal(batches, expected, dtype_for=np.dtype):
    for batch, wanted in zip(batches, expected, strict=True):
        for array, other in zip(batch, wanted, strict=True):
            np.testing.assert_array_equal(
                np.asarray(array), other.astype(dtype_for(other.dtype)), strict=True
            )
