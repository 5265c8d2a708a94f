"""When two loaders of one process have the same job, and so may share a template without a second snapshot.

That takes a `key`, or a Factory whose arguments, and whatever its code reads, are plain and unchanged.
Any other source may have changed since the first.
"""

import functools
import logging
import os
import pathlib
import types
from collections.abc import Hashable
from typing import Any

from stoker_protocol.arrays import IMMUTABLE
from stoker_protocol.code import all_names, global_names
from stoker_protocol.origins import is_users
from stoker_protocol.sources import Callback, Factory, Job, Streams, callback_of

_MAX_PARTS = 2000
_MAX_DEPTH = 16
_FIXED = (types.ModuleType, types.CodeType, types.MemberDescriptorType, types.GetSetDescriptorType)


class _Unknown(Exception):
    """The value may change without our seeing it."""


class _Same:
    """Equal only for the very same object, which it keeps from passing its id on."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def identity(job: Job, key: str | None, start: str) -> Hashable | None:
    source = job.source
    if key is None and not isinstance(source, Factory):
        return None
    parts: list[Any] = [type(source), job.collate, job.worker_init, sorted(job.env.items()), start, key]
    if job.caching:
        parts += [job.caching.then, job.caching.memory]
    if key is None:
        parts += [source.target, source.args, source.kwargs, repr(sorted(os.environ.items())), os.getcwd()]
    else:
        thing = callback_of(source)
        thing = thing.func if isinstance(thing, functools.partial) else getattr(thing, "__func__", thing)
        parts.append(thing if isinstance(thing, type | str) else getattr(thing, "__code__", type(thing)))
        parts += [source.args, source.kwargs] if isinstance(source, Factory) else []
    if isinstance(source, Callback | Streams):
        parts.append({name: value for name, value in vars(source).items() if name != "fn"})
    try:
        return _Freezer(trusting=key is not None).freeze(parts, 0)
    except _Unknown:
        return None


class _Freezer:
    """With a key, the user vouches for objects that cannot be looked into, if they are the same objects."""

    def __init__(self, *, trusting: bool) -> None:
        self._trusting = trusting
        self._parts = 0
        self._seen: set[int] = set()

    def freeze(self, value: Any, depth: int) -> Hashable:
        cls: Any = type(value)
        self._parts += 1
        if cls in IMMUTABLE or cls is range or isinstance(value, pathlib.PurePath):
            return cls, value
        label = _Same(getattr(value, "__code__", value) if cls is types.FunctionType else value)
        is_code = isinstance(value, type | types.FunctionType)
        if cls in _FIXED or id(value) in self._seen or (is_code and not is_users(value.__module__)):
            return _Same(value) if id(value) not in self._seen else label
        if self._trusting and isinstance(value, type):
            return label
        if self._parts < _MAX_PARTS and depth < _MAX_DEPTH and (inner := self._inside(value)) is not None:
            self._seen.update([id(value)] if is_code else [])
            return label if is_code else cls, tuple([self.freeze(part, depth + 1) for part in inner])
        if (
            self._trusting
            or isinstance(value, logging.Logger)
            or (callable(value) and not is_users(cls.__module__))
        ):
            return label
        raise _Unknown

    def _inside(self, value: Any) -> list[Any] | None:
        cls = type(value)
        if cls in (list, tuple, dict) and len(value) < _MAX_PARTS:
            return [*value, *value.values()] if cls is dict else list(value)
        if cls is functools.partial:
            return [value.func, value.args, value.keywords]
        if cls is types.MethodType:
            return [value.__func__, value.__self__]
        if cls in (staticmethod, classmethod, property):
            return [value.fget if cls is property else value.__func__]
        if isinstance(value, type):
            own = {
                name: part for name, part in vars(value).items() if not name.startswith("_") or callable(part)
            }
            return [own, value.__bases__]
        if cls is not types.FunctionType:
            return [cls, vars(value)] if is_users(cls.__module__) and hasattr(value, "__dict__") else None
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:
            return None
        # Globals are arguments too, as in `for split in splits`, or `config.SPLIT = split`.
        used = [value.__globals__[name] for name in global_names(value)]
        used = used if not self._trusting or value.__module__ == "__main__" else []
        for module in [
            held for held in used if isinstance(held, types.ModuleType) and is_users(held.__name__)
        ]:
            used += [vars(module)[name] for name in sorted(all_names(value) & vars(module).keys())]
        return [
            value.__code__,
            cells,
            value.__defaults__,
            value.__kwdefaults__,
            used,
        ]
