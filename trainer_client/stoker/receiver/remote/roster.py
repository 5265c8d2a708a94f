"""Where one loader's job stands on each pod: opens it there, and decides what a failure of set-up means."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from stoker.receiver.remote import members
from stoker.receiver.remote.blame import blamed
from stoker.receiver.remote.demand import Demand
from stoker.receiver.remote.members import Members
from stoker.receiver.remote.pod import Pod, Tenant
from stoker.receiver.remote.ranking import Ranking
from stoker.receiver.remote.router import Router
from stoker.receiver.scheduler import Scheduler
from stoker_protocol import wire
from stoker_protocol.addresses import Place
from stoker_protocol.loop import Loop
from stoker_protocol.messages import Broken, Fault, Notice, Ready, SourceInfo

# A job that was ready and then broke, as when its template was killed, is set up again this often.
_REOPENINGS = 2
_REMIND_SECONDS = 60.0
_FLAP_SECONDS = 10.0
_RETRY_SECONDS = 300.0  # of a set-up that failed on one pod while others serve


@dataclass
class Lease:
    """The job on one pod, for one of that pod's sessions."""

    feed: int
    welcome: wire.Welcome
    ready: bool = False
    fault: Fault | None = None
    reopened: int = 0
    ready_at: float = 0.0


class Roster:
    """`tell` reaches the trainer. `open_feed` opens the job on a pod."""

    def __init__(
        self,
        loop: Loop,
        cluster: Members,
        tenant: Tenant,
        rank: int,
        open_feed: Callable[[Pod], int],
        tell: Callable[[Notice | Broken], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.leases: dict[Pod, Lease] = {}
        self.has_local = False  # executors on this machine serve too
        self.size = members.FIRST_SUBSET
        self._loop = loop
        self._cluster = cluster
        self._tenant = tenant
        self._rank = rank
        self._open_feed = open_feed
        self._tell = tell
        self._clock = clock
        self._first: tuple[object, SourceInfo] | None = None
        self._served: set[Place] = set()  # where the job has been ready, and has not failed since
        self._warned: set[tuple[Place, str]] = set()
        self._outage_since: float | None = None
        self._remind_at, self._warned_at = 0.0, -_FLAP_SECONDS
        self._ranking: Ranking | None = None
        self._demand = Demand(clock())

    def chosen(self, places: list[Place]) -> list[Place]:
        return self._best(places, self.size)

    def resize(self, scheduler: Scheduler | None, router: Router) -> None:
        """Call it at even intervals. It doubles or halves the subset, as the trainer's demand says."""
        places, executors = self._cluster.places, router.capacity()[0]
        warming = sum(not lease.ready and not lease.fault for lease in self.leases.values())
        starting = not executors and (warming or self._tenant.parcel.manifest is None)
        use = self._demand.look(
            self._clock(),
            scheduler.forecast.worked if scheduler else 0.0,
            starved=not starting and (scheduler is None or scheduler.starved),
            task_seconds=scheduler.forecast.task_seconds if scheduler and executors else 0.0,
        )
        if use is None or starting:
            return
        if use.outgrows(executors):
            # In a large subset some pod is always new.
            if self.size < len(places) and 8 * warming <= len(self.leases):
                self.size *= 2
        elif self.size > members.FIRST_SUBSET and use.fits(self._executors_among_best(self.size // 2)):
            self.size //= 2

    def open_where_due(self) -> None:
        for place in self.chosen(self._cluster.places) if self._tenant.parcel.manifest else ():
            pod = self._cluster.pods.get(place)
            if pod and pod.welcome and not pod.draining and pod not in self.leases:
                self.leases[pod] = Lease(self._open_feed(pod), pod.welcome)
            elif pod and pod.problem and pod.problem.kind != "later" and self._cluster.ever_up:
                self._warn_once(pod, f"goes without {pod}, which {pod.problem.text}")

    def ready(self, where: object, ready: Ready) -> bool:
        """Whether it agrees with the others."""
        if isinstance(where, Pod):
            lease = self.leases[where]
            lease.ready, lease.fault, lease.ready_at = True, None, self._clock()
            self._served.add(where.place)
        first, info = self._first = self._first or (where, ready.info)
        if ready.info != info:
            lengths = f"its length is {info.length} on {first}, and {ready.info.length} on {where}"
            self._tell(Broken(Fault(f"differs between workers: {lengths}. Give them all the same data")))
        return ready.info == info

    def broken(self, pod: Pod, fault: Fault) -> None:
        lease = self.leases[pod]
        pod.close_feed(lease.feed)
        self._served.discard(pod.place)
        if self._clock() - lease.ready_at > _RETRY_SECONDS:
            lease.reopened = 0
        if lease.ready and lease.reopened < _REOPENINGS:
            self._tell(
                Notice(logging.WARNING, f"sets its source up again on {pod}, where it {fault.summary}")
            )
            lease.ready, lease.reopened = False, lease.reopened + 1
            self._loop.later(0.1, lambda: self._reopen(pod, lease))
        else:
            lease.ready, lease.fault = False, blamed(fault, pod)
            self._loop.later(_RETRY_SECONDS, lambda: self._reopen(pod, lease))

    def judge(self, *, serving: bool) -> None:
        """Call it after any change, and now and then. `serving` is whether any executor takes tasks."""
        cluster, now = self._cluster, self._clock()
        failed = {pod: lease.fault for pod, lease in self.leases.items() if lease.fault}
        warming = any(not (lease.ready or lease.fault or pod.quiet) for pod, lease in self.leases.items())
        unopened = self._tenant.parcel.manifest is None and cluster.ever_up
        if cluster.refused:
            self._tell(cluster.failure("cannot be used"))
        elif serving:
            for pod, fault in failed.items():
                self._warn_once(pod, f"goes without {pod}, since its source {fault.summary}")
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

    def _best(self, places: list[Place], size: int) -> list[Place]:
        if len(places) <= size:
            return places
        if self._ranking is None and (manifest := self._tenant.parcel.manifest):
            self._ranking = Ranking(f"{manifest.digest()} {self._rank}")
        return self._ranking.best(places, size) if self._ranking else []

    def _executors_among_best(self, size: int) -> int:
        wanted = set(self._best(self._cluster.places, size))
        return sum(
            lease.welcome.executors
            for pod, lease in self.leases.items()
            if lease.ready and pod.place in wanted and not (pod.quiet or pod.draining)
        )

    def _reopen(self, pod: Pod, lease: Lease) -> None:
        if self.leases.get(pod) is lease:
            lease.feed = self._open_feed(pod)

    def _warn_once(self, pod: Pod, text: str) -> None:
        if (pod.place, text) not in self._warned:
            self._warned.add((pod.place, text))
            self._tell(Notice(logging.WARNING, text))
