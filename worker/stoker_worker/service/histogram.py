"""Counts of values by size. prometheus-client's own takes a lock, and one value at a time."""

import bisect
from dataclasses import dataclass, field


@dataclass
class Histogram:
    bounds: tuple[float, ...]
    counts: list[int] = field(default_factory=list)  # up to each bound from the one before, and beyond
    total: float = 0.0

    def __post_init__(self) -> None:
        self.counts = self.counts or [0] * (len(self.bounds) + 1)

    def add(self, total: float, count: int = 1) -> None:
        """`count` equal values that add up to `total`."""
        self.counts[bisect.bisect_left(self.bounds, total / count)] += count
        self.total += total

    def copy(self) -> "Histogram":
        return Histogram(self.bounds, self.counts.copy(), self.total)
