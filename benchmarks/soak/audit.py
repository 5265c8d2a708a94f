"""Checks the batches that one trainer takes: each sample once, in order, and every byte."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from benchmarks.soak.reference import Workload
from benchmarks.soak.sources import LENGTH, Sample

KEPT_BATCHES = 5


class WrongBatch(Exception):
    pass


@dataclass
class Place:
    """How far a trainer has come. It is saved beside the loader's state."""

    epoch: int = 0
    batch: int = 0
    seen: list[int] = field(default_factory=list)  # the indices of this epoch
    checked: int = 0


class Kept:
    """A late writer, or a slot that is reused too soon, shows only after the delivery."""

    def __init__(self) -> None:
        self._batches: deque[tuple[Sample, str, str]] = deque()

    def add(self, batch: Sample, expected: str, where: str) -> None:
        self._batches.append((batch, expected, where))
        if len(self._batches) > KEPT_BATCHES:
            old, was, where = self._batches.popleft()
            if digest(old) != was:
                raise WrongBatch(f"{where} changed while the trainer kept it")


class Audit:
    def __init__(self, workload: Workload, seed: int, place: Place) -> None:
        self.place = place
        self._workload = workload
        self._seed = seed
        self._rows = list(workload.rows(seed, place.epoch))
        self._kept = Kept()

    def check(self, batch: Sample, epoch: int) -> None:
        """`epoch` is the loader's own count."""
        place, indices = self.place, batch["index"].tolist()
        rows = self._rows[place.batch]
        where = f"batch {place.batch} of epoch {place.epoch}"
        if epoch != place.epoch:
            raise WrongBatch(f"{where} came in the loader's epoch {epoch}")
        if len({*place.seen, *indices}) < len(place.seen) + len(indices):
            raise WrongBatch(f"{where} repeats a sample: {indices}")
        if indices != [row.index for row in rows]:
            raise WrongBatch(f"{where} is out of order: {indices}, not {[row.index for row in rows]}")
        expected = digest(self._workload.batch(self._seed, place.epoch, rows))
        if digest(batch) != expected:
            raise WrongBatch(f"{where} has wrong bytes")
        self._kept.add(batch, expected, where)
        place.seen += indices
        place.batch += 1
        place.checked += 1
        if place.batch == len(self._rows):
            self._end_epoch()

    def _end_epoch(self) -> None:
        place = self.place
        if missing := set(range(LENGTH)) - set(place.seen):
            raise WrongBatch(f"epoch {place.epoch} lacks the samples {sorted(missing)}")
        place.epoch, place.batch, place.seen = place.epoch + 1, 0, []
        self._rows = list(self._workload.rows(self._seed, place.epoch))


def digest(value: Any) -> str:
    """Of nesting, types, shapes and bytes."""
    if isinstance(value, np.ndarray):
        content = f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, dict | list | tuple):
        content = ",".join(map(digest, value.items() if isinstance(value, dict) else value)).encode()
    else:
        content = repr(value).encode()
    return xxhash.xxh3_128_hexdigest(type(value).__name__.encode() + content)
