"""A run's record, and what follows from it. It needs nothing but the JSON, so any machine can render it.

A cell is the medians of the contestant's best variant. Stoker ties with the best peer when it is within 3%
of it, or within 50 ms for a time.
"""

from dataclasses import dataclass
from typing import Any

from benchmarks.race.contestants import CEILING, STOKER
from benchmarks.race.workloads import RATE
from benchmarks.runner import Values, medians

TIE, TIE_SECONDS = 0.03, 0.05
LEAD, SHARE_OF_CEILING = 1.5, 0.95

Document = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    variant: str
    values: Values
    figures: list[float]  # the headline of each trial

    @property
    def spread(self) -> float:
        return max(self.figures) - min(self.figures)


class Row:
    """One workload's results."""

    def __init__(self, document: Document, name: str) -> None:
        self.name = name
        self.title, self.headline, self.limit = (
            document["workloads"][name][key] for key in ("title", "headline", "limit")
        )
        self.variants: dict[str, list[Cell]] = {}  # the best first
        self.problems: dict[str, str] = {}
        for contestant, about in document["contestants"].items():
            # The peers have no warm start, so they show their cold one.
            workload = "cold" if name == "warm" and contestant != STOKER else name
            key = workload, contestant
            trials = [each for each in document["trials"] if (each["workload"], each["contestant"]) == key]
            if cells := self._cells([each for each in trials if "values" in each]):
                self.variants[contestant] = cells
            if about.get("skipped") or any("error" in each for each in trials):
                self.problems[contestant] = "skipped" if about.get("skipped") else "failed"
        self.cells = {contestant: cells[0] for contestant, cells in self.variants.items()}

    def _cells(self, trials: list[dict[str, Any]]) -> list[Cell]:
        by_variant: dict[str, list[Values]] = {}
        for each in trials:
            by_variant.setdefault(each["variant"], []).append(each["values"])
        cells = [
            Cell(variant, medians(results), [values[self.headline] for values in results])
            for variant, results in by_variant.items()
        ]
        return sorted(cells, key=self.speed, reverse=True)

    def speed(self, cell: Cell) -> float:
        """More is better."""
        figure = cell.values[self.headline]
        return figure if self.headline == RATE else 1 / figure

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.cells if name not in (STOKER, CEILING)]
        return max(peers, key=lambda name: self.speed(self.cells[name]), default=None)

    @property
    def lead(self) -> float | None:
        """Stoker's speed over the best peer's."""
        if STOKER not in self.cells or not self.best_peer:
            return None
        return self.speed(self.cells[STOKER]) / self.speed(self.cells[self.best_peer])

    @property
    def place(self) -> str | None:
        if (lead := self.lead) is None:
            return None
        ours, theirs = (self.cells[name].values[self.headline] for name in (STOKER, self.best_peer))
        if abs(lead - 1) <= TIE or (self.headline != RATE and abs(ours - theirs) <= TIE_SECONDS):
            return "tied"
        return "first" if lead > 1 else "BEHIND"

    @property
    def share_of_ceiling(self) -> float | None:
        if STOKER not in self.cells or CEILING not in self.cells:
            return None
        return self.cells[STOKER].values[RATE] / self.cells[CEILING].values[RATE]

    @property
    def target(self) -> str:
        return (
            f"{LEAD}x the best peer" if self.limit == "loader" else f"{SHARE_OF_CEILING:.0%} of the ceiling"
        )

    @property
    def met(self) -> bool | None:
        loader = self.limit == "loader"
        figure, bound = (self.lead, LEAD) if loader else (self.share_of_ceiling, SHARE_OF_CEILING)
        return None if figure is None else figure >= bound


def rows(document: Document) -> list[Row]:
    return [Row(document, name) for name in document["workloads"]]
