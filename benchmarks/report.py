"""Figures, their targets, and the table that shows them."""

import math
import operator
from dataclasses import asdict, dataclass
from typing import Any, Literal

from benchmarks.contestants import STOKER
from benchmarks.runner import Values

RELATIONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt, "=": operator.eq}
HEADINGS = ("Row", "Measure", "Stoker", "Compared with", "Ratio", "Target", "Result")


@dataclass(frozen=True)
class Target:
    """A bound on Stoker's value, on its ratio to the rival's, or on its excess over the rival's."""

    on: Literal["value", "ratio", "excess"]
    relation: str
    bound: float

    def __str__(self) -> str:
        return f"{self.on} {self.relation} {self.bound:g}"


@dataclass(frozen=True)
class Figure:
    """One line of the table. Without a target it is there for context."""

    measure: str
    value: float
    rival: str | None = None
    rival_value: float | None = None
    target: Target | None = None

    @property
    def ratio(self) -> float | None:
        return self.value / self.rival_value if self.rival_value else None

    @property
    def excess(self) -> float | None:
        return None if self.rival_value is None else self.value - self.rival_value

    @property
    def result(self) -> str | None:
        if self.target is None:
            return None
        judged = getattr(self, self.target.on)
        met = judged is not None and RELATIONS[self.target.relation](judged, self.target.bound)
        return "met" if met else "MISSED"


def versus(
    results: dict[str, Values], name: str, rival: str, target: Target | None = None, *, label: str = ""
) -> Figure:
    """Stoker's value called `name` beside the rival's."""
    return Figure(label or name, results[STOKER][name], rival, results[rival][name], target)


@dataclass(frozen=True)
class Row:
    name: str
    figures: list[Figure]
    status: Literal["measured", "skipped", "failed"] = "measured"
    reason: str | None = None

    def as_json(self) -> dict[str, Any]:
        figures = [asdict(each) | {"ratio": each.ratio, "result": each.result} for each in self.figures]
        return asdict(self) | {"figures": figures}


def number(value: float | None) -> str:
    """At least three significant digits, with no exponent."""
    if value is None:
        return ""
    decimals = 0 if value == int(value) else max(0, 2 - math.floor(math.log10(abs(value))))
    return f"{value:,.{decimals}f}"


def cells(row: Row) -> list[tuple[str, ...]]:
    if row.status != "measured":
        return [(row.name, "", "", "", "", "", row.status)]
    return [
        (
            row.name,
            figure.measure,
            number(figure.value),
            f"{figure.rival}: {number(figure.rival_value)}" if figure.rival else "",
            number(figure.ratio),
            str(figure.target or ""),
            figure.result or "",
        )
        for figure in row.figures
    ]


def markdown(headings: tuple[str, ...], body: list[tuple[str, ...]]) -> list[str]:
    """A table, aligned so that it also reads well in a terminal."""
    lines = [headings, *body]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]


def hardware(setting: dict[str, Any]) -> list[str]:
    return [
        "{cpu}, {cores} cores, {memory_gb} GB, Linux {kernel}, load {load_before} before".format(**setting),
        *([f"GPUs: {', '.join(setting['gpus'])}"] if setting["gpus"] else []),
        ", ".join(f"{name} {version}" for name, version in setting["versions"].items()),
        f"Stoker's inner loops are {'compiled' if setting.get('compiled') else 'in Python'}",
    ]


def render(setting: dict[str, Any], rows: list[Row]) -> str:
    results = [figure.result for row in rows for figure in row.figures if figure.target]
    lines = [
        *hardware(setting),
        "",
        *markdown(HEADINGS, [line for row in rows for line in cells(row)]),
        "",
        *(f"{row.name} {row.status}: {row.reason}" for row in rows if row.reason),
        f"{results.count('met')} of {len(results)} targets met, in {setting['seconds']} s. "
        f"Repeats: {setting['repeats']}. Ratios are Stoker's median over the rival's.",
    ]
    if setting["quick"]:
        lines.append("This was a smoke run: its figures and results do not count.")
    return "\n".join(lines)
