"""Tells whether an object has changed in any way, in far less time than a copy of it would take."""

import functools
import operator
import re
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

from stoker_protocol.arrays import IMMUTABLE, Array, as_array
from stoker_protocol.inspection import traits
from stoker_protocol.packing import Packed

try:
    from stoker_worker._copying import dict_version
except ImportError:  # installed without a compiler

    def dict_version(table: dict[Any, Any], /) -> int | None:
        return None


# What a copy shares with its original anyway, or what has no state.
_FIXED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, re.Pattern, range, np.dtype)
# Native tokenizers can be looked into only by a pickle of their whole vocabulary, and are no sample's buffer.
_TOKENIZERS = frozenset({"tokenizers", "sentencepiece", "tiktoken"})

Check = Callable[[], bool]


class ChangeDetector:
    """It has a check for each mutable part."""

    def __init__(self, value: Any) -> None:
        self._checks: list[Check] = []
        seen: dict[int, Any] = {}
        parts = [value]
        while parts:
            part = parts.pop()
            if type(part) not in IMMUTABLE and id(part) not in seen:
                seen[id(part)] = part
                inner = self._add(part)
                parts += () if IMMUTABLE.issuperset(map(type, inner)) else inner
        self._parts = seen

    def unchanged(self) -> bool:
        return all(check() for check in self._checks)

    def _add(self, value: Any) -> list[Any]:
        """Returns what it holds."""
        cls: type = type(value)
        if issubclass(cls, _FIXED) or str(cls.__module__).partition(".")[0] in _TOKENIZERS:
            return []
        if cls is tuple or cls is frozenset:
            return list(value)
        if cls is list or cls is set:
            items = list(value)
            flat = cls is list and len(set(map(type, items))) == 1 and type(items[0]) in (int, str, bytes)
            self._checks.append(functools.partial(_equals if flat else _same, value, items))
            return items
        if issubclass(cls, dict):
            items = [*dict.keys(value), *dict.values(value)]
            if cls.__iter__ is dict.__iter__ and (version := dict_version(value)) is not None:
                self._checks.append(lambda: dict_version(value) == version)
            else:
                items = [*value, *value.values()]
                self._checks.append(lambda: _same([*value, *value.values()], items))
            return [*items, getattr(value, "__dict__", None)]
        if traits.pickles_plainly(cls) and hasattr(value, "__dict__") and not hasattr(cls, "__slots__"):
            attributes = vars(value)
            items = [*attributes, *attributes.values()]
            self._checks.append(lambda: _same([*vars(value), *vars(value).values()], items))
            return items
        if not (cls is np.ndarray and _is_read_only(value)):
            digest = _digest(value)
            self._checks.append(lambda: _digest(value) == digest)
        return []


def _same(items: Any, before: list[Any]) -> bool:
    return len(items) == len(before) and all(map(operator.is_, items, before))


def _equals(items: list[Any], before: list[Any]) -> bool:
    """Ten times as quick, where equal values cannot be told apart."""
    try:
        return items == before
    except ValueError:  # it has been given an array
        return False


def _is_read_only(array: Array) -> bool:
    base: Any = array
    while isinstance(base, np.ndarray) and not base.flags.writeable:
        base = base.base
    return not array.dtype.hasobject and (base is None or isinstance(base, bytes))


def _digest(value: Any) -> Any:
    array = as_array(value)
    if array is not None and array.flags.c_contiguous and array.dtype.kind in "biufc" and array.ndim:
        return array.shape, array.dtype, xxhash.xxh3_128_intdigest(array.data)
    try:
        return xxhash.xxh3_128_intdigest(Packed(value, lazy=True).to_bytes())
    except Exception:  # it has no pickle, so no sample gets a copy of it either
        return None
