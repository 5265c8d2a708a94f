"""`stoker.profile`: one real run of a loader, whose processes keep a logbook, and a report made from that.

It runs in the process that asks. Of a Loader's workings it imports only `stoker.extension`, and from the
worker only `stoker_worker.profiling`.
"""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

from stoker.cluster import Cluster
from stoker.profiling import termination
from stoker.profiling import trace as tracing
from stoker.profiling.profile_run import ProfileRun
from stoker.profiling.report import Report, report_of
from stoker.profiling.request import Request

__all__ = ["Report", "profile"]


def profile(
    source: Any,
    batch_size: int | None = 16,
    *,
    samples: int = 10_000,
    seconds: float = 10,
    timeout: float = 60,
    step_time: float | None = None,
    trace: str | os.PathLike[str] | None = None,
    cluster: Cluster | str | None = None,
    workers: int | None = None,
    collate: str | Callable[[Any], Any] = "stack",
    worker_init: Callable[[], object] | None = None,
    env: Mapping[str, str] | None = None,
) -> Report:
    """Says where a source's start-up and samples spend their time, and what to change. Print the result.

    It raises only for wrong arguments. After a failure or Ctrl-C, the report goes up to that point, and has
    `error` or `interrupted` set. docs/profiler.md has the details.

    Args:
        source: Any source, a class or function that builds one, or "module:name" of either. A Loader or
            a DataLoader stands for what it loads, and brings its own `batch_size` and `collate`, but not
            its sampler, workers or cluster. An indexed source is shuffled. On a cluster, "module:name" is
            imported only on the workers, and start-up is that of the first to be ready.
        batch_size: Samples a batch.
        samples: Stop after this many samples, or after one pass.
        seconds: Stop after this much sampling.
        timeout: Seconds that set-up, or one sample, may take before the profile is cut short.
        step_time: Seconds that the trainer takes for a batch, for advice on what keeps up with that.
        trace: A file for a timeline that Perfetto opens.
        cluster, workers, collate, worker_init, env: As for a Loader.
    """
    return run(Request(**locals()))


def run(request: Request) -> Report:
    with termination.deferred(), contextlib.ExitStack() as closing:
        file = None if request.trace is None else closing.enter_context(open(request.trace, "w"))
        profiled = ProfileRun(request)
        profiled.run()
        if file:
            tracing.write(profiled.log, profiled.taken.waits, file)
    return report_of(profiled)
