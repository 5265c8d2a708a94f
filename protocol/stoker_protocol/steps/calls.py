"""Calls a map's function: on lists, on threads or on an event loop."""

import contextlib
import contextvars
import copy
import functools
import os
import threading
from collections.abc import Mapping, Sized
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stoker_protocol.arrays import IMMUTABLE
from stoker_protocol.randomness import Draws, draws
from stoker_protocol.steps.description import MapStep, is_async

if TYPE_CHECKING:  # it takes longer to import than all of Stoker
    import asyncio


class BadStep(Exception):
    """A step has got or given something unusable. The message goes on a sentence that begins with the
    record."""


class Failed(NamedTuple):
    """In place of a sample's result."""

    error: Exception


class Calls:
    """Has the threads of each map with `concurrency`. They end when it is collected."""

    def __init__(self) -> None:
        self._pools: dict[int, Any] = {}

    def submit(self, step: MapStep, value: Any, own: Draws | None) -> "Future[Any]":
        if is_async(step.fn):
            import asyncio

            turns = self._pools.setdefault(id(step), asyncio.Semaphore(step.concurrency or 1))
            return asyncio.run_coroutine_threadsafe(_awaited(step, value, own, turns), _loop(os.getpid()))
        if id(step) not in self._pools:
            from concurrent.futures import ThreadPoolExecutor

            self._pools[id(step)] = ThreadPoolExecutor(step.concurrency, "stoker-map")
        future: Future[Any] = self._pools[id(step)].submit(
            contextvars.Context().run, _called, step, value, own
        )
        return future

    def alone(self, step: MapStep, value: Any, own: Draws | None) -> Any:
        given = [value] if step.batch else value
        result = self.submit(step, given, own).result() if step.concurrency else step.fn(given)
        return results_of(step, [value], result)[0]

    def one_by_one(self, step: MapStep, values: list[Any], own: Draws, error: Exception) -> list[Any]:
        """The results of a call that has raised `error`. Only if no value fails by itself are all to
        blame."""
        results: list[Any] = []
        token = draws.set(own)
        try:
            for value in values if len(values) > 1 else ():
                try:
                    results.append(detached(self.alone(step, value, own)))
                except Exception as single:
                    results.append(Failed(single))
        finally:
            draws.reset(token)
        return results if Failed in map(type, results) else [Failed(error)] * len(values)


def results_of(step: MapStep, given: list[Any], result: Any) -> list[Any]:
    """One for each of the values that one call was given."""
    if not step.batch:
        return [result]
    if not isinstance(result, Sized) or hasattr(result, "keys") or isinstance(result, str | bytes):
        hint = ', such as its ["input_ids"]' * (isinstance(result, Mapping) and "input_ids" in result)
        raise BadStep(f"is in a batch for which map returned a {type(result).__name__}, and not a list{hint}")
    if len(result) != len(given):
        raise BadStep(
            f"is in a batch of {len(given)} for which map returned {len(result)}: use flat_map or filter for "
            "that"
        )
    return list(result)  # type: ignore[call-overload,no-any-return]


def detached(value: Any) -> Any:
    """A copy, for a value that is kept while the function that gave it runs again, and may reuse its
    buffer."""
    cls = type(value)
    if cls in IMMUTABLE:
        return value
    if cls is np.ndarray:
        return value.copy()
    if cls is list or cls is tuple:
        return cls(value if IMMUTABLE.issuperset(map(type, value)) else map(detached, value))
    if cls is dict:
        return {key: detached(each) for key, each in value.items()}
    with contextlib.suppress(Exception):  # such as an open file
        return copy.deepcopy(value)
    return value


def _called(step: MapStep, value: Any, own: Draws | None) -> Any:
    draws.set(own)
    return detached(step.fn(value))


async def _awaited(step: MapStep, value: Any, own: Draws | None, turns: "asyncio.Semaphore") -> Any:
    async with turns:
        draws.set(own)
        return detached(await step.fn(value))


@functools.lru_cache(1)
def _loop(pid: int) -> "asyncio.AbstractEventLoop":
    """One for the life of a process, since clients such as aiohttp's belong to the loop that they began
    on."""
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="stoker-async", daemon=True).start()
    return loop
