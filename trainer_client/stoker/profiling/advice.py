"""What a batch costs, and what it takes to make one in each step."""

import math
from typing import NamedTuple

from stoker.profiling.figures import Advice, Run, Source, Startup
from stoker.profiling.samples import Calls
from stoker.profiling.units import counted, duration, size

# From here on, a start that is repeated is worth avoiding.
SLOW_SECONDS = 0.5
FAT_BYTES = 16_000_000


class Cost(NamedTuple):
    """Of one batch."""

    rows: float
    seconds: float  # on one executor
    cpu: float
    size: float
    keys: float  # seconds in the trainer, for a Map's keys


def cost_of(calls: Calls, source: Source, batch_size: int | None, key_seconds: float) -> Cost:
    steady = calls.steady
    count = sum(span.count for span in steady)
    whole = source.kind == "callback" and count > len(steady)  # it decides on the batch's size itself
    rows = count / len(steady) if whole else batch_size or 1
    extra = calls.collating + calls.overhead
    return Cost(
        rows,
        rows * (sum(span.seconds for span in steady) / count + extra),
        rows * (sum(span.cpu for span in steady) / count + extra),
        rows * sum(span.size for span in steady) / count,
        rows * key_seconds,
    )


def advise(cost: Cost, source: Source, run: Run, cores: int, step_time: float | None) -> Advice:
    paces = {
        "stream": cost.seconds / source.streams if source.streams else 0.0,
        "workers": max(cost.seconds / run.executors, cost.cpu / cores),
        "network": cost.size / run.bandwidth if run.bandwidth else 0.0,
        "keys": cost.keys,
    }
    limit = max(paces, key=paces.__getitem__)
    advice = Advice(paces[limit], cost.size)
    if step_time is not None:
        advice.step_time = step_time
        advice.executors_needed = max(1, math.ceil(cost.seconds / step_time))
        advice.cores_needed = max(1, math.ceil(cost.cpu / step_time))
        advice.bandwidth_needed = cost.size / step_time
        advice.limit = limit if advice.batch_seconds > step_time else None
    return advice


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
    if source.streams:
        found.append(
            f"{counted(source.streams, 'stream')} cannot give a batch in under "
            f"{duration(cost.seconds / source.streams)}. For shorter steps, Map uses all executors."
        )
    return found
