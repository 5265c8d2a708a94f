"""What is wrong with the samples, if anything. A finding's seconds are those that it cost this run."""

import math
from collections.abc import Iterator

from stoker.profiling import functions, pace_findings, units
from stoker.profiling.advice import NOTICEABLE_SECONDS, SLOW_SECONDS, Cost
from stoker.profiling.figures import Advice, Finding, Run, Source
from stoker.profiling.samples import Calls
from stoker.profiling.units import duration
from stoker_protocol.arguments import show


def findings(calls: Calls, cost: Cost, advice: Advice, source: Source, run: Run) -> Iterator[Finding]:
    yield from _outliers(calls)
    batches = calls.count / cost.rows
    if advice.step_time is None:
        yield from _habits(calls, cost, advice, source, run, batches)
    elif advice.limit:
        found = list(pace_findings.shortfalls(cost, advice, source, run, batches))
        yield from found
        for finding in _habits(calls, cost, advice, source, run, batches):
            if finding.cause in ("waiting", "slow_collate") and advice.limit not in ("keys", "objects"):
                finding.seconds = min(finding.seconds, found[0].seconds)
                yield finding


def _outliers(calls: Calls) -> Iterator[Finding]:
    usual = f"the median sample takes {duration(calls.median)}"
    lost = sum(map(calls.excess, calls.outliers))
    if lost >= min(SLOW_SECONDS, sum(span.seconds for span in calls.made) / 10) and calls.outliers:
        worst, others = calls.slow(calls.outliers[0]), calls.outliers[1:]
        name = units.sample(worst.index, worst.stream)
        summary = (
            f"{name[0].upper()}{name[1:]} takes {'over ' * (not worst.finished)}{duration(worst.seconds)}"
        )
        summary += f", in {worst.function}; {usual}." if worst.function else f"; {usual}."
        if others:
            names = ", ".join(show(span.name) for span in others[:5]) + ", ..." * (len(others) > 5)
            summary += f" {len(others):,} more of {calls.count:,} are far slower too: {names}."
        yield Finding(
            "slow_sample",
            worst.index,
            lost,
            summary,
            "Batches come in order, so each such sample holds up all behind it. Repair or preprocess its "
            "data, or raise prefetch until the batches in hand outlast it.",
        )
    first = max(calls.warm_ups, key=lambda span: span.seconds, default=None)
    if first and first.seconds >= SLOW_SECONDS:
        slow = calls.slow(first)
        yield Finding(
            "slow_first_sample",
            slow.index,
            calls.excess(first),
            f"The first call in an executor or stream ({units.sample(slow.index, slow.stream)}) takes "
            f"{duration(slow.seconds)}" + (f", in {slow.function}" if slow.function else "") + f"; {usual}.",
            "If it loads or imports something on first use, do that in set-up, which executors share.",
        )


def _habits(
    calls: Calls, cost: Cost, advice: Advice, source: Source, run: Run, batches: float
) -> Iterator[Finding]:
    """Where there is no step to keep up with, these are judged by their share."""
    count = max(1, sum(span.count for span in calls.usual))
    seconds = sum(span.seconds for span in calls.usual) / count
    waiting = seconds - sum(span.cpu for span in calls.usual) / count
    alone = source.streams == 1 < run.executors
    if alone and seconds >= NOTICEABLE_SECONDS:
        yield pace_findings.streams(cost, source, seconds * calls.count * (1 - 1 / run.executors))
    if waiting >= max(NOTICEABLE_SECONDS, seconds / 2) and not alone and cost.straggler is None:
        where = functions.culprit(functions.stacks_of(calls.usual))
        each = min(16, math.floor(seconds / max(seconds - waiting, 1e-9) + 0.5))
        yield Finding(
            "waiting",
            where,
            waiting * calls.count / run.executors,
            f"A sample takes {duration(seconds)}, and waits for {waiting / seconds:.0%} of that"
            + (f"; most time goes in {where}." if where else "."),
            f"If the waits can overlap, as for a network, try up to {each} executors to a core "
            f"({'--executors' if run.workers else 'workers='}). If a sample then takes longer, they queue "
            "for one lock, disk or server: relieve that, or move the data closer.",
        )
    if calls.collating >= max(NOTICEABLE_SECONDS, seconds):
        where = functions.culprit(functions.stacks_of(calls.collates))
        yield Finding(
            "slow_collate",
            where,
            calls.collating * calls.count / run.executors,
            f"The collate takes {duration(calls.collating * cost.rows)} a batch, and its samples "
            f"{duration(seconds * cost.rows)}" + (f"; most time goes in {where}." if where else "."),
            "One executor collates a whole batch. Move the work on single samples into the source.",
        )
    if cost.straggler is not None and cost.stream / source.streams >= advice.batch_seconds:
        yield pace_findings.streams(cost, source, (cost.stream - cost.seconds) / source.streams * batches)
    if advice.trainer_seconds >= max(NOTICEABLE_SECONDS * cost.rows, advice.batch_seconds / 4):
        yield from pace_findings.in_trainer(cost, None, batches)
    link = cost.size / run.bandwidth if run.bandwidth else 0.0
    if link >= max(NOTICEABLE_SECONDS * cost.rows, 2 * cost.seconds / run.executors):
        yield pace_findings.network(cost, run, cost.seconds / run.executors, "The executors", link * batches)
