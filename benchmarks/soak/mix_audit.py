"""Checks the batches of a pipeline's ranks against the serial program that defines its order.

That program reads no file and loads no state. It goes on from the number of rows that each source has given.
"""

import functools
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
from tests.support import pipeline_order

from benchmarks.soak import corpus
from benchmarks.soak.audit import Kept, WrongBatch, digest
from benchmarks.soak.sources import Sample

_WHOLE = sum(corpus.WEIGHTS.values())
_WEIGHTS = [(name, round(Fraction(corpus.WEIGHTS[name], _WHOLE) * 10**12)) for name in sorted(corpus.WEIGHTS)]
_DTYPES = {"tokens": np.int64, "positions": np.int32, "segments": np.int32}


@dataclass
class MixPlace:
    """How far the ranks have come. It is saved beside one rank's state."""

    taken: dict[str, int] = field(default_factory=lambda: dict.fromkeys(corpus.WEIGHTS, 0))  # rows
    checked: int = 0  # steps
    resumes: int = 0


class MixAudit:
    def __init__(self, seed: int, place: MixPlace) -> None:
        self.place = place
        self._seed = seed
        self._kept = Kept()

    def check(self, batches: list[Sample], size: int) -> None:
        """A step's, by rank. Each must have `size` rows."""
        for rank, batch in enumerate(batches):
            where = f"the batch of rank {rank} of {len(batches)} at row {sum(self.place.taken.values())}"
            rows = [self._next_row() for _ in range(size)]
            fields = {name: np.array([row[name] for row in rows], dtype) for name, dtype in _DTYPES.items()}
            expected = digest(fields | {"labels": np.roll(fields["tokens"], -1, axis=1)})
            if digest(batch) != expected:
                raise WrongBatch(f"{where} has wrong bytes")
            self._kept.add(batch, expected, where)
        self.place.checked += 1

    def _next_row(self) -> Sample:
        taken = self.place.taken
        name = pipeline_order.source_at(sum(taken.values()), _WEIGHTS)
        lap, number = divmod(taken[name], _rows_a_pass(name))
        taken[name] += 1
        return _one_pass(name, self._seed, lap)[number]


@functools.cache
def _rows_a_pass(name: str) -> int:
    return len(_one_pass(name, 0, 0))


@functools.lru_cache(2 * len(corpus.WEIGHTS))
def _one_pass(name: str, seed: int, lap: int) -> list[Sample]:
    files = [corpus.texts(name, file) for file in range(corpus.FILES)]
    steps = [lambda window: _packed(tuple(window))]
    return list(
        pipeline_order.one_pass(name, files, steps, seed=seed, lap=lap, shuffle=True, **corpus.WINDOWS)
    )


@functools.cache
def _packed(texts: tuple[str, ...]) -> list[Sample]:
    tokens = [list(text.encode()) for text in texts if corpus.is_wanted(text)]
    return pipeline_order.concat(corpus.ROW_TOKENS)(tokens)
