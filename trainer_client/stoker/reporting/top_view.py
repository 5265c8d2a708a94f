"""What `stoker top` shows. Each cell is a `Text` of a `label`, so no name is read as markup or an escape."""

import io
import math
from collections import defaultdict
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from stoker.receiver.messages import Answer, WorkerStatus
from stoker.reporting.bottleneck import CAUSES, NEGLIGIBLE_WAIT
from stoker_protocol.messages.tasks import Reuse
from stoker_protocol.messages.wire import JobStatus, LoaderStatus
from stoker_protocol.printable import label

_PROBLEMS_SHOWN = 5
_LONG_LINE = 500
# As on the dashboard: more executors help once this share of them is busy, and a trainer that does nothing
# but wait is taken to work for this share of its time.
_FULL = 0.75
_LEAST_WORK = 0.05
# The columns that give way on a narrow terminal.
_NAMES = ("TRAINER", "LOADER", "RUN", "JOB", "WORKER", "NAME")
# Those whose ends tell them apart: a port, a process id, or a pod's suffix.
_ENDS = ("TRAINER", "WORKER", "NAME")
_WORDS = (*_NAMES, "LIMIT", "DIGEST", "STATE")

Cell = str | tuple[str, str]  # with a style


class _Section(NamedTuple):
    headings: str
    rows: list[list[Cell]]

    def plus(self, heading: str, cells: list[str | None]) -> "_Section":
        """With a column that is there only if some row has a use for it."""
        rows = [[*row, cell or "-"] for row, cell in zip(self.rows, cells, strict=True)]
        return _Section(f"{self.headings} {heading}", rows) if any(cells) else self


class _End(NamedTuple):
    """A name that loses its beginning where there is no room."""

    text: Text

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, self.text)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        shown, rest = self.text, self.text.plain
        while rest and shown.cell_len > options.max_width:
            rest = rest[1:]
            shown = _line(f"\N{HORIZONTAL ELLIPSIS}{rest}")
        yield shown


class _Loader(NamedTuple):
    """One loader, as each of its workers sees it."""

    seen: list[LoaderStatus]

    @property
    def waiting(self) -> dict[str, float]:
        """Every worker is told the same, but one that has just joined has heard little of it."""
        told = [each for each in self.seen if each.waiting]
        return max(told, key=lambda each: each.executors).waiting or {} if told else {}

    @property
    def limit(self) -> str:
        waiting = self.waiting
        if not waiting:
            return "-"
        return "trainer" if sum(waiting.values()) < NEGLIGIBLE_WAIT else max(waiting, key=waiting.__getitem__)

    @property
    def lacking(self) -> float:
        """The further executors that would make samples as fast as its trainer can take them."""
        waiting = self.waiting.get("workers", 0.0)
        if waiting <= NEGLIGIBLE_WAIT:
            return 0.0
        return sum(each.executors for each in self.seen) * waiting / max(1 - waiting, _LEAST_WORK)


def plain(address: str, answer: Answer) -> str:
    text = io.StringIO()
    Console(file=text, width=2 * _LONG_LINE, color_system=None).print(view(address, answer))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def view(address: str, answer: Answer, height: float = math.inf) -> Group:
    """Tables that do not fit in `height` lines lose their last rows. The worst off come first."""
    workers, loaders = answer.workers, _loaders_of(answer.workers)
    busy = sum(each.executors for loader in loaders for each in loader.seen)
    executors = sum(worker.welcome.executors for worker in workers)
    summary = (
        f"{len(workers)} worker(s), {busy:.1f} of {executors} executor(s) busy, {len(loaders)} loader(s)"
    )
    limits = {loader.limit for loader in loaders}
    notes = [_line(f"{limit}: {CAUSES[limit].cure}", "yellow") for limit in CAUSES if limit in limits]
    if busy >= _FULL * executors and (lacking := sum(loader.lacking for loader in loaders)):
        notes.append(_line(f"about {math.ceil(lacking):,} more executor(s) would end the wait", "yellow"))
    if not workers:
        notes.append(_line("no worker answers, so any trainers of this pool are waiting", "red"))
    problems = answer.problems if height == math.inf else answer.problems[:_PROBLEMS_SHOWN]
    notes += [_line(f"PROBLEM: {problem}", "red") for problem in problems]
    if hidden := len(answer.problems) - len(problems):
        notes.append(_line(f"and {hidden} more problem(s)", "red"))
    sections = [each for each in (_trainers(loaders), _jobs(workers), _workers(workers)) if each.rows]
    parts: list[RenderableType] = [_line(f"{label(address)}: {summary}", "bold"), *notes]
    room = height - len(parts) - 2 * len(sections)
    for section, rows in zip(sections, _shares(room, [len(each.rows) for each in sections]), strict=True):
        parts += ["", _table(section, rows)]
        if rows < len(section.rows):
            parts.append(_line(f"and {len(section.rows) - rows + 1} more", "dim"))
    return Group(*parts)


def _loaders_of(workers: list[WorkerStatus]) -> list[_Loader]:
    seen = defaultdict(list)
    for worker in workers:
        for each in worker.status.activity.loaders:
            seen[each.loader.run, each.trainer, each.loader.name, each.loader.id or 0].append(each)
    loaders = [_Loader(seen[key]) for key in sorted(seen)]
    return sorted(loaders, key=lambda loader: -round(sum(loader.waiting.values()), 1))


def _trainers(loaders: list[_Loader]) -> _Section:
    def row(loader: _Loader) -> list[Cell]:
        first, style = loader.seen[0], "yellow" if loader.limit in CAUSES else "green"
        return [
            first.trainer,
            first.loader.name,
            "-" if first.loader.rank is None else str(first.loader.rank),
            (f"{min(1, sum(loader.waiting.values())):.0%}" if loader.waiting else "-", style),
            (loader.limit, style),
            *_rates(loader.seen),
            f"{sum(each.executors for each in loader.seen):.1f}",
        ]

    section = _Section("TRAINER LOADER RANK WAITING LIMIT SAMPLES/S MB/S EXECUTORS", list(map(row, loaders)))
    runs = [(loader.seen[0].loader.run, loader.seen[0].trainer) for loader in loaders]
    if any(run not in ("", trainer) for run, trainer in runs):  # a lone process's run has its trainer's name
        section = section.plus("RUN", [run for run, _ in runs])
    counts = [Reuse.sum(each.reuse for each in loader.seen) for loader in loaders]
    section = section.plus("CACHED", [_hit_rate(each.hits, each.misses) for each in counts])
    return section.plus("SHARED", [_hit_rate(each.shared, each.unshared) for each in counts])


def _hit_rate(hits: int, misses: int) -> str | None:
    return f"{hits / (hits + misses):.0%}" if hits + misses else None


def _jobs(workers: list[WorkerStatus]) -> _Section:
    copies = defaultdict(list)
    for worker in workers:
        for job in worker.status.jobs:
            copies[job.name, job.digest].append(job)

    def row(jobs: list[JobStatus]) -> list[Cell]:
        warm = sum(job.ready for job in jobs)
        state = "preloaded" if any(job.preloaded for job in jobs) else "warm"
        return [
            jobs[0].name,
            jobs[0].digest[:8],
            state if warm == len(jobs) else ("setting up", "yellow"),
            f"{warm}/{len(workers)}",
            str(max(job.loaders for job in jobs)),
            f"{max(job.memory for job in jobs) >> 20:,} MiB",
            _age(max(job.age for job in jobs)),
        ]

    used_first = sorted(copies, key=lambda key: (not any(job.loaders for job in copies[key]), key))
    section = _Section("JOB DIGEST STATE WARM LOADERS MEMORY AGE", [row(copies[key]) for key in used_first])
    caches = [worker.status.activity.caches for worker in workers]
    cached = [sum(each.get(digest, 0) for each in caches) for _, digest in used_first]
    return section.plus("CACHE", [f"{size >> 20:,} MiB" if size else None for size in cached])


def _workers(workers: list[WorkerStatus]) -> _Section:
    def row(worker: WorkerStatus) -> list[Cell]:
        activity, executors = worker.status.activity, worker.welcome.executors
        figures: list[Cell] = [
            f"{min(executors, sum(each.executors for each in activity.loaders)):.1f}/{executors}",
            str(activity.backlog),
            *_rates(activity.loaders),
            f"{activity.memory / max(1, activity.memory_limit):.0%}",
            *((str(count), "red" if count else "") for count in (activity.crashes, activity.errors)),
        ]
        state: Cell = ("draining", "yellow") if worker.draining else "up"
        return [worker.address, worker.welcome.name, state, *figures]

    def trouble(worker: WorkerStatus) -> int:
        return worker.status.activity.crashes + worker.status.activity.errors

    rows = [
        row(worker) for worker in sorted(workers, key=lambda worker: (not trouble(worker), worker.address))
    ]
    return _Section("WORKER NAME STATE BUSY BACKLOG SAMPLES/S MB/S MEMORY CRASHES ERRORS", rows)


def _rates(seen: list[LoaderStatus]) -> list[Cell]:
    samples, size = sum(each.sample_rate for each in seen), sum(each.byte_rate for each in seen)
    return [f"{samples:,.{1 if samples < 10 else 0}f}", f"{size / 1e6:,.1f}"]


def _age(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:.0f} {unit}"


def _shares(room: float, wanted: list[int]) -> list[int]:
    """Equal shares of `room`, and what a short table does not need goes to the others."""
    shares = list(wanted)
    for done, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[index] = int(min(wanted[index], max(1, room / (len(wanted) - done))))
        room -= shares[index]
    return shares


def _table(section: _Section, lines: int) -> Table:
    """It leaves one of the lines free if it cannot have all its rows."""
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold cyan")
    headings = section.headings.split()
    for heading in headings:
        table.add_column(
            _line(heading), justify="left" if heading in _WORDS else "right", no_wrap=heading not in _NAMES
        )
    for row in section.rows[: lines - (lines < len(section.rows))]:
        cells = (_line(cell) if isinstance(cell, str) else _line(*cell) for cell in row)
        table.add_row(
            *(_End(c) if heading in _ENDS else c for heading, c in zip(headings, cells, strict=True))
        )
    return table


def _line(text: str, style: str = "") -> Text:
    return Text(label(text, _LONG_LINE), style, no_wrap=True, overflow="ellipsis")
