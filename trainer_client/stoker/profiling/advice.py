"""What a batch costs, and what it takes to make one in each step."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from stoker.profiling.figures import Advice, Run, Source, Startup
from stoker.profiling.samples import Calls
from stoker.profiling.spans import Span
from stoker.profiling.units import counted, duration, size

# From here on, a start that is repeated is worth avoiding.
SLOW_SECONDS = 0.5
FAT_BYTES = 16_000_000
NOTICEABLE_SECONDS = 0.001
_TRAINER_SHARE = 0.05  # of a step, which may go into keys and unpickling
_FAR_SLOWER = 1.5
_PROFILER_SECONDS = 0.0001  # that recording one sample may cost


class Cost(NamedTuple):
    """Of one batch."""

    rows: float
    seconds: float  # on one executor
    cpu: float
    size: float
    keys: float = 0.0  # seconds in the trainer, for a Map's keys
    unpacking: float = 0.0  # seconds in the trainer, for Python objects
    stream: float = 0.0  # seconds in the slowest stream
    straggler: int | None = None  # that stream, if it is far slower than the others

    @property
    def mostly_waits(self) -> bool:
        return self.seconds - self.cpu >= max(NOTICEABLE_SECONDS * self.rows, self.seconds / 2)


def cost_of(calls: Calls, source: Source, batch_size: int | None, key_seconds: float) -> Cost:
    steady = calls.steady
    count = sum(span.count for span in steady)
    whole = source.kind == "callback" and count > len(steady)  # it decides on the batch's size itself
    rows = count / len(steady) if whole else batch_size or 1
    extra = calls.collating + calls.overhead
    streams: dict[int | None, list[Span]] = defaultdict(list)
    for span in steady:
        streams[span.stream].append(span)
    slowest, straggler = _slowest_stream(streams)

    def mean(of: Callable[[Span], float]) -> float:
        """Streams count alike, since they take turns, though the quick ones have run ahead."""
        return statistics.fmean(sum(map(of, each)) / sum(s.count for s in each) for each in streams.values())

    return Cost(
        rows,
        rows * (mean(lambda span: span.seconds) + extra + calls.steps.seconds),
        rows * (mean(lambda span: span.cpu) + extra + calls.steps.cpu),
        rows * mean(lambda span: span.size),
        rows * key_seconds,
        calls.unpacking,
        rows * (slowest + extra) if source.streams else 0.0,
        straggler,
    )


def _slowest_stream(streams: dict[int | None, list[Span]]) -> tuple[float, int | None]:
    """Its seconds an item, and its number if its usual item takes twice as long as that of the others."""
    times = {stream: [span.seconds / span.count for span in calls] for stream, calls in streams.items()}
    worst = max(times, key=lambda stream: statistics.fmean(times[stream]))
    own = times.pop(worst)
    others = statistics.median([statistics.median(each) for each in times.values()] or [math.inf])
    uneven = statistics.median(own) >= max(NOTICEABLE_SECONDS, 2 * others)
    return statistics.fmean(own), worst if uneven else None


def delivered_pace(waits: list[tuple[float, float]]) -> float | None:
    """Seconds a batch, in the whole run or, if that is less, in its second half. None if it was too short."""
    if len(waits) < 4 or (seconds := waits[-1][1] - waits[0][0]) < SLOW_SECONDS:
        return None
    late = waits[len(waits) // 2 :]
    return min(seconds / len(waits), (late[-1][1] - late[0][0]) / len(late))


def made_pace(calls: Calls, cost: Cost, executors: int) -> float | None:
    """Seconds a batch, by when the samples were made: for a run in which hardly a batch was finished."""
    if calls.warm_ups or calls.steps.figures or len(calls.made) < 2 * executors:
        return None
    seconds = max(span.end for span in calls.made) - min(span.start for span in calls.made)
    return seconds * cost.rows / calls.count if seconds >= SLOW_SECONDS else None


def advise(cost: Cost, source: Source, run: Run, step_time: float | None, delivered: float | None) -> Advice:
    """Executors and the link work while the trainer steps. What its own thread does adds to the step."""
    paces = {
        "stream": cost.stream / max(1, source.streams),  # a round waits for each stream's batch
        "workers": max(cost.seconds / run.executors, cost.cpu / run.cores),
        "network": cost.size / run.bandwidth if run.bandwidth else 0.0,
    }
    limit = max(paces, key=paces.__getitem__)
    pace, trainer = paces[limit], cost.keys + cost.unpacking
    advice = Advice(max(pace, trainer), cost.size, trainer_seconds=trainer)
    measured = (delivered or 0.0) - _PROFILER_SECONDS * cost.rows - NOTICEABLE_SECONDS
    if measured > _FAR_SLOWER * pace:
        advice.delivered_seconds = delivered
    if step_time is not None:
        advice.step_time = step_time
        advice.executors_needed = max(1, math.ceil(cost.seconds / step_time))
        advice.cores_needed = max(1, math.ceil(cost.cpu / step_time))
        advice.bandwidth_needed = cost.size / step_time
        slowed = slows_step(trainer, step_time)
        step = step_time + trainer * slowed
        if pace > step:
            advice.limit = limit
        elif slowed:
            advice.limit = "keys" if cost.keys >= cost.unpacking else "objects"
        elif advice.delivered_seconds and measured > step:
            advice.limit = "unexplained"
    return advice


def slows_step(trainer_seconds: float, step_time: float) -> bool:
    return trainer_seconds >= max(NOTICEABLE_SECONDS, _TRAINER_SHARE * step_time)


def notes(cost: Cost, source: Source, startup: Startup) -> list[str]:
    """When to use Factory, key and Map."""
    pickle, found = startup.pickle, []
    if pickle and not source.factory:
        weight = f"{size(pickle.bytes)} in {duration(pickle.seconds)}"
        if any(attribute.error for attribute in pickle.attributes):
            found.append("Factory is needed for a cluster: the source cannot be pickled.")
        elif pickle.bytes >= FAT_BYTES or pickle.seconds >= SLOW_SECONDS:
            found.append(f"Factory, or a key once the job is warm, spares each run a pickle of {weight}.")
        elif not pickle.problem:
            found.append(f"The pickle ({weight}) is no reason for Factory or key.")
    if startup.setup_seconds >= SLOW_SECONDS:
        how = "A" if source.factory else "With Factory, a"
        found.append(
            f"{how} warm job on `stoker worker` spares each run {duration(startup.seconds)} of start-up."
        )
    if cost.mostly_waits:
        found.append(
            "Counts of executors hold only if their waits overlap, which those for one lock or a saturated "
            "disk do not."
        )
    if cost.mostly_waits and source.kind == "pipeline":
        found.append("A map that waits can have many calls in flight in each executor: give it concurrency=.")
    if source.streams:
        found.append(
            f"{counted(source.streams, 'stream')} cannot give a batch in under "
            f"{duration(cost.stream / source.streams)}. For shorter steps, Map uses all executors."
        )
    return found
