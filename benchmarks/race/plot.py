"""A run's record as a picture: a panel for each workload, with a bar for each contestant."""

import math
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.race import results
from benchmarks.race.contestants import CEILING, STOKER
from benchmarks.race.results import Document, Row
from benchmarks.race.table import short
from benchmarks.race.workloads import RATE

COLUMNS = 4
OURS, THEIRS, INK = "#d9480f", "#9aa5b1", "#323f4b"


def panel(axes: Any, row: Row, titles: dict[str, str]) -> None:
    figures = {name: cell.values[row.headline] for name, cell in row.cells.items()}
    longest = max(figures.values(), default=1)
    for place, name in enumerate(titles):
        figure = figures.get(name, 0)
        axes.barh(place, figure, 0.7, color=OURS if name == STOKER else THEIRS)
        label = short(figure) if name in figures else row.problems.get(name, "")
        behind = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        axes.text(figure + longest * 0.02, place, label, va="center", bbox=behind)
    better = "more" if row.headline == RATE else "less"
    about = f"{row.headline}; {better} is better"
    if CEILING in figures and row.headline == RATE:
        axes.axvline(figures[CEILING], color=INK, linestyle=":", linewidth=1, zorder=0)
        about = f"{row.headline}; ceiling {short(figures[CEILING])}"
    axes.set_title(row.title, loc="left", weight="bold", pad=14)
    axes.text(0, 1.02, about, transform=axes.transAxes)
    axes.set(xlim=(0, longest * 1.25), ylim=(len(titles) - 0.4, -0.6), xticks=[])
    axes.set_yticks(range(len(titles)), titles.values())
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(document: Document, path: Path) -> None:
    rows, setting = results.rows(document), document["setting"]
    titles = {name: about["title"] for name, about in document["contestants"].items() if name != CEILING}
    columns, lines = min(COLUMNS, len(rows)), math.ceil(len(rows) / COLUMNS)
    with rc_context({"font.size": 9, "text.color": INK, "svg.fonttype": "none", "svg.hashsalt": "race"}):
        figure = Figure((max(5, 2.7 * columns), 0.4 + 1.9 * lines), layout="constrained")
        for number, row in enumerate(rows, 1):
            panel(figure.add_subplot(lines, columns, number), row, titles)
        figure.suptitle("Stoker at its defaults, each peer tuned: {cpu}, {cores} cores".format(**setting))
        figure.savefig(path, dpi=100, metadata={"Date": None} if path.suffix == ".svg" else None)
