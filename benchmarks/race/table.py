"""A run's record as Markdown."""

from collections.abc import Callable

from benchmarks import report
from benchmarks.race import results
from benchmarks.race.contestants import CEILING, STOKER
from benchmarks.race.results import Cell, Document, Row
from benchmarks.race.trial import ALL_CPU, CPU, LONGEST, MEMORY, STALLED
from benchmarks.race.workloads import FIRST_BATCH

MEASURES = {
    STALLED: "Share of the trainer's time spent waiting for a batch, %",
    LONGEST: "Longest wait after the first batch, ms",
    FIRST_BATCH: "Time to the first batch, s",
    CPU: "CPU that the loader takes in the training process, ms a batch",
    ALL_CPU: "CPU of the trainer and all the loader's processes, microseconds a sample",
    MEMORY: "Memory of the trainer and all the loader's processes, PSS in MB",
}


def short(value: float) -> str:
    """Three significant digits, and at most three decimals."""
    value = float(f"{value:.3g}")
    for size, suffix in (1e6, "M"), (1e4, "k"):
        if value >= size:
            return f"{value / (1e6 if suffix == 'M' else 1e3):g}{suffix}"
    return f"{round(value, 3):,g}"


def grid(document: Document, label: Callable[[Row], str], show: Callable[[Row, Cell], str]) -> list[str]:
    contestants = document["contestants"]
    lines = [
        (
            label(row),
            *(
                show(row, row.cells[name]) if name in row.cells else row.problems.get(name, "")
                for name in contestants
            ),
        )
        for row in results.rows(document)
    ]
    headings = ("Workload", *(about["title"] for about in contestants.values()))
    return report.markdown(headings, [line for line in lines if any(line[1:])])


def measure(document: Document, name: str) -> list[str]:
    return grid(
        document,
        lambda row: row.title,
        lambda _, cell: short(cell.values[name]) if name in cell.values else "",
    )


def headline(row: Row, cell: Cell) -> str:
    return short(cell.values[row.headline])


def verdicts(document: Document) -> list[str]:
    lines = []
    for row in results.rows(document):
        ours, peer, share = row.cells.get(STOKER), row.best_peer, row.share_of_ceiling
        repeated = ours and len(ours.figures) > 1
        lines.append(
            (
                row.title,
                document["contestants"][peer]["title"] if peer else "",
                "" if row.lead is None else f"{row.lead:.2f}x",
                "" if share is None else f"{share:.0%}",
                f"{ours.spread / ours.values[row.headline]:.0%}" if repeated else "",
                row.place or "",
                row.target,
                {True: "met", False: "MISSED", None: ""}[row.met],
            )
        )
    headings = (
        "Workload",
        "Best peer",
        "Stoker to it",
        "To the ceiling",
        "Spread",
        "Place",
        "Target",
        "Result",
    )
    return report.markdown(headings, lines)


def variants(document: Document) -> list[str]:
    lines = [
        (
            row.title,
            document["contestants"][name]["title"],
            "; ".join(f"{cell.variant}: {headline(row, cell)} ({len(cell.figures)})" for cell in cells),
        )
        for row in results.rows(document)
        for name, cells in row.variants.items()
        if name not in (STOKER, CEILING) and row.name != "warm"
    ]
    return report.markdown(("Workload", "Peer", "Variants, the best first (trials)"), lines)


def notes(document: Document) -> list[str]:
    contestants, setting = document["contestants"], document["setting"]
    lines = [
        f"Medians of up to {setting['repeats']} trials of {setting['seconds']:g} s. Spread is the range of "
        f"Stoker's over their median. A tie is within {results.TIE:.0%}, or {results.TIE_SECONDS} s.",
        *(
            f"{each['title']} was skipped: {each['skipped']}"
            for each in contestants.values()
            if "skipped" in each
        ),
        *(
            f"{each['title']} does not keep the order."
            for each in contestants.values()
            if not each["ordered"]
        ),
        *(
            f"{contestants[each['contestant']]['title']} failed on {each['workload']} ({each['variant']}): "
            f"{each['error']}"
            for each in document["trials"]
            if "error" in each
        ),
    ]
    if any((row.share_of_ceiling or 0) > 1 and row.limit == "loader" for row in results.rows(document)):
        lines.append(
            "The ceiling copies with NumPy, so compiled loops can pass it where copying is the limit."
        )
    if "warm" in document["workloads"]:
        lines.append("The peers have no warm start, so that row repeats their cold one.")
    if setting["quick"]:
        lines.append("This was a smoke run: its figures and results do not count.")
    lines.append(f"The run took {setting['took']} s{'' if setting['finished'] else ', and was cut off'}.")
    return [f"- {line}" for line in lines]


def render(document: Document) -> str:
    sections = [
        report.hardware(document["setting"]),
        grid(document, lambda row: f"{row.title}, {row.headline}", headline),
        verdicts(document),
        *([f"{title}:", "", *measure(document, name)] for name, title in MEASURES.items()),
        variants(document),
        notes(document),
    ]
    return "\n\n".join("\n".join(section) for section in sections)
