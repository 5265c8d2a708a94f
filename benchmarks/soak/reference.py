"""What each batch must be, worked out with no loader: plain loops over the frozen shuffle and seeds."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

import stoker
from benchmarks.soak import sources
from benchmarks.soak.sources import LENGTH, STREAMS, Maker, Sample
from stoker_protocol.determinism.permutation import shuffled
from stoker_protocol.determinism.seeds import derive

BATCH_SIZE = 8  # up to 16, each sample is a segment of its own


class Row(NamedTuple):
    """A sample's index, and where it stands for the seeds."""

    index: int
    scope: int  # its stream, if it has one
    position: int
    segment: int  # the position before which the global generators were last seeded


def shuffled_rows(seed: int, epoch: int) -> Iterator[list[Row]]:
    order = shuffled(LENGTH, seed, epoch, 0, LENGTH)
    return _batches([Row(index, 0, position, position) for position, index in enumerate(order)])


def streamed_rows(seed: int, epoch: int) -> Iterator[list[Row]]:
    """A batch from each stream in turn, and their short ends joined."""
    streams = [
        [
            Row(index, number, at, at - at % BATCH_SIZE)
            for at, index in enumerate(range(number, LENGTH, STREAMS))
        ]
        for number in range(STREAMS)
    ]
    reads = [read for turn in zip_longest(*map(_batches, streams)) for read in turn if read]
    yield from (read for read in reads if len(read) == BATCH_SIZE)
    yield from _batches([row for read in reads if len(read) < BATCH_SIZE for row in read])


def _batches(rows: list[Row]) -> Iterator[list[Row]]:
    return (rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE))


def stacked(samples: list[Sample]) -> Sample:
    return {
        "index": np.array([sample["index"] for sample in samples]),
        "data": np.stack([sample["data"] for sample in samples]),
        "name": [sample["name"] for sample in samples],
    }


def padded(samples: list[Sample]) -> Sample:
    lengths = [len(sample["data"]) for sample in samples]
    batch = stacked([s | {"data": np.pad(s["data"], (0, max(lengths) - len(s["data"])))} for s in samples])
    return batch | {"data": stoker.Padded(batch["data"], np.array(lengths)[:, None])}


@dataclass(frozen=True)
class Workload:
    """A loader's arguments, beside the plain way to its batches."""

    arguments: dict[str, Any]
    make: Maker
    collate: Callable[[list[Sample]], Sample]
    rows: Callable[[int, int], Iterator[list[Row]]] = shuffled_rows
    seeded_by: str = "segment"  # for the global generators

    def batch(self, seed: int, epoch: int, rows: list[Row]) -> Sample:
        return self.collate([self.make(row.index, *_draws(seed, epoch, row, self.seeded_by)) for row in rows])


def _draws(seed: int, epoch: int, row: Row, seeded_by: str) -> tuple[int, int]:
    own = np.random.default_rng(derive("sample", seed, epoch, row.scope, row.position))
    segment = derive(seeded_by, seed, epoch, row.scope, row.segment)
    shared = _legacy_generator()
    shared.seed((segment ^ derive("numpy")) * 0x9E3779B97F4A7C15 % 2**64 >> 32)
    return int(own.integers(1 << 30)), int(shared.randint(1 << 30, size=row.position - row.segment + 1)[-1])


@functools.cache
def _legacy_generator() -> np.random.RandomState:
    return np.random.RandomState()


def _indexed(make: Maker, **arguments: Any) -> dict[str, Any]:
    return {"source": sources.Indexed(make), "shuffle": True, **arguments}


def _cached(memory: int | None) -> dict[str, Any]:
    source = stoker.Cached(sources.Pictures(), sources.crop_and_spoil, memory=memory)
    return {"source": source, "shuffle": True}


WORKLOADS = {
    "crops": Workload(_indexed(sources.crop), sources.crop, stacked),
    "padded": Workload(_indexed(sources.sentence, collate="pad"), sources.sentence, padded),
    "collated": Workload(
        _indexed(sources.sentence, collate=sources.end_to_end), sources.sentence, sources.end_to_end
    ),
    "cached": Workload(_cached(None), sources.crop, stacked, seeded_by="sample"),
    "partly cached": Workload(_cached(1 << 20), sources.crop, stacked, seeded_by="sample"),
    "streams": Workload(
        {"source": stoker.Streams(sources.stream, STREAMS)}, sources.crop, stacked, streamed_rows
    ),
}
