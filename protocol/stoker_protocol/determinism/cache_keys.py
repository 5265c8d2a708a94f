"""The name under which a key's sample is cached. The cached half is seeded from it, so this is frozen.

A pickle would not do: its bytes depend on which of the key's parts are the same object.
"""

import enum
from pathlib import PurePath
from typing import Any

import xxhash

from stoker_protocol.arrays import IMMUTABLE, as_array, is_numpy_scalar
from stoker_protocol.determinism.buckets import name_of_index
from stoker_protocol.tree import node_of, split


class Nameless(TypeError):
    """Its message goes on a sentence that begins with the sample."""


def name_of_key(key: Any) -> bytes:
    """16 bytes. Keys of different types differ, since the source may tell them apart."""
    return name_of_index(key) if type(key) is int else xxhash.xxh3_128_digest(ascii(_plain(key)).encode())


def _plain(key: Any) -> Any:
    cls: type = type(key)
    if cls in IMMUTABLE:
        return key
    if node := node_of(cls):
        names, values = split(key, node)
        return [cls.__name__, *map(_plain, names), *map(_plain, values)]
    if isinstance(key, enum.Enum):
        return [cls.__name__, _plain(key.value)]
    if isinstance(key, slice | range):
        return [cls.__name__, *map(_plain, (key.start, key.stop, key.step))]
    if isinstance(key, bytes):
        return [cls.__name__, bytes(key)]
    if isinstance(key, str | PurePath):
        return [cls.__name__, str(key)]
    array = key if is_numpy_scalar(cls) else as_array(key)
    if array is not None and not array.dtype.hasobject:
        dtype = str(array.dtype) if array.dtype.kind == "V" else array.dtype.str  # that has only their size
        return [cls.__name__, dtype, array.shape, array.tobytes()]
    raise Nameless(
        f"cannot be cached under a {cls.__name__}. Keys must be numbers, strings, paths or arrays, or "
        "tuples, lists, dicts or dataclasses of those"
    )
