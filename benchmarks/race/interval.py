"""A ratio and its confidence interval, from trials that were paired by round."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# Student's t for 95% on two sides, by degrees of freedom. Between two, the smaller one's is used.
T_95 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262}
T_95 |= {10: 2.228, 12: 2.179, 15: 2.131, 20: 2.086, 30: 2.042, 60: 2.0}


@dataclass(frozen=True)
class Ratio:
    """From a single round, the interval runs from 0 to infinity."""

    estimate: float
    low: float
    high: float
    rounds: int


def of(ratios: Sequence[float]) -> Ratio:
    """The geometric mean of each round's ratio, so that swapping the two sides gives the reciprocal."""
    logs = list(map(math.log, ratios))
    mean, count = statistics.fmean(logs), len(logs)
    if count == 1:
        return Ratio(ratios[0], 0, math.inf, 1)
    t = T_95[max(degrees for degrees in T_95 if degrees < count)]
    margin = t * statistics.stdev(logs) / math.sqrt(count)
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin), count)
