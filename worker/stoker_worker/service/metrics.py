"""The worker's metrics. Their names and labels are public, and only ever grow: see docs/observability.md.

The event loop takes the readings, which share nothing with its state, and other threads render them.
"""

import platform
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from stoker_protocol.messages import wire
from stoker_protocol.printable import label
from stoker_protocol.version import RELEASE
from stoker_worker.server.job_processes import RESTART_REASONS
from stoker_worker.service import log
from stoker_worker.service.histogram import Histogram
from stoker_worker.service.jobs import EVICTION_REASONS, START_STATES, Jobs
from stoker_worker.service.usage import MAX_NAMES, OTHERS, Owner, Totals, is_profilers
from stoker_worker.service.worker_state import ERROR_KINDS, WorkerState

Series = Mapping[tuple[str, ...], float | Histogram]

_STARTED = time.time()


class Reading(NamedTuple):
    """A counter if its name ends in `_total`."""

    name: str
    help: str
    labels: tuple[str, ...]
    series: Series


def take(worker: WorkerState, *, ready: bool) -> list[Reading]:
    return [*_of_loaders(worker.usage.totals), *_of_jobs(worker.jobs), *_of_worker(worker, ready)]


def _of_loaders(totals: dict[Owner, Totals]) -> list[Reading]:
    def by_loader(name: str, help: str, value: Callable[[Totals], float | Histogram]) -> Reading:
        return Reading(name, help, Owner._fields, {owner: value(each) for owner, each in totals.items()})

    return [
        by_loader("samples_total", "Samples made, prefetched ones included.", lambda each: each.samples),
        by_loader("batch_bytes_total", "Bytes of the batches made.", lambda each: each.bytes),
        by_loader(
            "sample_seconds",
            "Executor time a sample, as the mean of its task.",
            lambda each: each.sample_seconds.copy(),
        ),
        by_loader("cache_hits_total", "Samples found in a cache.", lambda each: each.reuse.hits),
        by_loader("cache_misses_total", "Samples not found in a cache.", lambda each: each.reuse.misses),
        by_loader("share_hits_total", "Samples computed for another loader.", lambda each: each.reuse.shared),
        by_loader(
            "share_misses_total", "Samples computed for a sharing loader.", lambda each: each.reuse.unshared
        ),
        by_loader("busy_seconds_total", "Executor time spent on tasks.", lambda each: each.busy_seconds),
        by_loader(
            "demand_seconds_total",
            "Executor time spent, and that which trainers short of executors would have used.",
            lambda each: each.demand_seconds,
        ),
        by_loader(
            "trainer_seconds_total",
            "This worker's share of the time for which trainers had loaders open.",
            lambda each: each.trainer_seconds,
        ),
        Reading(
            "trainer_wait_seconds_total",
            "This worker's share of the time for which trainers waited for batches.",
            (*Owner._fields, "cause"),
            {(*owner, cause): each.waited[cause] for owner, each in totals.items() for cause in wire.CAUSES},
        ),
    ]


def _of_jobs(jobs: Jobs) -> list[Reading]:
    sources: set[str] = set()
    memory: dict[tuple[str, ...], int] = {(OTHERS, "active"): 0, (OTHERS, "idle"): 0}
    for job in jobs:
        source = label(job.manifest.name)
        if len(sources) < MAX_NAMES and not is_profilers(source):  # whose memory is taken all the same
            sources.add(source)
        key = source if source in sources else OTHERS, "active" if job.users else "idle"
        memory[key] = memory.get(key, 0) + job.size
    states = Counter(
        "warm" if job.ready else "warming" for job in jobs if not is_profilers(job.manifest.name)
    )
    return [
        _counts("jobs", "Jobs that are set up, or being set up.", "state", ("warm", "warming"), states),
        Reading("job_memory_bytes", "Memory that jobs hold.", ("source", "state"), memory),
        _single(
            "cache_bytes", "The part in cached samples.", sum(job.processes.cache_bytes() for job in jobs)
        ),
        _single("job_memory_limit_bytes", "Memory for all jobs together.", jobs.memory),
        _counts("starts_total", "Loaders by how they found their job.", "state", START_STATES, jobs.starts),
        _single("setup_seconds", "From asking for a job until it is ready.", jobs.set_up_seconds.copy()),
        _counts("job_evictions_total", "Jobs that were dropped.", "reason", EVICTION_REASONS, jobs.evictions),
    ]


def _of_worker(worker: WorkerState, ready: bool) -> list[Reading]:
    server, sessions = worker.server, worker.sessions
    versions = RELEASE, platform.python_version()
    return [
        Reading("info", "Always 1.", ("version", "python"), {versions: 1}),
        _single("start_time_seconds", "When the worker started, in Unix time.", _STARTED),
        _single("ready", "1 while /readyz answers 200.", int(ready)),
        _single("executors", "Executors that may run at once.", worker.executors),
        _single("busy_executors", "Executors that are running a task.", len(server.running())),
        _single("backlog_tasks", "Tasks that are here, and have not begun.", server.backlog()),
        _single(
            "unsent_bytes",
            "Finished bytes that trainers have not fetched.",
            sum([session.budget.unsent for session in sessions]),
        ),
        _single("trainers", "Trainers with a loader open.", sum([session.feeding for session in sessions])),
        _counts(
            "executor_restarts_total",
            "Executors that were replaced.",
            "reason",
            RESTART_REASONS,
            server.restarts,
        ),
        _counts(
            "errors_total", "Errors of samples, jobs and the worker.", "kind", ERROR_KINDS, worker.errors()
        ),
        _counts(
            "refused_connections_total",
            "Connections that were turned away.",
            "reason",
            log.REFUSAL_REASONS,
            log.refusals,
        ),
    ]


def _single(name: str, help: str, value: float | Histogram) -> Reading:
    return Reading(name, help, (), {(): value})


def _counts(name: str, help: str, by: str, values: Iterable[str], counts: Counter[str]) -> Reading:
    """Each series is there from the start, so that Prometheus sees its first rise."""
    return Reading(name, help, (by,), {(value,): counts[value] for value in values})
