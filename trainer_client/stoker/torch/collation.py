"""Batches of exactly the types that torch's collates give, in place where that comes to the same."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as stock

from stoker.extension import LikeStack, Verbatim
from stoker_protocol import collations
from stoker_protocol.arrays import as_array, as_tensor, is_tensor
from stoker_protocol.leaves import is_numeric, map_leaves, with_parts
from stoker_protocol.tree import Node, node_of, split

_STOCK_TYPES = {torch.Tensor, np.ndarray, (np.bool_, np.number, np.object_), float, int, str, bytes}


class NoSample:
    """The one key, and the one sample, of a batch that a batch sampler has left empty."""


class InTensors:
    """A Stack or a Pad as a DataLoader's collate_fn."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, samples: Any) -> Any:
        return map_leaves(self.function(samples), _tensor)


def function_for(collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return InTensors(collate_fn) if collations.is_lenient(collate_fn) else collate_fn


class Collate:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, samples: Any) -> Verbatim:
        empty = type(samples) is list and samples and samples[0] is NoSample
        return Verbatim(self.function([] if empty else samples))


class DefaultCollate(LikeStack):
    """What it gives for rows in place still needs `as_default_collate_would`."""

    def __call__(self, samples: list[Any]) -> Verbatim:
        return Verbatim(
            stock.default_collate(
                [map_leaves(sample, _tensor) for sample in samples if sample is not NoSample]
            )
        )

    def stacks(self, sample: Any) -> bool:
        cls: type = type(sample)
        if node := _plain_node(cls):
            return all(map(self.stacks, split(sample, node)[1]))
        if cls in (bool, int, float) or isinstance(sample, str | bytes):
            return True
        array = np.asarray(sample) if isinstance(sample, np.generic) else as_array(sample)
        return is_numeric(array) and array.dtype.isnative and (is_tensor(sample) or array.dtype.kind != "V")


def is_stock(function: Any) -> bool:
    """Whether it is `default_collate`, with torch's own rule for each type that rows in place can hold."""
    if function is not stock.default_collate:
        return False
    return all(
        rule.__module__ == stock.__name__ if kind in _STOCK_TYPES else not _overlaps(kind)
        for kind, rule in stock.default_collate_fn_map.items()
    )


def as_default_collate_would(batch: Any, in_sequence: bool = False) -> Any:
    """Tuples become lists, but a column of strings is a tuple inside any sequence."""
    cls: type = type(batch)
    node = _plain_node(cls)
    if node is None:
        return batch
    keys, parts = split(batch, node)
    if node is Node.SEQUENCE and parts and isinstance(parts[0], str | bytes):
        return tuple(parts) if in_sequence else batch
    parts = [as_default_collate_would(part, node is not Node.DICT) for part in parts]
    return parts if node is Node.SEQUENCE else with_parts(batch, keys, parts)


def keep_out_of_shared_memory() -> None:
    """Wherever `get_worker_info()` is set, torch stacks into /dev/shm, from where nobody would read it."""
    if stock.default_collate_fn_map.get(torch.Tensor) is stock.collate_tensor_fn:
        stock.default_collate_fn_map[torch.Tensor] = _stack


def _stack(batch: Any, **options: Any) -> Any:
    worker = torch.utils.data._utils.worker
    info, worker._worker_info = worker._worker_info, None
    try:
        return stock.collate_tensor_fn(batch, **options)
    finally:
        worker._worker_info = info


def _overlaps(kind: Any) -> bool:
    """A library's rule for its own class is harmless: a sample that holds one is not written in place."""
    kinds = kind if isinstance(kind, tuple) else (kind,)
    builtin = (dict, OrderedDict, list, tuple, bool, int, float, str, bytes, np.ndarray, torch.Tensor)
    return any(issubclass(each, tuple | str | bytes | np.generic) for each in kinds) or any(
        issubclass(each, kinds) for each in builtin
    )


def _plain_node(cls: type) -> Node | None:
    node = node_of(cls)
    return node if node in (Node.SEQUENCE, Node.NAMEDTUPLE) or cls in (dict, OrderedDict) else None


def _tensor(leaf: Any) -> Any:
    return as_tensor(np.require(leaf, requirements="W")) if is_numeric(leaf) and leaf.dtype.isnative else leaf
