"""Replaces the leaves of a batch that has just been unwrapped, and that nobody else refers to."""

from collections.abc import Callable, MutableMapping
from typing import Any, TypeGuard

import numpy as np

from stoker_protocol.arrays import IMMUTABLE, Array
from stoker_protocol.tree import Node, node_of, split

# Containers whose parts may not all go to one device.
_WHOLE = ("PackedSequence",)


class Unconvertible(Exception):
    """The message goes on "... is the first of a batch that"."""


def is_numeric(value: Any) -> TypeGuard[Array]:
    """Arrays of strings, dates, records and objects stay as they are."""
    return type(value) is np.ndarray and (
        value.dtype.kind in "biufc" or value.dtype.type.__module__ == "ml_dtypes"
    )


def dense(array: Array) -> Array:
    """In the form that frameworks take: in native byte order, and without gaps."""
    return array if array.dtype.isnative and array.flags.forc else array.astype(array.dtype.newbyteorder("="))


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Mutable containers are changed in place, so that they keep whatever else they hold."""
    cls: type = type(value)
    if cls in IMMUTABLE:
        return value
    node = None if cls is np.ndarray or cls.__name__ in _WHOLE else node_of(cls)
    if node is None and not isinstance(value, MutableMapping):
        try:
            return function(value)
        except (TypeError, ValueError) as error:
            what = (
                f"an array of {value.dtype}{list(value.shape)}" if cls is np.ndarray else f"a {cls.__name__}"
            )
            raise Unconvertible(f"holds {what}, which cannot be converted:") from error
    keys, parts = split(value, node or Node.DICT)
    if IMMUTABLE.issuperset(map(type, parts)):
        return value
    return with_parts(value, keys, [map_leaves(part, function) for part in parts])


def with_parts(container: Any, keys: Any, parts: list[Any]) -> Any:
    """Takes what `split` gave."""
    if isinstance(container, tuple):
        return tuple.__new__(type(container), parts)
    put = type(container).__setitem__ if isinstance(container, list | MutableMapping) else object.__setattr__
    for key, part in zip(keys, parts, strict=True):
        put(container, key, part)
    return container
