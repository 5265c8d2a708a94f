"""The timeline, in the Trace Event format that Perfetto opens: a track for each process."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

from stoker.profiling import units
from stoker.profiling.spans import Log, Span
from stoker_worker.profiling.events import Work

_TRAINER = 1


def write(log: Log, waits: list[tuple[float, float]], file: TextIO) -> None:
    file.write('{"displayTimeUnit": "ms", "traceEvents": [\n')
    for number, event in enumerate(_events(log, waits)):
        file.write(",\n" * bool(number) + json.dumps(event))
    file.write("\n]}\n")


def _events(log: Log, waits: list[tuple[float, float]]) -> Iterator[dict[str, Any]]:
    origin = min([roots[0].start for roots in log.roots.values()] + [start for start, _ in waits], default=0)

    def timed(start: float, end: float) -> dict[str, Any]:
        # Whole microseconds, so that rounding cannot push a span out of its parent.
        first, last = round((start - origin) * 1e6), round((end - origin) * 1e6)
        return {"ph": "X", "ts": first, "dur": last - first}

    trainer = {"pid": _TRAINER, "tid": _TRAINER}
    yield _naming("process", "trainer", trainer)
    for number, wait in enumerate(waits):
        yield {"name": f"wait for batch {number}", "cat": "wait", **timed(*wait), **trainer}
    machines: dict[str, int] = {}
    for number, (process, roots) in enumerate(log.roots.items(), _TRAINER + 1):
        track = {"pid": machines.setdefault(process.machine, number), "tid": number}
        works = {root.work for root in roots}
        role = "executor" if Work.TASK in works else "pickle" if Work.PICKLE in works else "set-up"
        yield _naming("process", process.machine, track)
        yield _naming("thread", f"{role} {process.pid}", track)
        for span in (span for root in roots for span in root.family()):
            slice_ = {"name": _name(span), "cat": span.work.value, "args": _arguments(span)}
            yield slice_ | timed(span.start, span.end) | track


def _naming(what: str, name: str, track: dict[str, int]) -> dict[str, Any]:
    return {"ph": "M", "name": f"{what}_name", "args": {"name": name}, **track}


def _name(span: Span) -> str:
    if span.work is Work.SAMPLE:
        return units.sample(span.name, span.stream)
    if span.work is Work.PICKLE:
        return "pickle " + str(span.name).partition(" ")[2]
    return str(span.name) if span.work is Work.TASK else f"{span.work.value} {span.name}".strip()


def _arguments(span: Span) -> dict[str, Any]:
    if not span.finished:
        return {"unfinished": True}
    found = {
        "cpu_ms": span.cpu * 1e3,
        "queued_ms": span.queued * 1e3,
        "bytes": span.size,
        "error": span.error,
    }
    return {name: value for name, value in found.items() if value}
