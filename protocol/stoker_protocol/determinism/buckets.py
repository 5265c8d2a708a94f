"""Sorts a Cached's keys into buckets, each of which has its home on one worker of a cluster.

The receiver does that for a shuffle, and has no NumPy. So this is `permutation.py` again, one position at a
time in plain integers, and a test holds the two together. If they differed, that would cost only hits.
"""

import functools
import math
from array import array
from collections.abc import Iterable, Sequence

import xxhash

from stoker_protocol.determinism.seeds import derive
from stoker_protocol.messages.orders import Keys, Order, Recipe

BUCKETS = 1 << 14
# Of the shuffle:
BLOCK = 4096
ROUNDS = 6
ODD = 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93
_WORD = (1 << 64) - 1


def name_of_index(index: int) -> bytes:
    return xxhash.xxh3_128_digest(b"%d" % index)


def packed_buckets(names: Iterable[bytes]) -> bytes:
    return array("H", [(name[6] << 8 | name[7]) % BUCKETS for name in names]).tobytes()


def buckets_of(order: Order, recipe: Recipe, length: int | None) -> Sequence[int]:
    """One for each row, or none if the trainer has not said."""
    if isinstance(order, Keys):
        return array("H", order.buckets)
    if not length:
        return ()
    start = order.start % length
    indices: Iterable[int] = range(start, start + order.rows)
    if recipe.shuffle:
        indices = shuffled(length, recipe.seed, order.lap, start, start + order.rows)
    return array("H", packed_buckets(map(name_of_index, indices)))


def shuffled(length: int, seed: int, lap: int, start: int, stop: int) -> list[int]:
    if length <= BLOCK:
        return _sorted_by_hash(length, seed, lap)[start:stop].tolist()
    keys, side = round_keys(seed, lap), math.isqrt(length - 1) + 1
    indices = []
    for index in range(start, stop):
        while True:
            left, right = divmod(index, side)
            for key in keys:
                left, right = right, (left + ((_mix(right, key) >> 32) * side >> 32)) % side
            if (index := left * side + right) < length:
                break
        indices.append(index)
    return indices


def round_keys(seed: int, lap: int) -> list[int]:
    return [derive("shuffle", seed, lap, round_) for round_ in range(ROUNDS)]


@functools.lru_cache(512)  # for each source of a mix
def _sorted_by_hash(length: int, seed: int, lap: int) -> "array[int]":
    first, second, *_ = round_keys(seed, lap)
    return array("H", sorted(range(length), key=lambda position: _mix(_mix(position, first), second)))


def _mix(value: int, key: int) -> int:
    mixed = (value ^ key) * ODD[0] & _WORD
    return (mixed ^ mixed >> 32) * ODD[1] & _WORD
