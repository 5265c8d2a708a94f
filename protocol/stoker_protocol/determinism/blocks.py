"""How a source is cut into blocks, from its listing alone, and what its windows are called. It is frozen."""

import bisect
import hashlib
import itertools
import struct

import xxhash
from msgspec import msgpack

from stoker_protocol.determinism.buckets import shuffled
from stoker_protocol.determinism.seeds import derive
from stoker_protocol.messages.orders import Recipe
from stoker_protocol.messages.windows import Block, File, Locator, SourceShape, Window

# A small source is cut finer, so that it has blocks to shuffle. But packing needs full windows.
_WANTED_BLOCKS = 64
_LEAST_BYTES, _LEAST_PACKED_BYTES, _MOST_BYTES = 512 << 10, 8 << 20, 32 << 20


class Blocks:
    """Those of an indexed source are ranges of positions: one window each or, if no step needs windows, one
    for the whole pass, whose items are then read straight from the source."""

    def __init__(self, source: int, shape: SourceShape, files: list[File]) -> None:
        self._source, self._shape = source, shape
        if shape.indexed:
            length = shape.length or 0
            files = [File("", "indexed", length, "", splittable=True)] if length else []
            self._size = shape.records if shape.has_window_steps else length
        else:
            least = _LEAST_PACKED_BYTES if shape.packs else _LEAST_BYTES
            self._size = max(least, min(sum(file.size for file in files) // _WANTED_BLOCKS, _MOST_BYTES))
        self.files = files
        counts = [max(1, -(-file.size // self._size)) if file.splittable else 1 for file in files]
        self._firsts = list(itertools.accumulate(counts, initial=0))

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, number: int) -> Block:
        index = bisect.bisect(self._firsts, number) - 1
        file, part = self.files[index], number - self._firsts[index]
        if self._shape.indexed:
            return Block(file, part * self._size, min(file.size, (part + 1) * self._size))
        parts = self._firsts[index + 1] - self._firsts[index]
        return Block(file, file.size * part // parts, file.size * (part + 1) // parts)

    def window(self, recipe: Recipe, seed: int, lap: int, turn: int, at: Locator) -> Window:
        """Of the block that comes at this turn of a lap. `seed` is from `source_seed`."""
        shape, number = self._shape, turn
        if recipe.shuffle and not shape.indexed:
            [number] = shuffled(len(self), seed, lap, turn, turn + 1)
        block, own_seed = self[number], derive("window", seed, lap, number, *at)
        shuffle_seed = seed if recipe.shuffle and shape.indexed else None
        raw_key = b"" if shape.indexed else _key(self._source, block, at)
        made = _key(self._source, block, at, own_seed, shuffle_seed, recipe.on_error == "raise")
        key = made if shape.has_window_steps else raw_key
        return Window(self._source, block, at, lap, own_seed, shuffle_seed, raw_key, key)


def source_seed(seed: int, name: str, lap_of_mix: int) -> int:
    """By name, so that a source's order stays when others come and go."""
    return derive("source", seed, xxhash.xxh64_intdigest(name.encode()), lap_of_mix)


def following(window: Window, at: Locator) -> Window:
    """A later one of its block, fit only for being read."""
    return Window(window.source, window.block, at, 0, 0, None, _key(window.source, window.block, at), b"")


def item_seed(window: Window, item: int) -> int:
    return derive("item", window.seed, item)


def round_order(size: int, seed: int, lap: int, number: int) -> list[int]:
    """The shuffle of a round's items, which are numbered window after window."""
    draws = hashlib.shake_128(struct.pack("<3Q", seed, lap, number)).digest(8 * size)
    return sorted(range(size), key=struct.unpack(f"<{size}Q", draws).__getitem__)


def _key(*parts: object) -> bytes:
    return xxhash.xxh3_128_digest(msgpack.encode(parts))
