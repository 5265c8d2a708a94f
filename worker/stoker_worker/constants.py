"""Spares a collate function's samples a copy each of a large object that all point at, like a vocabulary.

Such an object looks just like a buffer that the callback reuses. So it is copied once, that copy stands in
for it in each sample, and digests show whether the callback or the collate has changed either of them since.
"""

import contextlib
import marshal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import xxhash

from stoker_protocol.packing import Packed
from stoker_worker import task_warnings

_CHEAP_SECONDS = 2e-4  # for a copy
# After so many samples, an object is checked only at the end of a task. After so many of those, one that is
# slow to check is checked for only this share of the time.
_SAMPLES_CHECKED = 2
_TASKS_CHECKED = 1
_SLOW_SECONDS = 1e-3
_CHECKING_SHARE = 0.02
_MOST = 32
_MARSHAL_WITHOUT_REFERENCES = 2


class Unsplittable(BaseException):
    """A task with a part of a batch would spend its time on sending the object along."""


@dataclass
class _Constant:
    original: Any
    copy_seconds: float = 0.0
    stand_in: Any = None
    digests: tuple[int | None, ...] | None = None  # of both
    changes: bool = False  # or is not worth keeping track of
    samples: int = 0
    tasks: int = 0
    check_due: float = 0.0
    trusted: bool = False  # it has served in a task that did not end in a check


class Constants:
    """For one executor."""

    def __init__(self) -> None:
        self._known: dict[int, _Constant] = {}
        self._last: dict[int, Any] = {}  # the last sample's objects that were slow to copy
        self._this: dict[int, Any] = {}
        self._used: dict[int, _Constant] = {}  # in this task
        self._sample_began = 0.0
        self._whole = True

    def begin_task(self, *, whole: bool) -> None:
        self._whole, self._sample_began = whole, time.perf_counter()
        self._used.clear()

    def end_sample(self) -> None:
        if self._this or self._last or self._known:
            self._last, self._this, self._sample_began = self._this, {}, time.perf_counter()

    def repeats(self, value: Any) -> bool:
        return id(value) in self._last or id(value) in self._known

    def suspect(self, parts: Iterable[Any]) -> None:
        """Of an object that was slow to copy."""
        self._this.update({id(part): part for part in parts})

    def was_slow(self, value: Any) -> bool:
        return id(value) in self._this

    def take(self, value: Any, copy: Callable[[Any], Any]) -> Any:
        key, started = id(value), time.perf_counter()
        if key in self._last and key not in self._known and len(self._known) < _MOST:
            self._known[key] = _Constant(value)
        constant = self._known.get(key)
        if constant is None or constant.changes:
            made = copy(value)
            if time.perf_counter() - started > _CHEAP_SECONDS:
                self._this[key] = value
            return made
        if constant.digests is None:
            constant.stand_in = copy(value)
            constant.copy_seconds = time.perf_counter() - started
            constant.changes = constant.copy_seconds < _CHEAP_SECONDS
            if constant.changes:
                return constant.stand_in
            constant.digests = _digest(value), _digest(constant.stand_in)
            if constant.stand_in is value:  # it has no pickle, and so no copy
                constant.samples = _SAMPLES_CHECKED
        elif constant.samples < _SAMPLES_CHECKED:
            constant.samples += 1
            constant.changes = _digest(value) != constant.digests[0]
        if constant.changes:
            return copy(value)
        if not self._whole:  # the collate runs elsewhere, where nothing would see it change the stand-in
            if constant.copy_seconds > (started - self._sample_began) / 4:
                raise Unsplittable
            return copy(value)
        self._used[key] = constant
        return constant.stand_in

    def spoiled_task(self) -> bool:
        """Whether an object has changed under the task that has just ended. It is copied from now on."""
        spoiled = False
        for constant in self._used.values():
            started = time.perf_counter()
            if constant.stand_in is constant.original or started < constant.check_due:
                constant.trusted = True
                continue
            if (_digest(constant.original), _digest(constant.stand_in)) != constant.digests:
                spoiled = constant.changes = True
                if constant.trusted:
                    warn_of_change(constant.original)
            constant.tasks, seconds = constant.tasks + 1, time.perf_counter() - started
            if constant.tasks >= _TASKS_CHECKED and seconds > _SLOW_SECONDS:
                constant.check_due = started + seconds / _CHECKING_SHARE
        return spoiled


def warn_of_change(value: Any = None) -> None:
    task_warnings.warn(
        f"many samples point at one large {'object' if value is None else type(value).__name__}, which has "
        "changed, so some of the last batches may have seen it as it was at another time. Return a copy of it"
    )


def _digest(value: Any) -> int | None:
    if type(value) in (dict, list, tuple):
        with contextlib.suppress(
            ValueError
        ):  # unless it holds only built-in types, for which this is quickest
            return xxhash.xxh3_64_intdigest(marshal.dumps(value, _MARSHAL_WITHOUT_REFERENCES))
    try:
        return xxhash.xxh3_64_intdigest(Packed(value, lazy=True).to_bytes())
    except Exception:
        return None
