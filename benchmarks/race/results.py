"""A run's record, and the figures in it. It needs nothing but the JSON, so any machine can render it.

A trial belongs to the heat, which chooses variants and finalists, or to a numbered round. A winner of a heat
was partly lucky, so ratios come from the rounds alone.
"""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.race import interval
from benchmarks.race.contestants import CEILING, STOKER
from benchmarks.race.interval import Ratio
from benchmarks.race.trial import STALLED
from benchmarks.race.workloads import CUT_OFF, FIRST_BATCH, INLINE, RATE, THREADS
from benchmarks.runner import Values

HEAT = 0  # in place of a round's number

Document = dict[str, Any]
Round = tuple[int, int]  # the run, and the round's number in it


@dataclass
class Entry:
    """One variant of one contestant, on one workload."""

    contestant: str
    variant: str
    heat: Values = field(default_factory=dict)
    rounds: dict[Round, Values] = field(default_factory=dict)

    @property
    def threads(self) -> bool:
        return self.variant in (THREADS, INLINE)

    @property
    def cut_off(self) -> bool:
        """Whether a trial was stopped, so that its time is only a lower bound."""
        return any(CUT_OFF in values for values in (self.heat, *self.rounds.values()))

    def figures(self, measure: str) -> dict[Round, float]:
        return {key: values[measure] for key, values in self.rounds.items() if measure in values}

    def figure(self, measure: str) -> float | None:
        """The median of its rounds, or else its heat."""
        figures = self.figures(measure)
        return statistics.median(figures.values()) if figures else self.heat.get(measure)


def speed(measure: str, figure: float) -> float:
    """More is better."""
    return figure if measure == RATE else 1 / figure


def ranked(entries: Sequence[Entry], measure: str) -> list[Entry]:
    """Each contestant's best entry, the best first. The heat decides, where there was one."""
    figures = [(entry.heat.get(measure) or entry.figure(measure), entry) for entry in entries]
    best: dict[str, Entry] = {}
    for _, entry in sorted((each for each in figures if each[0]), key=lambda each: -speed(measure, each[0])):
        best.setdefault(entry.contestant, entry)
    return list(best.values())


class Row:
    """One workload's results."""

    def __init__(self, document: Document, name: str) -> None:
        about = document["workloads"][name]
        self.name, self.title, self.headline = name, about["title"], about["headline"]
        self.target, self.peers_from = about["target"], about["peers_from"] or name
        self.unit, self.notes = about.get("unit", self.headline), about.get("notes", [])
        self.problems = {key: "skipped" for key, each in document["contestants"].items() if "skipped" in each}
        entries: dict[tuple[str, str], Entry] = {}
        for each in document["trials"]:
            contestant, variant = key = each["contestant"], each["variant"]
            if each["workload"] != (name if contestant == STOKER else self.peers_from):
                continue
            if "error" in each:
                self.problems[contestant] = "failed"
                continue
            entry = entries.setdefault(key, Entry(contestant, variant))
            if each["round"] == HEAT:
                entry.heat = each["values"]
            else:
                entry.rounds[each.get("run", 0), each["round"]] = each["values"]
        self.entries = list(entries.values())
        self.ours = next((entry for entry in self.entries if entry.contestant == STOKER), None)
        self.ceiling = next((entry for entry in self.entries if entry.contestant == CEILING), None)
        self.peers = [entry for entry in self.entries if entry.contestant not in (STOKER, CEILING)]
        if self.ceiling and about["limit"] == "step" and self.headline == RATE:
            self._lift(self.ceiling)

    def _lift(self, ceiling: Entry) -> None:
        """The step's own speed varies between trials, so a round's ceiling is its fastest step."""
        for key, own in ceiling.rounds.items():
            trials = [entry.rounds.get(key, {}) for entry in self.entries]
            fastest = max(each[RATE] / (1 - each[STALLED] / 100) for each in trials if RATE in each)
            ceiling.rounds[key] = own | {RATE: fastest}

    @property
    def start_up(self) -> bool:
        return self.headline == FIRST_BATCH

    def entry(self, contestant: str, measure: str, threads: bool | None = None) -> Entry | None:
        """The contestant's best by `measure`: on threads, on processes or, with None, on either."""
        entries = [
            each for each in self.entries if each.contestant == contestant and threads in (None, each.threads)
        ]
        return next(iter(ranked(entries, measure)), None)

    def ratio(self, rival: Entry, measure: str) -> Ratio | None:
        """Stoker's speed over the rival's, in the rounds that both ran."""
        ours, theirs = self.ours.figures(measure) if self.ours else {}, rival.figures(measure)
        if CUT_OFF in rival.heat and measure in rival.heat:  # it would take at least as long in every round
            theirs = dict.fromkeys(ours, rival.heat[measure])
        ratios = [speed(measure, ours[key]) / speed(measure, theirs[key]) for key in ours if key in theirs]
        if not ratios:
            return None
        ratio = interval.of(ratios)
        if self.ours and self.ours.cut_off:
            ratio = dataclasses.replace(ratio, low=0)
        return dataclasses.replace(ratio, high=math.inf) if rival.cut_off else ratio

    def ratios(self, measure: str) -> list[tuple[Entry, Ratio]]:
        """To each peer that has one, the closest first."""
        pairs = [(peer, ratio) for peer in self.peers if (ratio := self.ratio(peer, measure))]
        return sorted(pairs, key=lambda pair: pair[1].estimate)

    @property
    def share_of_ceiling(self) -> Ratio | None:
        """Where sleeps set the pace, the ceiling's one trial stands for every round."""
        if not (self.ours and self.ceiling):
            return None
        if self.ceiling.heat and (rates := self.ours.figures(RATE)):
            return interval.of([rate / self.ceiling.heat[RATE] for rate in rates.values()])
        return self.ratio(self.ceiling, FIRST_BATCH if self.start_up else RATE)

    def above_ceiling(self) -> list[str]:
        """The contestants that beat it by more than chance."""
        bounds, names = self.ceiling.figures(RATE) if self.ceiling else {}, []
        for entry in self.entries:
            shares = [rate / bounds[key] for key, rate in entry.figures(RATE).items() if key in bounds]
            if shares and interval.of(shares).low > 1:
                names.append(entry.contestant)
        return names


def rows(document: Document) -> list[Row]:
    return [Row(document, name) for name in document["workloads"]]


def merge(documents: Sequence[Document]) -> Document:
    """Several runs as one record. Trials stay paired within their own run."""
    settings = [each["setting"] for each in documents]
    contestants = {name: about for each in documents for name, about in each["contestants"].items()}
    return {
        "setting": settings[0]
        | {
            "versions": {name: version for each in settings for name, version in each["versions"].items()},
            "took": sum(each["took"] for each in settings),
            "finished": all(each["finished"] for each in settings),
            "quick": any(each["quick"] for each in settings),
        },
        "workloads": {name: about for each in documents for name, about in each["workloads"].items()},
        "contestants": dict(sorted(contestants.items(), key=lambda item: item[0] == CEILING)),
        "trials": [trial | {"run": run} for run, each in enumerate(documents) for trial in each["trials"]],
    }
