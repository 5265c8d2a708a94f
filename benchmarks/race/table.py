"""A run's record as Markdown."""

import math
from collections.abc import Callable, Sequence

from benchmarks import report
from benchmarks.race import results, verdicts
from benchmarks.race.interval import Ratio
from benchmarks.race.results import Document, Entry, Row
from benchmarks.race.trial import ALL_CPU, CPU, LONGEST, MEMORY, STALLED
from benchmarks.race.workloads import CUT_OFF, FIRST_BATCH

MEASURES = {
    ALL_CPU: "CPU of the trainer and all the loader's processes, microseconds a sample or token",
    CPU: "CPU that the loader takes in the training process, ms a batch",
    STALLED: "Share of the trainer's time spent waiting for a batch, %",
    LONGEST: "Longest wait after the first batch, ms",
    MEMORY: "Memory of the trainer and all the loader's processes, PSS in MB",
}


def short(value: float) -> str:
    """Three significant digits, and at most three decimals."""
    value = float(f"{value:.3g}")
    for size, suffix in (1e6, "M"), (1e4, "k"):
        if value >= size:
            return f"{value / (1e6 if suffix == 'M' else 1e3):g}{suffix}"
    return f"{round(value, 3):,g}"


def cell(entry: Entry | None, measure: str) -> str:
    if entry is None or (figure := entry.figure(measure)) is None:
        return ""
    return f"{'>' if entry.cut_off else ''}{short(figure)}{'' if entry.figures(measure) else '*'}"


def times(ratio: Ratio | None) -> str:
    if ratio is None:
        return ""
    if ratio.rounds == 1:
        return f"{ratio.estimate:.2f}x (one round)"
    if ratio.high == math.inf:
        return f"over {ratio.low:.2f}x"
    return f"{ratio.estimate:.2f}x ({ratio.low:.2f} to {ratio.high:.2f})"


def title(document: Document, contestant: str, threads: bool | None) -> str:
    name = document["contestants"][contestant]["title"]
    return f"{name}, threads" if threads else name


def table(caption: str, headings: Sequence[str], lines: Sequence[Sequence[str]]) -> list[str]:
    """Without its empty lines and columns."""
    lines = [line for line in lines if any(line[1:])]
    kept = [column for column in zip(headings, *lines, strict=True) if any(column[1:])]
    if not kept:
        return []
    first, *body = zip(*kept, strict=True)
    return [f"{caption}:", "", *report.markdown(first, body)]


def grid(document: Document, caption: str, rows: Sequence[Row], measure: str | None = None) -> list[str]:
    """Each contestant in the variant that won on the row's headline, which is the default measure."""
    names = document["contestants"]
    lines = [
        [
            row.title if measure else f"{row.title}, {row.unit}",
            *(
                cell(row.entry(name, row.headline), measure or row.headline) or row.problems.get(name, "")
                for name in names
            ),
        ]
        for row in rows
    ]
    return table(caption, ["Workload", *(about["title"] for about in names.values())], lines)


def apart(document: Document, caption: str, rows: Sequence[Row], measure: str = FIRST_BATCH) -> list[str]:
    """The peers on processes, and then those on threads, each in its variant that starts soonest."""
    columns = [(name, threads) for threads in (False, True) for name in document["contestants"]]
    lines = [
        [
            row.title,
            *(
                cell(row.entry(name, FIRST_BATCH, threads), measure)
                or ("" if threads else row.problems.get(name, ""))
                for name, threads in columns
            ),
        ]
        for row in rows
    ]
    return table(caption, ["Workload", *(title(document, *column) for column in columns)], lines)


def judged(
    document: Document, caption: str, rows: Sequence[Row], judge: Callable[[Row], verdicts.Verdict]
) -> list[str]:
    lines = []
    for row in rows:
        verdict = judge(row)
        peer = title(document, verdict.closest.contestant, verdict.closest.threads) if verdict.closest else ""
        lines.append((row.title, peer, times(verdict.ratio), verdict.place, verdict.target, verdict.result))
    return table(caption, ("Workload", "Closest peer", "Stoker to it", "Place", "Target", "Result"), lines)


def ratios(document: Document, rows: Sequence[Row]) -> list[str]:
    lines = []
    for row in rows:
        rivals = [(peer, row.ratio(peer, row.headline)) for peer in row.peers]
        for rival, ratio in [*rivals, *([(row.ceiling, row.share_of_ceiling)] if row.ceiling else [])]:
            first = None if row.start_up else row.ratio(rival, FIRST_BATCH)
            if either := ratio or first:
                name = f"{title(document, rival.contestant, None)} ({rival.variant})"
                cpu = row.ratio(rival, ALL_CPU) if rival is not row.ceiling else None
                lines.append((row.title, name, str(either.rounds), *map(times, (ratio, first, cpu))))
    headings = "Workload", "Against", "Rounds", "Speed", "First batch", "Samples for a CPU second"
    return table("Every ratio, with Stoker ahead above 1", headings, lines)


def heats(document: Document, rows: Sequence[Row]) -> list[str]:
    lines = [
        (row.title, title(document, peer.contestant, None), peer.variant, short(peer.heat[row.headline]))
        for row in rows
        for peer in row.peers
        if peer.heat and row.peers_from == row.name
    ]
    return table("The heats", ("Workload", "Peer", "Variant", "Figure"), lines)


def notes(document: Document, rows: Sequence[Row]) -> list[str]:
    contestants, setting = document["contestants"], document["setting"]
    lines = [
        f"Figures are medians of rounds of {setting['seconds']:g} s. A * marks a single trial in the heat.",
        "A ratio is the rounds' geometric mean, with its 95% interval. A tie is an interval that holds 1.",
    ]
    for about in contestants.values():
        if "skipped" in about:
            lines.append(f"{about['title']} was skipped: {about['skipped']}")
        if not about["ordered"]:
            lines.append(f"{about['title']} does not keep the order.")
    for each in document["trials"]:
        who, where = contestants[each["contestant"]]["title"], f"on {each['workload']} ({each['variant']})"
        if "error" in each:
            lines.append(f"{who} failed {where}: {each['error']}")
        elif waiting := each["values"].get(CUT_OFF):
            seconds = short(each["values"][FIRST_BATCH])
            lines.append(f"{who} was stopped {where} after {seconds} s. Ranks without a batch: {waiting}.")
    for row in rows:
        lines += [f"{row.title}: {note}" for note in row.notes]
        if row.peers_from != row.name:
            lines.append(f"{row.title}: the peers have no warm start, so they show their cold one.")
        lines += [
            f"{row.title}: {title(document, name, None)} beat the ceiling, so the ceiling is wrong."
            for name in row.above_ceiling()
        ]
    if setting["quick"]:
        lines.append("This was a smoke run: its figures and results do not count.")
    lines.append(f"The run took {setting['took']} s{'' if setting['finished'] else ', and was cut off'}.")
    return [f"- {line}" for line in lines]


def render(document: Document) -> str:
    rows = results.rows(document)
    steady, start_up = ([row for row in rows if row.start_up == wanted] for wanted in (False, True))
    sections = [
        report.hardware(document["setting"]),
        grid(document, "After the first batch", steady),
        apart(document, "Until all loaders have a batch, s; on processes unless marked", start_up),
        judged(document, "Verdicts", rows, verdicts.headline),
        apart(document, "Time to the first batch, s; on processes unless marked", steady),
        judged(document, "Verdicts on the first batch", steady, verdicts.first_batch),
        ratios(document, rows),
        *(grid(document, caption, steady, measure) for measure, caption in MEASURES.items()),
        *(apart(document, f"{MEASURES[each]}, at start-up", start_up, each) for each in (CPU, MEMORY)),
        heats(document, rows),
        notes(document, rows),
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)
