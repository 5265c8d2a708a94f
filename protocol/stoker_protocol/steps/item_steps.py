"""Runs a source's item steps on some of its items.

A map with `batch` or `concurrency` needs them all at hand. So the steps up to the last such map run early,
one step at a time. The others run for one item after another, when its row is asked for.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from stoker_protocol.determinism.seeds import derive
from stoker_protocol.randomness import Draws, draws
from stoker_protocol.steps.calls import Calls, Failed, detached, results_of
from stoker_protocol.steps.description import MapStep

_clock = time.perf_counter


class ItemRun:
    """`load(n)` gives the nth item, and `seeds` has one for each. It adds to `seconds`, which has a place for
    loading and one for each step."""

    def __init__(
        self, steps: Sequence[MapStep], load: Callable[[int], Any], seeds: list[int], seconds: list[float]
    ) -> None:
        self._steps = steps
        self._load = load
        self._seeds = seeds
        self._seconds = seconds
        self._early = max([number for number, step in enumerate(steps, 1) if not step.is_plain], default=0)
        self._draws = list(map(Draws, seeds))
        self._values: list[Any] = []
        self.awaited: list[tuple[int, Future[Any]]] = []  # each with its first item

    def late_seed(self, item: int) -> int:
        """For the global generators, before `result`."""
        return derive("step", self._seeds[item], self._early)

    def early_steps(self, calls: Calls, before: Callable[[int, int], None]) -> Iterator[None]:
        """Yields whenever it needs all of `awaited` to end. `before` gets an item, and a seed for the global
        generators."""
        if not self._early:
            return
        for item in range(len(self._seeds)):
            self._values.append(self._call(0, item, self._load, item, before))
        for number, step in enumerate(self._steps[: self._early], 1):
            good = [item for item, value in enumerate(self._values) if type(value) is not Failed]
            groups = [good[at : at + (step.batch or 1)] for at in range(0, len(good), step.batch or 1)]
            given = [
                [self._values[item] for item in group] if step.batch else self._values[group[0]]
                for group in groups
            ]
            if step.concurrency:
                started = _clock()
                self.awaited = [
                    (group[0], calls.submit(step, value, self._draws[group[0]]))
                    for group, value in zip(groups, given, strict=True)
                ]
                yield
                results = [_outcome(future) for _, future in self.awaited]
                self.awaited = []
                self._seconds[number] += _clock() - started
            else:
                results = [
                    self._call(number, group[0], step.fn, value, before)
                    for group, value in zip(groups, given, strict=True)
                ]
            for group, result in zip(groups, results, strict=True):
                self._share_out(step, group, result, calls)

    def result(self, item: int) -> Any:
        token, seconds, started = draws.set(self._draws[item]), self._seconds, _clock()
        try:
            if self._early:
                value, self._values[item] = self._values[item], None
                if type(value) is Failed:
                    raise value.error
            else:
                value = self._load(item)
                seconds[0] -= started - (started := _clock())
            for number, step in enumerate(self._steps[self._early :], self._early + 1):
                value = step.fn(value)
                seconds[number] -= started - (started := _clock())
            return value
        finally:
            draws.reset(token)

    def cancel(self) -> None:
        for _, future in self.awaited:
            future.cancel()

    def _call(
        self, number: int, item: int, fn: Callable[[Any], Any], value: Any, before: Callable[[int, int], None]
    ) -> Any:
        before(item, derive("early step", self._seeds[item], number))
        token, started = draws.set(self._draws[item]), _clock()
        try:
            return detached(fn(value))
        except Exception as error:
            return Failed(error)
        finally:
            draws.reset(token)
            self._seconds[number] += _clock() - started

    def _share_out(self, step: MapStep, group: list[int], result: Any, calls: Calls) -> None:
        try:
            if type(result) is Failed:
                raise result.error
            results = results_of(step, group, result)
        except Exception as error:
            values = [self._values[item] for item in group]
            results = calls.one_by_one(step, values, self._draws[group[0]], error)
        for item, each in zip(group, results, strict=True):
            self._values[item] = each


def run_alone(steps: Sequence[MapStep], value: Any, calls: Calls) -> Any:
    """One item through all the steps, with whatever generators are current."""
    for step in steps:
        value = calls.alone(step, value, draws.get())
    return value


def _outcome(future: "Future[Any]") -> Any:
    try:
        return future.result()
    except Exception as error:
        return Failed(error)
