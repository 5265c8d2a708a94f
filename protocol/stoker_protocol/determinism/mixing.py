"""Which source each position of a mix comes from, in closed form. It is frozen, so it uses only integers.

The sources are halved again and again, and the first `k` positions are split between two halves by rounding.
So any position can be found by itself, and every prefix is within a few items of its weights.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from stoker_protocol.messages.windows import Stage


class Mixture:
    def __init__(self, schedule: Sequence[Stage]) -> None:
        self._firsts = [first for first, _ in schedule]
        self._sums = [list(itertools.accumulate(weights, initial=0)) for _, weights in schedule]

    def shares(self, position: int) -> list[float]:
        sums = self._sums[bisect.bisect(self._firsts, position) - 1]
        return [(high - low) / sums[-1] for low, high in itertools.pairwise(sums)]

    def counts(self, start: int, stop: int) -> dict[int, int]:
        """The items of each source that has any among these positions."""
        counts: dict[int, int] = {}
        for sums, first, last in self._stages(start, stop):
            halves = [(0, len(sums) - 1, first, last)]
            while halves:
                low, high, first, last = halves.pop()
                if first < last and high - low == 1:
                    counts[low] = counts.get(low, 0) + last - first
                elif first < last:
                    middle = (low + high) // 2
                    before, after = (
                        _left(sums, low, middle, high, first),
                        _left(sums, low, middle, high, last),
                    )
                    halves += (middle, high, first - before, last - after), (low, middle, before, after)
        return counts

    def sources(self, start: int, stop: int) -> list[int]:
        """Of each of these positions."""
        return [
            each
            for sums, *span in self._stages(start, stop)
            for each in _sources(sums, 0, len(sums) - 1, *span)
        ]

    def _stages(self, start: int, stop: int) -> Iterator[tuple[list[int], int, int]]:
        """Positions count from the first of their stage."""
        stage = bisect.bisect(self._firsts, start) - 1
        while start < stop:
            end = min([stop, *self._firsts[stage + 1 : stage + 2]])
            yield self._sums[stage], start - self._firsts[stage], end - self._firsts[stage]
            start, stage = end, stage + 1


def _left(sums: list[int], low: int, middle: int, high: int, count: int) -> int:
    """How many of the first `count` positions of sources `low` to `high` go to those before `middle`."""
    whole = sums[high] - sums[low]
    return (2 * count * (sums[middle] - sums[low]) + whole) // (2 * whole)


def _sources(sums: list[int], low: int, high: int, start: int, stop: int) -> list[int]:
    if high - low == 1 or start == stop:
        return [low] * (stop - start)
    middle = (low + high) // 2
    lefts = [_left(sums, low, middle, high, count) for count in range(start, stop + 1)]
    left = iter(_sources(sums, low, middle, lefts[0], lefts[-1]))
    right = iter(_sources(sums, middle, high, start - lefts[0], stop - lefts[-1]))
    return [next(left if after > before else right) for before, after in itertools.pairwise(lefts)]
