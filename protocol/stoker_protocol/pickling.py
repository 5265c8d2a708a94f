"""The functions that a job's pickle calls for what has no pickle of its own. Their names are frozen."""

import functools
from typing import Any

import numpy as np

from stoker_protocol.arrays import Array


def _cached_property(function: Any, name: str) -> Any:
    made = functools.cached_property(function)
    made.attrname = name
    return made


def _cached(function: Any, size: int | None, typed: bool) -> Any:
    return functools.lru_cache(size, typed)(function)


def _placed_code(make: Any, args: tuple[Any, ...], place: tuple[str, int]) -> Any:
    return make(*args).replace(co_filename=place[0], co_firstlineno=place[1])


def _map_again(path: str, shape: tuple[int, ...], dtype: Any, offset: int, strides: tuple[int, ...]) -> Array:
    whole = np.memmap(path, np.uint8, "r")
    return np.ndarray(shape, dtype, whole, offset, strides).view(np.memmap)
