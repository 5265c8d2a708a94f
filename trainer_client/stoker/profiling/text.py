"""The readable report. It is plain text, in which nothing of the user's can act on a terminal."""

import os
import textwrap
from collections.abc import Iterator, Sequence

from stoker.profiling.figures import Advice, Figures, Function, Pickle, Run, Samples, Startup, Step
from stoker.profiling.units import counted, duration, size
from stoker_protocol.arguments import show
from stoker_protocol.inspection.origins import below_packages

_WIDTH = 100
_TWO_TICKS = 0.01  # less is chance
_OUTCOMES = {
    None: "this keeps up.",
    "unexplained": "yet this run did not keep up.",
    "keys": "the trainer would wait for its keys.",
    "objects": "the trainer would wait for unpickling.",
}


def render(report: Figures) -> str:
    sections = [_title(report), _lead(report)]
    if report.startup.seconds or report.startup.pickle:
        sections.append(_startup(report.startup))
    if report.steps:
        sections.append(_steps(report.steps))
    if report.samples:
        sections.append(_samples(report.samples))
    if report.advice:
        sections.append(_advice(report.advice, report.run))
    return "\n\n".join("\n".join(_safe(line).rstrip() for line in section) for section in sections)


def _title(report: Figures) -> Iterator[str]:
    source, run = report.source, report.run
    facts = [source.kind, source.length is not None and f"length {source.length:,}"]
    places = {
        counted(len(run.workers), "worker"): run.executors - run.local_executors,
        "this machine": run.local_executors,
    }
    facts.append(" and ".join(f"{counted(n, 'executor')} on {place}" for place, n in places.items() if n))
    yield f"{source.name}: {', '.join(fact for fact in facts if fact)}".removesuffix(": ")
    if report.interrupted:
        yield "Interrupted: this is what was measured until then."


def _lead(report: Figures) -> Iterator[str]:
    if report.error or not report.findings:
        yield from _wrapped("", report.verdict)
    if report.error:
        yield from (f"  {line}" for line in report.error.traceback.split("\n") if line)
    for number, finding in enumerate(report.findings):
        if number or report.error:
            yield ""
        yield from _wrapped("Also:  " if number or report.error else "Cause: ", finding.summary)
        yield from _wrapped("Fix:   ", finding.fix)


def _startup(startup: Startup) -> Iterator[str]:
    parts = f"imports {duration(startup.import_seconds)}, set-up {duration(startup.setup_seconds)}"
    if startup.executor_seconds >= 1e-3:
        parts += f", in each executor {duration(startup.executor_seconds)}"
    yield f"Start-up: {duration(startup.seconds)} ({parts})"
    yield from _table(
        ("total", "self", "import", "imported by"),
        [
            (duration(i.seconds), duration(i.self_seconds), i.module, i.imported_by or "")
            for i in startup.imports
        ],
    )
    yield from _functions(startup.functions, "function in set-up")
    if startup.pickle:
        yield from _pickle(startup.pickle)


def _pickle(pickle: Pickle) -> Iterator[str]:
    yield ""
    problem = f"; it {pickle.problem}" if pickle.problem else ""
    yield f"Pickle: {size(pickle.bytes)} in {duration(pickle.seconds)}{problem}"
    yield from _table(
        ("size", "time", "attribute", "type"),
        [
            (size(a.bytes), duration(a.seconds), a.path, a.type + ", cannot be pickled" * bool(a.error))
            for a in pickle.attributes
        ],
    )


def _steps(steps: list[Step]) -> Iterator[str]:
    yield f"Steps: {duration(sum(step.seconds for step in steps))} for each delivered item"
    yield from _table(
        ("time", "share", "step", "source"),
        [(duration(step.seconds), f"{step.share:.0%}", step.step, step.source) for step in steps],
    )


def _samples(samples: Samples) -> Iterator[str]:
    mean = samples.mean_seconds
    yield f"Samples: {samples.count:,}, of {duration(mean)} and {size(samples.mean_bytes)} on average"
    times = (samples.p50_seconds, samples.p90_seconds, samples.p99_seconds, samples.max_seconds)
    spread = ", ".join(f"{n} {duration(t)}" for n, t in zip(("p50", "p90", "p99", "max"), times, strict=True))
    yield f"  {spread}; largest {size(samples.max_bytes)}"
    cpu = samples.cpu_seconds / mean if mean else 1.0
    yield f"  CPU {cpu:.0%}, waiting {1 - cpu:.0%}"
    if samples.collate_seconds:
        yield f"  The collate adds {duration(samples.collate_seconds)} a sample."
    if samples.copy_seconds > max(1e-4, mean / 10):
        yield f"  Copying it into the batch adds {duration(samples.copy_seconds)} a sample."
    if samples.queued_seconds > max(1e-4, mean / 4):
        yield f"  Cores were short: a sample also queued {duration(samples.queued_seconds)} for one."
    yield from _table(
        ("time", "CPU", "slowest index", "in"),
        [
            (
                "> " * (not slow.finished) + duration(slow.seconds),
                duration(slow.cpu_seconds) if slow.finished else "",
                show(slow.index) + ("" if slow.stream is None else f" of stream {slow.stream}"),
                slow.function or "",
            )
            for slow in samples.slowest
        ],
    )
    yield from _functions(samples.functions, "function in samples")


def _advice(advice: Advice, run: Run) -> Iterator[str]:
    yield "Advice"
    batch = f"a batch of {run.batch_size}" if run.batch_size else "an item"
    link = f" over a link of {size(run.bandwidth)}/s" if run.bandwidth else ""
    lines = [
        f"{counted(run.executors, 'executor')} can deliver {batch} ({size(advice.batch_bytes)}) every "
        f"{duration(advice.batch_seconds)}{link}."
    ]
    if advice.delivered_seconds:
        lines.append(f"This run got one only every {duration(advice.delivered_seconds)}.")
    if advice.trainer_seconds >= 1e-3:
        lines.append(
            f"The trainer's own thread spends {duration(advice.trainer_seconds)} on each, beside its step."
        )
    if advice.step_time and advice.executors_needed and advice.cores_needed:
        lines.append(
            f"Steps of {duration(advice.step_time)} need {counted(advice.executors_needed, 'executor')} on "
            f"{counted(advice.cores_needed, 'core')}, and {size(advice.bandwidth_needed or 0)}/s: "
            + _OUTCOMES.get(advice.limit, "the trainer would wait.")
        )
    else:
        lines.append("--step-time says what your trainer's step needs.")
    for line in lines + advice.notes:
        yield from _wrapped("- ", line, "  ")


def _functions(functions: list[Function], title: str) -> Iterator[str]:
    rows = [
        (duration(f.seconds), duration(f.self_seconds), f.function, f"{_short(f.file)}:{f.line}")
        for f in functions
        if f.seconds >= _TWO_TICKS
    ]
    return _table(("total", "self", title, "hottest line"), rows)


def _short(file: str) -> str:
    return below_packages(file) or os.path.basename(file)


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Two columns of numbers, and two of words."""
    if rows:
        cells = [[_safe(cell) for cell in row] for row in (head, *rows)]
        width = min(60, max(len(row[2]) for row in cells))
        yield ""
        for first, second, name, rest in cells:
            yield f"  {first:>9}  {second:>8}  {name:<{width}}  {rest}"


def _wrapped(label: str, words: str, margin: str = "") -> list[str]:
    first, rest = margin + label, margin + " " * len(label)
    options = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(_safe(words), _WIDTH, initial_indent=first, subsequent_indent=rest, **options)  # type: ignore[arg-type]


def _safe(words: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in words)
