"""A seeded shuffle in O(1) memory: any position's index can be computed by itself.

Saved states count positions in this order, so it is frozen for state version 1. It uses only integer
arithmetic, which no release of NumPy changes.
"""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from stoker_protocol.determinism.buckets import BLOCK, ODD, round_keys

Words = NDArray[np.uint64]

_ODD = np.uint64(ODD[0]), np.uint64(ODD[1])
_HALF = np.uint64(32)


def shuffled(length: int, seed: int, lap: int, start: int, stop: int) -> list[int]:
    """The indices at positions `start` to `stop` of the lap's permutation of range(length)."""
    indices: list[int] = []
    while start < stop:
        block, offset = divmod(start, BLOCK)
        found = _block(length, seed, lap, block)[offset : offset + stop - start]
        indices += found.tolist()
        start += len(found)
    return indices


@functools.lru_cache(8)
def _block(length: int, seed: int, lap: int, block: int) -> Words:
    keys = [np.uint64(key) for key in round_keys(seed, lap)]
    positions = np.arange(block * BLOCK, min(length, (block + 1) * BLOCK), dtype=np.uint64)
    if length <= BLOCK:
        # A Feistel network on a few bits favours some orders. Sorting hashes does not.
        return np.argsort(_mix(_mix(positions, keys[0]), keys[1]), kind="stable").astype(np.uint64)
    side = np.uint64(math.isqrt(length - 1) + 1)
    indices = _feistel(positions, side, keys)
    # The square is a little larger than the range: walk on from what falls outside.
    while (outside := np.flatnonzero(indices >= np.uint64(length))).size:
        indices[outside] = _feistel(indices[outside], side, keys)
    return indices


def _feistel(values: Words, side: np.uint64, keys: list[np.uint64]) -> Words:
    """A permutation of range(side ** 2)."""
    left = values // side
    right = values - left * side
    for key in keys:
        step = _mix(right, key)
        step >>= _HALF
        step *= side
        step >>= _HALF
        step += left
        # Modulo `side` without a division: below it, the difference wraps to a huge number.
        left, right = right, np.minimum(step, step - side)
    return left * side + right


def _mix(values: Words, key: np.uint64) -> Words:
    mixed = values ^ key
    mixed *= _ODD[0]
    mixed ^= mixed >> _HALF
    mixed *= _ODD[1]
    return mixed
