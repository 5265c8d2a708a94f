"""Places and targets, judged by the intervals.

A claim has to hold against every peer in the rounds, so none is picked after the results are known.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.race.interval import Ratio
from benchmarks.race.results import Entry, Row
from benchmarks.race.workloads import AHEAD, FIRST_BATCH, NEAR_CEILING, TIED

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


def headline(row: Row) -> Verdict:
    """At start-up, only the peers that use processes count."""
    pairs = [pair for pair in row.ratios(row.headline) if not (row.start_up and pair[0].threads)]
    ratios = [ratio for _, ratio in pairs]
    if row.target == TIED:
        return at_least_tied(pairs, "at least tied")
    if row.target == AHEAD:
        target, result = "ahead of peers on processes", reaches(ratios, 1)
    elif row.target == NEAR_CEILING:
        share = row.share_of_ceiling
        target = f"{SHARE_OF_CEILING:.0%} of the ceiling"
        result = reaches([share] if share else [], SHARE_OF_CEILING)
    else:
        target, result = f"{row.target:g}x the best peer", reaches(ratios, row.target)
    return Verdict(*(pairs[0] if pairs else (None, None)), place(ratios), target, result)


def first_batch(row: Row) -> Verdict:
    pairs = [pair for pair in row.ratios(FIRST_BATCH) if not pair[0].threads]
    return at_least_tied(pairs, "no later than peers on processes")


def at_least_tied(pairs: Sequence[tuple[Entry, Ratio]], target: str) -> Verdict:
    where = place([ratio for _, ratio in pairs])
    result = MISSED if where == "BEHIND" else reaches([ratio for _, ratio in pairs], LOOSEST_TIE)
    return Verdict(*(pairs[0] if pairs else (None, None)), where, target, result)
