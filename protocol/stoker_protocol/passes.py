"""The pass that a stream is being read in, and the shuffle that all of its streams agree on."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import TypeVar

from stoker_protocol.arguments import show
from stoker_protocol.determinism import permutation
from stoker_protocol.determinism.seeds import derive

T = TypeVar("T")

_current: tuple[int, int] | None = None  # the loader's seed, and the lap


def shuffled(shards: Iterable[T]) -> list[T]:
    """In a stream's function: the shards in an order that depends only on the loader's seed and the pass.

    All streams of all ranks get the same order, so each can take `[index::count]` of it. Strings and paths
    are sorted first, since a folder may list them differently on each machine.
    """
    if isinstance(shards, str | bytes) or not isinstance(shards, Iterable):
        raise TypeError(f"shards must be a list of shards, not {show(shards)}")
    listed = list(shards)
    if all(isinstance(shard, str | os.PathLike) for shard in listed):
        listed.sort(key=str)
    elif isinstance(shards, set | frozenset):
        raise TypeError("shards is a set, whose order may differ between processes: pass a list")
    if _current is None:
        warnings.warn(
            "stoker.shuffled was called outside a loader's stream, where its order is always the same. For a "
            "new order in each epoch, call it in the stream's function",
            stacklevel=2,
        )
    seed, lap = _current or (0, 0)
    return [
        listed[at] for at in permutation.shuffled(len(listed), derive("shards", seed), lap, 0, len(listed))
    ]


def current_lap() -> int:
    return _current[1] if _current else 0


@contextlib.contextmanager
def in_pass(seed: int, lap: int) -> Iterator[None]:
    global _current
    before, _current = _current, (seed, lap)
    try:
        yield
    finally:
        _current = before
