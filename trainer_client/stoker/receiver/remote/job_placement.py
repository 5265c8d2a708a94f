"""Which workers a loader uses: opens its job on each, and decides what a failure of set-up means."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stoker.receiver.remote import worker_set
from stoker.receiver.remote.demand import Demand
from stoker.receiver.remote.fault_advice import blamed
from stoker.receiver.remote.ranking import Ranking
from stoker.receiver.remote.remote_worker import FeedOwner, RemoteWorker
from stoker.receiver.remote.worker_set import WorkerSet
from stoker.receiver.scheduling.scheduler import Workload
from stoker_protocol.messages import wire
from stoker_protocol.messages.tasks import Broken, Fault, Notice, Ready, SourceInfo
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.system.loop import Loop

# A job that was ready and then broke, as when its template was killed, is set up again this often.
_REOPENINGS = 2
_REMIND_SECONDS = 60.0
_FLAP_SECONDS = 10.0
_RETRY_SECONDS = 300.0  # of a set-up that failed on one worker while others serve


@dataclass
class PlacedJob:
    """The job on one worker, for one of that worker's sessions."""

    feed: int
    welcome: wire.Welcome
    ready: bool = False
    fault: Fault | None = None
    reopened: int = 0
    ready_at: float = 0.0


class JobPlacement:
    """`tell` reaches the trainer. `open_feed` opens the job on a worker."""

    def __init__(
        self,
        loop: Loop,
        cluster: WorkerSet,
        owner: FeedOwner,
        rank: int,
        open_feed: Callable[[RemoteWorker], int],
        tell: Callable[[Notice | Broken], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.jobs: dict[RemoteWorker, PlacedJob] = {}
        self.has_local = False  # executors on this machine serve too
        self.size = worker_set.FIRST_SUBSET
        self._loop = loop
        self._cluster = cluster
        self._owner = owner
        self._rank = rank
        self._open_feed = open_feed
        self._tell = tell
        self._clock = clock
        self._first: tuple[object, SourceInfo] | None = None
        self._served: set[Endpoint] = set()  # where the job has been ready, and has not failed since
        self._warned: set[tuple[Endpoint, str]] = set()
        self._outage_since: float | None = None
        self._remind_at, self._warned_at = 0.0, -_FLAP_SECONDS
        self._ranking: Ranking | None = None
        self._demand = Demand(clock())

    def chosen(self, endpoints: list[Endpoint]) -> list[Endpoint]:
        return self._best(endpoints, self.size)

    def homes(self) -> Iterator[str]:
        """A worker that is still setting up, or is quiet for a moment, stays a home. Or the others would fill
        their caches, which never drop a sample, with its samples."""
        for endpoint in self.chosen(self._cluster.endpoints):
            worker = self._cluster.workers.get(endpoint)
            failed = worker in self.jobs and self.jobs[worker].fault
            if worker and not (worker.problem or worker.draining or failed):
                yield worker.home

    def resize(self, load: Workload | None, executors: int) -> None:
        """Call it at even intervals. It doubles or halves the subset, as the trainer's demand says."""
        endpoints = self._cluster.endpoints
        warming = sum(not job.ready and not job.fault for job in self.jobs.values())
        starting = not executors and (warming or self._owner.snapshot.manifest is None)
        use = self._demand.look(
            self._clock(),
            load.worked if load else 0.0,
            starved=not starting and (load is None or load.starved),
            task_seconds=load.task_seconds if load and executors else 0.0,
        )
        if use is None or starting:
            return
        if use.outgrows(executors):
            # In a large subset some worker is always new.
            if self.size < len(endpoints) and 8 * warming <= len(self.jobs):
                self.size *= 2
        elif self.size > worker_set.FIRST_SUBSET and use.fits(self._executors_among_best(self.size // 2)):
            self.size //= 2

    def open_where_due(self) -> None:
        for endpoint in self.chosen(self._cluster.endpoints) if self._owner.snapshot.manifest else ():
            worker = self._cluster.workers.get(endpoint)
            if worker and worker.welcome and not worker.draining and worker not in self.jobs:
                self.jobs[worker] = PlacedJob(self._open_feed(worker), worker.welcome)
            elif worker and worker.problem and worker.problem.kind != "later" and self._cluster.ever_up:
                self._warn_once(worker, f"goes without {worker}, which {worker.problem.text}")

    def ready(self, where: object, ready: Ready) -> bool:
        """Whether it agrees with the others."""
        if isinstance(where, RemoteWorker):
            job = self.jobs[where]
            job.ready, job.fault, job.ready_at = True, None, self._clock()
            self._served.add(where.endpoint)
        first, info = self._first = self._first or (where, ready.info)
        if ready.info != info:
            lengths = f"its length is {info.length} on {first}, and {ready.info.length} on {where}"
            self._tell(Broken(Fault(f"differs between workers: {lengths}. Give them all the same data")))
        return ready.info == info

    def broken(self, worker: RemoteWorker, fault: Fault) -> None:
        job = self.jobs[worker]
        worker.close_feed(job.feed)
        self._served.discard(worker.endpoint)
        if self._clock() - job.ready_at > _RETRY_SECONDS:
            job.reopened = 0
        if job.ready and job.reopened < _REOPENINGS:
            self._tell(
                Notice(logging.WARNING, f"sets its source up again on {worker}, where it {fault.summary}")
            )
            job.ready, job.reopened = False, job.reopened + 1
            self._loop.later(0.1, lambda: self._reopen(worker, job))
        else:
            job.ready, job.fault = False, blamed(fault, worker)
            self._loop.later(_RETRY_SECONDS, lambda: self._reopen(worker, job))

    def judge(self, *, serving: bool) -> None:
        """Call it after any change, and now and then. `serving` is whether any executor takes tasks."""
        cluster, now = self._cluster, self._clock()
        failed = {worker: job.fault for worker, job in self.jobs.items() if job.fault}
        warming = any(not (job.ready or job.fault or worker.quiet) for worker, job in self.jobs.items())
        unopened = self._owner.snapshot.manifest is None and cluster.ever_up
        if cluster.refused:
            self._tell(cluster.failure("cannot be used"))
        elif serving:
            for worker, fault in failed.items():
                self._warn_once(worker, f"goes without {worker}, since its source {fault.summary}")
        elif failed and not (warming or self._served or self.has_local) and cluster.settled:
            self._tell(Broken(next(iter(failed.values()))))
        if serving or warming or unopened or self.has_local:
            self._outage_since = None
            return
        if self._outage_since is None:
            self._outage_since = now
            # Workers that come and go must not fill the log.
            self._remind_at = max(now + (0.0 if cluster.ever_up else 2.0), self._warned_at + _FLAP_SECONDS)
        setting = "outage_timeout" if cluster.ever_up else "timeout"
        limit = getattr(cluster.settings, setting)
        if now - self._outage_since >= limit:
            self._tell(cluster.failure(f"has had no worker for {limit:g} s, its {setting}"))
        elif now >= self._remind_at:
            self._warned_at, self._remind_at = now, now + _REMIND_SECONDS
            reason = cluster.failure("has no worker").fault.summary
            self._tell(Notice(logging.WARNING, f"waits for up to {limit:g} s, since {reason}"))

    def _best(self, endpoints: list[Endpoint], size: int) -> list[Endpoint]:
        if len(endpoints) <= size:
            return endpoints
        if self._ranking is None and (manifest := self._owner.snapshot.manifest):
            self._ranking = Ranking(f"{manifest.digest()} {self._rank}")
        return self._ranking.best(endpoints, size) if self._ranking else []

    def _executors_among_best(self, size: int) -> int:
        wanted = set(self._best(self._cluster.endpoints, size))
        return sum(
            job.welcome.executors
            for worker, job in self.jobs.items()
            if job.ready and worker.endpoint in wanted and not (worker.quiet or worker.draining)
        )

    def _reopen(self, worker: RemoteWorker, job: PlacedJob) -> None:
        if self.jobs.get(worker) is job:
            job.feed = self._open_feed(worker)

    def _warn_once(self, worker: RemoteWorker, text: str) -> None:
        if (worker.endpoint, text) not in self._warned:
            self._warned.add((worker.endpoint, text))
            self._tell(Notice(logging.WARNING, text))
