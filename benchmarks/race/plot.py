"""A run's record as a picture: a panel for each workload, with a bar for each contestant."""

import math
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.race import results
from benchmarks.race.contestants import CEILING, STOKER
from benchmarks.race.results import Document, Entry, Row
from benchmarks.race.table import cell, short, title
from benchmarks.race.workloads import RATE

COLUMNS = 4
OURS, THEIRS, INK = "#d9480f", "#9aa5b1", "#323f4b"


def bars(document: Document, row: Row) -> list[tuple[str, str, Entry | None]]:
    """Each one's contestant, label and entry. At start-up, the peers on threads have bars of their own."""
    found = [
        (name, title(document, name, threads), row.entry(name, row.headline, threads))
        for threads in ((False, True) if row.start_up else (None,))
        for name in document["contestants"]
        if name != CEILING
    ]
    return [bar for bar in found if bar[2] or bar[0] in row.problems]


def panel(axes: Any, document: Document, row: Row) -> None:
    shown = bars(document, row)
    figures = [entry.figure(row.headline) if entry else 0 for _, _, entry in shown]
    ceiling = row.ceiling and row.ceiling.figure(row.headline)
    longest = max(figures, default=0) or 1
    for place, ((name, _, entry), figure) in enumerate(zip(shown, figures, strict=True)):
        axes.barh(place, figure, 0.7, color=OURS if name == STOKER else THEIRS)
        label = cell(entry, row.headline) or row.problems[name]
        behind = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        axes.text(figure + longest * 0.02, place, label, va="center", bbox=behind)
    better = "more" if row.headline == RATE else "less"
    about = f"{'seconds' if row.start_up else row.unit}; {better} is better"
    if ceiling and row.headline == RATE:
        axes.axvline(ceiling, color=INK, linestyle=":", linewidth=1, zorder=0)
        about = f"{row.unit}; ceiling {short(ceiling)}"
    axes.set_title(row.title, loc="left", weight="bold", pad=14)
    axes.text(0, 1.02, about, transform=axes.transAxes)
    axes.set(xlim=(0, longest * 1.35), ylim=(len(shown) - 0.4, -0.6), xticks=[])
    axes.set_yticks(range(len(shown)), [label for _, label, _ in shown])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(document: Document, path: Path) -> None:
    rows, setting = results.rows(document), document["setting"]
    columns, lines = min(COLUMNS, len(rows)), math.ceil(len(rows) / COLUMNS)
    with rc_context({"font.size": 9, "text.color": INK, "svg.fonttype": "none", "svg.hashsalt": "race"}):
        figure = Figure((max(5, 2.7 * columns), 0.4 + 1.9 * lines), layout="constrained")
        for number, row in enumerate(rows, 1):
            panel(figure.add_subplot(lines, columns, number), document, row)
        figure.suptitle("Stoker at its defaults, each peer tuned: {cpu}, {cores} cores".format(**setting))
        figure.supxlabel("* one trial    > stopped before it finished", fontsize=8)
        figure.savefig(path, dpi=100, metadata={"Date": None} if path.suffix == ".svg" else None)
