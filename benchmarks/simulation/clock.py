"""Simulated time, and processes that do one thing at a time in it."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._serial = itertools.count()

    def at(self, when: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (when, next(self._serial), action, arguments))

    def later(self, seconds: float, action: Callable[..., None], *arguments: Any) -> None:
        self.at(self.now + seconds, action, *arguments)

    def run(self, until: float) -> None:
        events = self._events
        while events and events[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        self.now = until


class Thread:
    """A receiver's or a server's event loop. What it is given queues behind what it has."""

    def __init__(self) -> None:
        self.used = 0.0
        self._free_at = 0.0

    def spend(self, start: float, seconds: float) -> float:
        """When it is through."""
        self.used += seconds
        self._free_at = max(self._free_at, start) + seconds
        return self._free_at
