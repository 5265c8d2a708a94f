"""Shuffling, seeding and sharding a graph of DataPipes. torch would pickle it to find it, data and all."""

import inspect
import itertools
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterDataPipe, MapDataPipe, datapipes

_LOOKED_AT = 256  # items of a container, before it is taken for data
_CONTAINER_DEPTH = 3


def is_pipe(value: Any) -> bool:
    return not {IterDataPipe, MapDataPipe}.isdisjoint(type(value).__mro__)


def unwrapped(dataset: Any) -> Any:
    """Without the wrapper that torch's DataLoader adds, which pickles with less than cloudpickle can."""
    while isinstance(dataset, datapipes.datapipe._DataPipeSerializationWrapper):
        dataset = dataset._datapipe
    return dataset


def set_shuffle(pipe: Any, shuffle: bool) -> None:
    shufflers = [each for each in _graph(pipe) if _has(each, "set_shuffle") and _has(each, "set_seed")]
    if shuffle and not shufflers:
        warnings.warn(
            "shuffle=True does nothing, as the DataPipe has no Shuffler: add .shuffle()", stacklevel=3
        )
    for shuffler in shufflers:
        shuffler.set_shuffle(shuffle)


def seed(pipe: Any, shared_seed: int) -> None:
    generator = torch.Generator().manual_seed(shared_seed)
    for each in _graph(pipe):
        if _has(each, "set_seed"):
            each.set_seed(int(torch.empty((), dtype=torch.int64).random_(generator=generator)))


def shard(pipe: Any, count: int, number: int) -> None:
    for each in _graph(pipe):
        if _has(each, "apply_sharding"):
            if any(_has(inner, "apply_sharding") for inner in _graph(each)[1:]):
                raise RuntimeError(
                    f"{type(each).__name__} shards what is sharded already, which loses samples"
                )
            grouped = len(inspect.signature(each.apply_sharding).parameters) > 2
            group = datapipes.iter.sharding.SHARDING_PRIORITIES.DEFAULT
            each.apply_sharding(count, number, **({"sharding_group": group} if grouped else {}))


def _has(pipe: Any, method: str) -> bool:
    return callable(getattr(type(pipe), method, None))


def _graph(pipe: Any) -> list[Any]:
    """In torch's order, which decides the seeds."""
    found: dict[int, Any] = {}
    waiting = [pipe]
    while waiting:
        if id(each := waiting.pop()) not in found:
            found[id(each)] = each
            waiting += reversed([inner for held in vars(each).values() for inner in _pipes_in(held, 0)])
    return list(found.values())


def _pipes_in(value: Any, depth: int) -> Iterator[Any]:
    if is_pipe(value):
        yield value
    elif isinstance(value, list | tuple | dict | deque) and depth < _CONTAINER_DEPTH:
        items = value.values() if isinstance(value, dict) else value
        all_pipes = is_pipe(next(iter(items), None))
        for item in itertools.islice(items, None if all_pipes else _LOOKED_AT >> 3 * depth):
            yield from _pipes_in(item, depth + 1)
