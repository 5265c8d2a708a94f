"""Spares a collate function's samples a copy each of a large object that all point at, like a vocabulary.

Such an object looks just like a buffer that the callback reuses. So one copy stands in for it, and only for
as long as each sample finds it unchanged. If the collate changes that copy, the batch is made again.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from stoker_worker.executor.change_detection import ChangeDetector
from stoker_worker.process import task_warnings

_CHEAP_SECONDS = 2e-4  # for a copy
_WORTH_A_WARNING_SECONDS = 1.0
_MOST = 32


class Unsplittable(BaseException):
    """A task with a part of a batch would spend its time on sending the object along."""


@dataclass
class _StandIn:
    value: Any
    original_watch: ChangeDetector
    watch: ChangeDetector


@dataclass
class _Constant:
    original: Any
    stand_in: _StandIn | None = None
    copy_seconds: float = 0.0
    check_seconds: float = 0.0  # in all, where they were most of a sample's time
    credit: int = 2  # for the samples that found it unchanged, less a price for each copy

    @property
    def given_up(self) -> bool:
        return self.credit <= 0


class Constants:
    """For one executor."""

    def __init__(self) -> None:
        self.enabled = True
        self._known: dict[int, _Constant] = {}
        self._last: dict[int, Any] = {}  # the last sample's objects that were slow to copy
        self._this: dict[int, Any] = {}
        self._used: dict[int, tuple[_Constant, _StandIn]] = {}  # in this task
        self._sample_began = 0.0
        self._whole = True

    @property
    def used(self) -> bool:
        return bool(self._used)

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
        if constant is None or constant.given_up or not self.enabled:
            made = copy(value)
            if time.perf_counter() - started > _CHEAP_SECONDS:
                self._this[key] = value
            return made
        stand_in, own_seconds = constant.stand_in, started - self._sample_began
        if stand_in is None or not self._still_fits(constant, stand_in, own_seconds):
            return self._renew(constant, copy)
        if not self._whole:  # the collate runs elsewhere, where nothing would see it change the stand-in
            if constant.copy_seconds > own_seconds / 4:
                raise Unsplittable
            return copy(value)
        self._used[id(stand_in)] = constant, stand_in
        return stand_in.value

    def spoiled_task(self) -> bool:
        """Whether the collate has changed a stand-in. That object is copied for each sample from now on."""
        spoiled = [constant for constant, stand_in in self._used.values() if not stand_in.watch.unchanged()]
        for constant in spoiled:
            constant.credit, constant.stand_in = 0, None
        return bool(spoiled)

    def _still_fits(self, constant: _Constant, stand_in: _StandIn, own_seconds: float) -> bool:
        started = time.thread_time()  # a busy machine is no reason for the warning
        if not stand_in.original_watch.unchanged():
            return False
        constant.credit += 1
        if (seconds := time.thread_time() - started) > max(own_seconds, 5 * _CHEAP_SECONDS):
            constant.check_seconds += seconds
        if constant.check_seconds > _WORTH_A_WARNING_SECONDS:
            task_warnings.warn(
                f"its samples all point at one large {type(constant.original).__name__}, and most of "
                "their time goes to checking that it has not changed. Give it to the collate instead, or if "
                "it is a NumPy array, make it read-only"
            )
        return True

    def _renew(self, constant: _Constant, copy: Callable[[Any], Any]) -> Any:
        started = time.perf_counter()
        made = copy(constant.original)
        constant.copy_seconds = time.perf_counter() - started
        constant.credit -= 1 if constant.stand_in is None else 4
        if constant.given_up or constant.copy_seconds < _CHEAP_SECONDS:
            constant.credit, constant.stand_in = 0, None
        elif made is constant.original:  # it has no pickle, and so no copy
            constant.stand_in = _StandIn(made, ChangeDetector(None), ChangeDetector(None))
        else:
            constant.stand_in = _StandIn(made, ChangeDetector(constant.original), ChangeDetector(made))
            if self._whole:
                self._used[id(constant.stand_in)] = constant, constant.stand_in
        return made
