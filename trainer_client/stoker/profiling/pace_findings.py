"""What sets the pace of batches, in words. A finding's seconds are those that it cost this run."""

from collections.abc import Iterator

from stoker.profiling.advice import Cost, slows_step
from stoker.profiling.figures import Advice, Finding, Run, Source
from stoker.profiling.units import counted, duration, size
from stoker_protocol.system import machine

CAUSES = (
    "too_few_workers",
    "too_few_streams",
    "uneven_streams",
    "slow_link",
    "slow_keys",
    "python_objects",
    "slow_delivery",
)


def shortfalls(cost: Cost, advice: Advice, source: Source, run: Run, batches: float) -> Iterator[Finding]:
    """Why a step is not kept up with: the limit, and then what would still be left."""
    step = advice.step_time
    assert step and advice.executors_needed
    stalled = (advice.batch_seconds - step) * batches
    if advice.limit == "network":
        yield network(cost, run, step, f"Steps of {duration(step)}", stalled)
    elif advice.limit == "stream" or (
        advice.limit == "workers" and 0 < source.streams < advice.executors_needed
    ):
        finding = streams(cost, source, stalled)
        finding.fix += f" Steps of {duration(step)} need {counted(advice.executors_needed, 'executor')}."
        yield finding
    elif advice.limit == "workers":
        yield _workers(cost, advice, run, stalled)
    elif advice.limit == "unexplained":
        yield _delivery(advice, step, batches)
    if slows_step(advice.trainer_seconds, step):
        yield from in_trainer(cost, step, batches)


def in_trainer(cost: Cost, step: float | None, batches: float) -> Iterator[Finding]:
    both = cost.keys + cost.unpacking
    effect = "which adds to each step"
    if step:
        effect += (
            f" of {duration(step)}: the trainer would wait at least {both / (step + both):.0%} of the time"
        )
    for cause, seconds, what, fix in (
        (
            "slow_keys",
            cost.keys,
            "Drawing the Map's keys",
            "Move that work from the keys into the Map's function.",
        ),
        (
            "python_objects",
            cost.unpacking,
            "Unpickling the samples' Python objects",
            "Return arrays in place of objects and long lists: the trainer gets those without any work.",
        ),
    ):
        if seconds >= both / 4:
            summary = f"{what} takes {duration(seconds)} a batch in the trainer's own thread, {effect}."
            yield Finding(cause, None, seconds * batches, summary, fix)


def streams(cost: Cost, source: Source, seconds: float) -> Finding:
    pace = f"a batch comes every {duration(cost.stream / source.streams)}, however many executors there are."
    if cost.straggler is not None:
        return Finding(
            "uneven_streams",
            cost.straggler,
            seconds,
            f"Stream {cost.straggler} takes {duration(cost.stream)} for a batch, and the average is "
            f"{duration(cost.seconds)}. Streams take turns, so {pace}",
            "Spread the slow data over all streams, or yield cheap keys and do the work in "
            "stoker.Map(keys, fn).",
        )
    return Finding(
        "too_few_streams",
        None,
        seconds,
        f"A stream runs on one executor, and the source has {source.streams}: {pace}",
        "Yield cheap keys and do the work in stoker.Map(keys, fn), or split it into more stoker.Streams.",
    )


def network(cost: Cost, run: Run, pace: float, who: str, seconds: float) -> Finding:
    return Finding(
        "slow_link",
        None,
        seconds,
        f"{who} need {size(cost.size / pace)}/s for batches of {size(cost.size)}, and the link gives "
        f"{size(run.bandwidth or 0)}/s.",
        "Send fewer bytes: return uint8 or float16 and convert on the device. Or use a faster link.",
    )


def _workers(cost: Cost, advice: Advice, run: Run, seconds: float) -> Finding:
    step = advice.step_time
    assert step and advice.executors_needed and advice.cores_needed
    where = "add workers, or raise their --executors" if run.workers else "raise workers, or add a cluster"
    if run.cores < min(advice.cores_needed, run.executors):
        where = "add workers, or give them more cores" if run.workers else "add a cluster"
        if not run.workers and (limit := machine.core_limit()):
            where = f"{limit}, or add a cluster"
    return Finding(
        "too_few_workers",
        None,
        seconds,
        f"With {counted(run.executors, 'executor')} on {counted(run.cores, 'core')}, a batch comes every "
        f"{duration(advice.batch_seconds)}, and a step takes {duration(step)}: the trainer would wait "
        f"{1 - step / advice.batch_seconds:.0%} of the time.",
        ("If their waits overlap, it" if cost.mostly_waits else "It")
        + f" needs {counted(advice.executors_needed, 'executor')} on "
        f"{counted(advice.cores_needed, 'core')}: {where}.",
    )


def _delivery(advice: Advice, step: float, batches: float) -> Finding:
    delivered = advice.delivered_seconds
    assert delivered
    return Finding(
        "slow_delivery",
        None,
        (delivered - step) * batches,
        f"This run got a batch every {duration(delivered)}, and a step takes {duration(step)}, though the "
        f"samples' own time would allow one every {duration(advice.batch_seconds)}.",
        "Look for other work on the same cores, for a CPU quota, and for slow samples that hold up the rest.",
    )
