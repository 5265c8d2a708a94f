"""A pickler whose output is the same whenever the same program runs, so that its digest can name a job.

What differs between runs without changing a job's batches goes into a side table, outside the digest: file
names and line numbers, cloudpickle's ids of classes, and generators that Stoker seeds anyway.
"""

import functools
import importlib
import io
import mmap
import os
import pickle
import random
import sys
import types
from typing import Any

import cloudpickle
import numpy as np

from stoker_protocol.arrays import as_array, as_tensor, is_tensor
from stoker_protocol.determinism import generators, object_walk
from stoker_protocol.inspection import origins
from stoker_protocol.inspection.bytecode import imported_names
from stoker_protocol.inspection.traits import restores_state
from stoker_protocol.pickling import _cached, _cached_property, _map_again, _placed_code
from stoker_protocol.shipping import shared_objects

_OUT_OF_BAND = 64 << 10
_CACHED: Any = type(functools.cache(id))
_CLASS_IDS = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID


class _Aside:
    """A value for the side table."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _SortedSet:
    """Unpickles as the set. The pickler has no other hook for sets than `persistent_id`."""

    def __init__(self, items: set[Any] | frozenset[Any]) -> None:
        self.items = items

    def __reduce__(self) -> tuple[Any, ...]:
        if all(type(item) is str for item in self.items):
            return type(self.items), (sorted(self.items),)
        items = sorted(self.items, key=_sort_key)
        if isinstance(self.items, frozenset):
            return frozenset, (items,)
        return set, (), items, None, None, set.update  # filled later, since an item may refer back to it


def _sort_key(item: Any) -> str:
    if isinstance(item, frozenset):
        return repr(sorted(map(_sort_key, item)))
    text = repr(item)
    return repr(getattr(item, "__dict__", "")) if " at 0x" in text else text


class JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`seeded` are the roots of the objects whose generators may go into the side table."""

    def __init__(self, file: Any, seeded: dict[str, Any] | None = None, *, has_set_up: bool = False) -> None:
        buffers: list[memoryview] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes <= _OUT_OF_BAND:
                return True
            buffers.append(buffer.raw())
            return False

        super().__init__(file, protocol=5, buffer_callback=in_band)
        self.buffers = buffers
        self.aside: list[Any] = []
        self.by_value: list[tuple[type, int]] = []  # with their ids in this process
        self.modules: set[str] = set()  # that the pickle needs
        self.definitions: list[types.CodeType] = []  # that go by value
        self._generators = _generators_to_set_aside(seeded or {}, has_set_up)  # by id, with their twins'
        self._stand_ins: dict[int, tuple[Any, Any]] = {}

    def persistent_id(self, value: Any) -> Any:
        cls = type(value)
        if cls is str and (len(value) != 32 or value not in _CLASS_IDS):
            return None
        if cls is set or cls is frozenset:
            return self._stand_ins.setdefault(id(value), (value, _SortedSet(value)))[1]
        if cls is not str and cls is not _Aside and id(value) not in self._generators:
            return None
        if id(value) not in self._stand_ins:
            twin = self._generators.get(id(value), ())
            self._stand_ins[id(value)] = value, (len(self.aside), cls.__name__, *twin)
            self.aside.append(value.value if cls is _Aside else value)
        return self._stand_ins[id(value)][1]

    def reducer_override(self, value: Any) -> Any:
        if (shared := shared_objects.reduce(value)) is not NotImplemented:
            return shared
        if isinstance(value, np.memmap) and (by_path := _by_path(value)):
            return by_path
        if is_tensor(value) and not value.requires_grad and (array := as_array(value)) is not None:
            return as_tensor, (array,)  # torch's own pickle holds an address
        if isinstance(value, io.TextIOWrapper):
            # cloudpickle would read the whole file into a StringIO, and move the trainer's offset.
            raise TypeError("cannot pickle an open file")
        if isinstance(value, types.CodeType):
            self.modules.update(imported_names(value))
            self.definitions.append(value)
            make, args = self.dispatch_table[types.CodeType](value.replace(co_firstlineno=1, co_filename=""))
            return _placed_code, (make, args, _Aside((value.co_filename, value.co_firstlineno)))
        if type(value) is functools.cached_property:
            return _cached_property, (value.func, value.attrname)  # without its lock
        if type(value) is _CACHED and value.__module__ == "__main__":  # which would go by name
            options = value.cache_parameters()
            return _cached, (value.__wrapped__, options["maxsize"], options["typed"])
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
            # A lazy module, such as transformers, pickles its tables, whose order differs from run to run.
            if type(value) is not types.ModuleType and type(sys.modules.get(value.__name__)) is type(value):
                return importlib.import_module, (value.__name__,)
        elif isinstance(value, types.FunctionType):
            # Left to itself, cloudpickle adds the script's __file__ whether or not the function uses it.
            scope = value.__globals__
            self.globals_ref.setdefault(
                id(scope), {key: scope.get(key) for key in ("__name__", "__package__")}
            )
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            if callable(value) and isinstance(module := getattr(value, "__module__", None), str):
                self.modules.add(module)
        elif isinstance(value, type) and len(reduced) > 2:
            self.by_value.append((value, id(value)))
            for cache in ("__slotnames__", "__firstlineno__"):
                reduced[2][0].pop(cache, None)
        return reduced


class JobUnpickler(pickle.Unpickler):
    def __init__(self, file: Any, buffers: list[memoryview], aside: list[Any]) -> None:
        super().__init__(file, buffers=buffers)
        self._aside = aside

    def persistent_load(self, stand_in: Any) -> Any:
        return self._aside[stand_in[0]] if type(stand_in) is tuple else stand_in


def _generators_to_set_aside(roots: dict[str, Any], has_set_up: bool) -> dict[int, tuple[int, ...]]:
    """Their state is overwritten before the first sample. Only set-up could draw from it earlier, so
    where there is any, just NumPy's that were never given a seed count.

    Twins stay in step, so for the id of each that is one, it gives the place of the first like it.
    """
    held = [value for _, value in object_walk.walk(roots)]
    drawn_early = has_set_up or any(
        restores_state(value) and origins.is_users(type(value).__module__) for value in held
    )
    found = []
    for value in held:
        if type(value) in (np.random.Generator, np.random.RandomState):
            entropy = getattr(value._bit_generator.seed_seq, "entropy", None)
            if not drawn_early or (isinstance(entropy, int) and entropy >> 64):
                found.append(value)
        elif type(value) is random.Random and not drawn_early:
            found.append(value)
    cores = [generators.core_of(value) for value in found]
    twins, places = generators.twins(cores), {id(core): place for place, core in enumerate(cores)}
    return {
        id(value): (places[twins[id(core)]],) if id(core) in twins else ()
        for value, core in zip(found, cores, strict=True)
    }


def _by_path(array: "np.memmap[Any, Any]") -> tuple[Any, ...] | None:
    """How to map a read-only memmap, or any view of one, again."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not isinstance(whole.base, mmap.mmap) or whole.mode != "r" or not array.size:
        return None
    if not whole.filename or not os.path.exists(whole.filename):
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    return _map_again, (os.fspath(whole.filename), array.shape, array.dtype, offset, array.strides)
