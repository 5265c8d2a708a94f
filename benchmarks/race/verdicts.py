"""Places and targets, judged by the intervals.

A claim has to hold against every peer in the rounds, so none is picked after the results are known.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.race.interval import Ratio
from benchmarks.race.results import Entry, Row
from benchmarks.race.workloads import (
    AHEAD,
    AHEAD_AT_CEILING,
    FIRST_BATCH,
    NEAR_CEILING,
    TIED,
    TIED_NEAR_CEILING,
)

SHARE_OF_CEILING = 0.95
LOOSEST_TIE = 0.5  # an interval that reaches lower is mostly noise, and meets no target
MET, MISSED, UNDECIDED = "met", "MISSED", "undecided"


@dataclass(frozen=True)
class Verdict:
    closest: Entry | None
    ratio: Ratio | None  # to the closest
    place: str
    target: str
    result: str


def place(ratios: Sequence[Ratio]) -> str:
    if not ratios:
        return ""
    if any(ratio.high < 1 for ratio in ratios):
        return "BEHIND"
    if any(ratio.rounds == 1 for ratio in ratios):
        return UNDECIDED
    return "first" if all(ratio.low > 1 for ratio in ratios) else "tied"


def reaches(ratios: Sequence[Ratio], bound: float) -> str:
    if not ratios:
        return ""
    if any(ratio.high < bound for ratio in ratios):
        return MISSED
    return MET if all(ratio.low >= bound for ratio in ratios) else UNDECIDED


def ties(ratios: Sequence[Ratio]) -> str:
    return MISSED if place(ratios) == "BEHIND" else reaches(ratios, LOOSEST_TIE)


def both(*results: str) -> str:
    """A target in two parts is not met while one was not measured."""
    return MISSED if MISSED in results else results[0] if len(set(results)) == 1 else UNDECIDED


def headline(row: Row) -> Verdict:
    """For the target AHEAD, only the peers that use processes count."""
    pairs = [pair for pair in row.ratios(row.headline) if not (row.target == AHEAD and pair[0].threads)]
    ratios = [ratio for _, ratio in pairs]
    shares = [share] if (share := row.share_of_ceiling) else []
    if row.target == TIED:
        return at_least_tied(pairs, "at least tied")
    if row.target == AHEAD:
        target, result = "ahead of peers on processes", reaches(ratios, 1)
    elif row.target == NEAR_CEILING:
        target, result = f"{SHARE_OF_CEILING:.0%} of the ceiling", reaches(shares, SHARE_OF_CEILING)
    elif row.target == TIED_NEAR_CEILING:
        target = f"{SHARE_OF_CEILING:.0%} of the ceiling, and at least tied"
        result = both(reaches(shares, SHARE_OF_CEILING), ties(ratios))
    elif row.target == AHEAD_AT_CEILING:
        target = "no slower than a first start, and ahead of every peer"
        result = both(ties(shares), reaches(ratios, 1))
    else:
        target, result = f"{row.target:g}x the best peer", reaches(ratios, row.target)
    return Verdict(*(pairs[0] if pairs else (None, None)), place(ratios), target, result)


def first_batch(row: Row) -> Verdict:
    pairs = [pair for pair in row.ratios(FIRST_BATCH) if not pair[0].threads]
    return at_least_tied(pairs, "no later than peers on processes")


def at_least_tied(pairs: Sequence[tuple[Entry, Ratio]], target: str) -> Verdict:
    ratios = [ratio for _, ratio in pairs]
    return Verdict(*(pairs[0] if pairs else (None, None)), place(ratios), target, ties(ratios))
