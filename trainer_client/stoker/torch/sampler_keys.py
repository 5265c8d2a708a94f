"""A sampler's keys on their way to the Loader, with a digest for a resumed epoch to be checked by."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stoker.extension import AdaptedSampler, digest_with, skip


class SamplerKeys(AdaptedSampler):
    """The Loader's sampler. A position is a batch, or a key where there are no batches."""

    def __init__(self, *, on_demand: bool) -> None:
        self.on_demand = on_demand
        self.for_empty: list[Any] | None = None  # what to send for a batch of no keys
        self._opened: Iterator[Any] | None = None
        self._digests: deque[tuple[int, int]] = deque()  # of all keys before each position

    def open(self, keys: Iterator[Any], position: int, name: str) -> int:
        """Draws up to the first key that is wanted, and returns the digest of those before it."""
        self._digests = deque([(0, 0)])
        noted = self._noting(keys, self._digests, self.for_empty)
        skip((self._digests.popleft() for _ in noted), position, name)
        first = list(itertools.islice(noted, 1))
        self._opened = itertools.chain(itertools.repeat([None], position), first, noted)  # it skips as many
        return self.digest_at(position)

    def digest_at(self, position: int) -> int:
        self.forget_before(position)
        return self._digests[0][1]

    def forget_before(self, position: int) -> None:
        while len(self._digests) > 1 and self._digests[0][0] < position:
            self._digests.popleft()

    def __iter__(self) -> Iterator[Any]:
        opened, self._opened = self._opened, None
        if opened is None:
            raise RuntimeError(
                "this epoch was interrupted, and its sampler cannot go back: call iter() again"
            )
        return opened

    @staticmethod
    def _noting(keys: Iterator[Any], digests: deque[tuple[int, int]], for_empty: Any) -> Iterator[Any]:
        digest = 0
        for position, key in enumerate(keys, 1):
            plain = key.tolist() if isinstance(key, torch.Tensor | np.ndarray) else key
            digest = digest_with(digest, plain)
            digests.append((position, digest))
            yield for_empty if for_empty and type(plain) in (list, tuple) and not plain else key
