"""The report, and how it is put together from a run's log."""

import json
from typing import Any

import msgspec

from stoker.profiling import (
    advice,
    failures,
    functions,
    pace_findings,
    sample_findings,
    startup_findings,
    text,
)
from stoker.profiling.figures import Figures, Finding, Run, Source
from stoker.profiling.profile_run import ProfileRun
from stoker.profiling.samples import Calls
from stoker.profiling.startup import Start
from stoker.profiling.units import counted, duration
from stoker_protocol.arguments import show
from stoker_worker.profiling.events import Described, Ragged


class Report(Figures):
    """Prints as the readable report. Its attributes are the keys of its JSON: see docs/profiler.md."""

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain

    def to_json(self) -> str:
        """What `stoker profile --json` prints."""
        return json.dumps(self.to_dict(), indent=2)

    def __repr__(self) -> str:
        return text.render(self)


def report_of(profiled: ProfileRun) -> Report:
    request, log = profiled.request, profiled.log
    source, run, start = _source(profiled), _run(profiled), Start(log)
    startup, calls = start.figures(), Calls(log, request.samples, streamed=source.kind == "streams")
    found = [*startup_findings.findings(start, startup, source, run), *_mishaps(profiled)]
    advised = None
    if calls.steady:
        keys = start.keys
        cost = advice.cost_of(calls, source, run.batch_size, keys.seconds / max(1, keys.count) if keys else 0)
        delivered = advice.delivered_pace(profiled.taken.waits) or advice.made_pace(
            calls, cost, run.executors
        )
        advised = advice.advise(cost, source, run, request.step_time, delivered)
        advised.notes = advice.notes(cost, source, startup)
        found += sample_findings.findings(calls, cost, advised, source, run)
    # A step that is not kept up with costs for as long as the training lasts.
    lasting = pace_findings.CAUSES if request.step_time else ()
    found.sort(key=lambda finding: (finding.cause not in lasting, -finding.seconds))
    error = failures.error_of(profiled, source)
    report = Report("", found, error, profiled.interrupted, source, startup, calls.figures(), run, advised)
    report.steps = calls.steps.figures
    report.verdict = _verdict(report, calls)
    return report


def _source(profiled: ProfileRun) -> Source:
    for found in profiled.log.notes(Described):
        return Source(profiled.request.name, found.kind, found.length, found.streams, found.factory)
    return Source(profiled.request.name)


def _run(profiled: ProfileRun) -> Run:
    request, taken = profiled.request, profiled.taken
    seconds = taken.waits[-1][1] - taken.waits[0][0] if taken.waits else 0.0
    return Run(
        batch_size=profiled.batch_size,
        executors=request.workers + sum(worker.executors for worker in profiled.workers),
        workers=[worker.address for worker in profiled.workers],
        bandwidth=profiled.bandwidth,
        samples_per_second=taken.samples / seconds if seconds else None,
        restarts=profiled.restarts,
        local_executors=request.workers,
        cores=sum(min(count, cores.usable) for cores, count in profiled.executors.items()),
    )


def _mishaps(profiled: ProfileRun) -> list[Finding]:
    found = [
        Finding(
            "ragged_samples",
            None,
            0.0,
            f"Samples do not go into one batch: one {ragged.reason.partition('. ')[0]}.",
            f"{ragged.reason.partition('. ')[2]}. Name yours with --collate (collate= in Python).",
        )
        for ragged in profiled.log.notes(Ragged)[:1]
    ]
    if profiled.restarts and not profiled.failure:
        summary = (
            f"Executors died {counted(profiled.restarts, 'time')}, and their samples worked when tried again."
        )
        fix = "Look for memory running out, or for native code that crashes now and then."
        found.append(Finding("crashes", None, 0.0, summary, fix))
    return found


def _verdict(report: Report, calls: Calls) -> str:
    if report.error:
        return f"{'Cut short' if report.error.cut_short else 'Failed'}: {report.error.message}"
    if report.findings:
        return report.findings[0].summary
    samples = report.samples
    if samples is None:
        return "Interrupted before the first sample." if report.interrupted else "The source gave no samples."
    start = f"No fault found. Start-up takes {duration(report.startup.seconds)}"
    if report.steps:
        worst = max(report.steps, key=lambda step: step.seconds)
        source = f" of {show(worst.source)}" * (len({step.source for step in report.steps}) > 1)
        seconds = samples.mean_seconds + calls.steps.seconds
        return f"{start}, and an item {duration(seconds)}, most of all in step {worst.step}{source}."
    where = functions.culprit(functions.stacks_of(calls.made)) if samples.mean_seconds > 1e-3 else None
    return f"{start}, and a sample {duration(samples.mean_seconds)}" + (
        f", most of all in {where}." if where else "."
    )
