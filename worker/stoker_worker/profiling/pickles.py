"""Pickles a source one attribute at a time, with a span for each, and keeps none of the bytes."""

import functools
import itertools
import types
from collections import OrderedDict
from typing import Any

import cloudpickle
import xxhash

from stoker_protocol.arrays import IMMUTABLE
from stoker_protocol.faults import clipped
from stoker_protocol.shipping.pickler import JobPickler
from stoker_protocol.shipping.unpicklable import _parts
from stoker_worker.profiling.events import Work
from stoker_worker.profiling.recorder import Recorder, headline

_MAX_DEPTH = 10
_MAX_PARTS = 2000
_MAX_ITEMS = 32  # a container with more is data, and counts as one
_MAX_ATTRIBUTES = 256
_SMALL = 256
_HEAP_TYPE = 1 << 9


class Scale:
    """One pickler takes all parts, so what two of them share counts for the first."""

    def __init__(self, recorder: Recorder) -> None:
        opened: dict[int, Any] = {}
        usual = JobPickler.persistent_id

        class Pickler(JobPickler):
            def persistent_id(self, value: Any) -> Any:
                return 0 if id(value) in opened else usual(self, value)

        self._recorder = recorder
        self._opened = opened
        self._new_pickler = Pickler
        self._pickler = Pickler(self)
        self._hash = xxhash.xxh3_128()
        self._size = 0
        self._parts = 0
        self.modules: set[str] = set()  # that unpickling would import

    def write(self, data: Any) -> None:
        self._hash.update(data)  # as a shipment does
        self._size += memoryview(data).nbytes

    def weigh(self, value: Any, path: str, depth: int = 0) -> None:
        if id(value) in self._opened:
            return
        before, error = self._size, None
        self._recorder.begin(Work.PICKLE, clipped(f"{type(value).__name__} {path}", 500))
        try:
            if parts := depth < _MAX_DEPTH and self._parts < _MAX_PARTS and _opening(value):
                self._opened[id(value)] = value
                self._parts += len(parts)
                for step, part in parts:
                    self._weigh_part(part, path + step, depth + 1)
            else:
                self._dump(value)
        except Exception as refusal:
            error = headline(refusal)
            self._pickler = self._new_pickler(self)  # its memo holds what it has not finished
        self._recorder.end(lambda: (1, self._size - before), error)

    def _weigh_part(self, part: Any, path: str, depth: int) -> None:
        if type(part) in IMMUTABLE and not (isinstance(part, str | bytes) and len(part) > _SMALL):
            self._dump(part)
        else:
            self.weigh(part, path, depth)

    def _dump(self, value: Any) -> None:
        pickler = self._pickler
        try:
            pickler.dump(value)
        finally:
            self.modules |= pickler.modules
            while pickler.buffers:
                self.write(pickler.buffers.pop())


def _opening(value: Any) -> list[tuple[str, Any]] | None:
    """Its parts, if its pickle is just theirs."""
    cls: Any = type(value)
    limit = _MAX_ATTRIBUTES
    if cls in (list, tuple, dict, OrderedDict):
        limit = _MAX_ITEMS
    elif isinstance(value, type | types.FunctionType):
        if cloudpickle.cloudpickle._should_pickle_by_reference(value):
            return None
    elif cls not in (functools.partial, types.MethodType) and not _is_plain(cls):
        return None
    parts = list(itertools.islice(_parts(value), limit + 1))
    if isinstance(value, type):
        parts = [part for part in parts if part[0] != "._abc_impl"]  # cloudpickle leaves it out
    elif _is_plain(cls) and len(parts) == 1:  # its class alone: the state is no dict, or cannot be had
        return None
    return parts if len(parts) <= limit else None


def _is_plain(cls: Any) -> bool:
    """A class that is written in Python, and pickles as its state."""
    return (
        cls.__reduce_ex__ is object.__reduce_ex__
        and cls.__reduce__ is object.__reduce__
        and cls.__new__ is object.__new__
        and bool(cls.__flags__ & _HEAP_TYPE)
        and not cls.__module__.startswith(("pandas.", "numpy.", "scipy."))
    )
