"""What is wrong with the samples, if anything. A finding's seconds are those that it cost this run."""

import math
from collections.abc import Iterator

from stoker.profiling import functions, units
from stoker.profiling.advice import SLOW_SECONDS, Cost
from stoker.profiling.figures import Advice, Finding, Run, Source
from stoker.profiling.samples import Calls
from stoker.profiling.units import counted, duration, size
from stoker_protocol.arguments import show

_NOTICEABLE_SECONDS = 0.001  # a sample


def findings(calls: Calls, cost: Cost, advice: Advice, source: Source, run: Run) -> Iterator[Finding]:
    yield from _outliers(calls)
    batches = calls.count / cost.rows
    if advice.step_time is None:
        yield from _habits(calls, cost, advice, source, run, batches)
    elif advice.limit:
        stalled = (advice.batch_seconds - advice.step_time) * batches
        yield _shortfall(cost, advice, source, run, stalled)
        for finding in _habits(calls, cost, advice, source, run, batches):
            if finding.cause in ("waiting", "slow_collate"):
                finding.seconds = min(finding.seconds, stalled)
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
    if alone and seconds >= _NOTICEABLE_SECONDS:
        yield _streams(cost, source, seconds * calls.count * (1 - 1 / run.executors))
    if waiting >= max(_NOTICEABLE_SECONDS, seconds / 2) and not alone:
        where = functions.culprit(functions.stacks_of(calls.usual))
        each = min(16, math.floor(seconds / max(seconds - waiting, 1e-9) + 0.5))
        yield Finding(
            "waiting",
            where,
            waiting * calls.count / run.executors,
            f"A sample takes {duration(seconds)}, and waits for {waiting / seconds:.0%} of that"
            + (f"; most time goes in {where}." if where else "."),
            f"It waits for a disk, a network, a lock or a subprocess. Run about {each} executors to a core "
            f"({'--executors' if run.workers else 'workers='}), or move the data closer.",
        )
    if calls.collating >= max(_NOTICEABLE_SECONDS, seconds):
        where = functions.culprit(functions.stacks_of(calls.collates))
        yield Finding(
            "slow_collate",
            where,
            calls.collating * calls.count / run.executors,
            f"The collate takes {duration(calls.collating * cost.rows)} a batch, and its samples "
            f"{duration(seconds * cost.rows)}" + (f"; most time goes in {where}." if where else "."),
            "One executor collates a whole batch. Move the work on single samples into the source.",
        )
    if cost.keys >= max(_NOTICEABLE_SECONDS * cost.rows, advice.batch_seconds):
        yield _keys(cost, cost.keys * batches)
    link = cost.size / run.bandwidth if run.bandwidth else 0.0
    if link >= max(_NOTICEABLE_SECONDS * cost.rows, 2 * cost.seconds / run.executors):
        yield _network(cost, run, cost.seconds / run.executors, "The executors", link * batches)


def _shortfall(cost: Cost, advice: Advice, source: Source, run: Run, stalled: float) -> Finding:
    step = advice.step_time
    assert step and advice.executors_needed and advice.cores_needed
    if advice.limit == "network":
        return _network(cost, run, step, f"Steps of {duration(step)}", stalled)
    if advice.limit == "keys":
        return _keys(cost, stalled)
    if advice.limit == "stream" or 0 < source.streams < advice.executors_needed:
        finding = _streams(cost, source, stalled)
        finding.fix += f" Steps of {duration(step)} need {counted(advice.executors_needed, 'executor')}."
        return finding
    where = "add workers, or raise their --executors" if run.workers else "raise workers, or add a cluster"
    return Finding(
        "too_few_workers",
        None,
        stalled,
        f"With {counted(run.executors, 'executor')}, a batch comes every {duration(advice.batch_seconds)}, "
        f"and a step takes {duration(step)}: the trainer would wait {1 - step / advice.batch_seconds:.0%} "
        "of the time.",
        f"It needs {counted(advice.executors_needed, 'executor')} on "
        f"{counted(advice.cores_needed, 'core')}: {where}.",
    )


def _streams(cost: Cost, source: Source, seconds: float) -> Finding:
    return Finding(
        "too_few_streams",
        None,
        seconds,
        f"A stream runs on one executor, and the source has {source.streams}: a batch takes "
        f"{duration(cost.seconds / source.streams)}, however many executors there are.",
        "Yield cheap keys and do the work in stoker.Map(keys, fn), or split it into more stoker.Streams.",
    )


def _keys(cost: Cost, seconds: float) -> Finding:
    summary = f"Drawing the Map's keys takes {duration(cost.keys)} a batch, in the trainer."
    return Finding(
        "slow_keys", None, seconds, summary, "Move that work from the keys into the Map's function."
    )


def _network(cost: Cost, run: Run, pace: float, who: str, seconds: float) -> Finding:
    return Finding(
        "slow_link",
        None,
        seconds,
        f"{who} need {size(cost.size / pace)}/s for batches of {size(cost.size)}, and the link gives "
        f"{size(run.bandwidth or 0)}/s.",
        "Send fewer bytes: return uint8 or float16 and convert on the device. Or use a faster link.",
    )
