"""The workers of one cluster. Only those that some user wants are dialled."""

import functools
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from stoker.receiver.messages import ClusterSettings
from stoker.receiver.remote.discovery.base import Finder, Finding
from stoker.receiver.remote.discovery.dns import DnsFinder
from stoker.receiver.remote.discovery.node import NodeFinder, RunningFinder
from stoker.receiver.remote.ranking import Ranking
from stoker.receiver.remote.remote_worker import RemoteWorker
from stoker.receiver.remote.transports.base import Problem
from stoker_protocol.messages.tasks import Broken, Fault
from stoker_protocol.net import addresses
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.system.loop import Loop

if TYPE_CHECKING:
    from stoker.receiver.remote.discovery.k8s_routes import Routes

FIRST_SUBSET = 16
_PROBLEMS_SHOWN = 5
_UNREACHED_SECONDS = 2.0
_POD_ADVICE = (
    "Pod addresses are usually routed only inside their Kubernetes cluster, and the chart's NetworkPolicy "
    "admits only its own namespace and allowedNamespaces"
)
_TUNNEL_ADVICE = ". With STOKER_TUNNEL=always they are reached through the API server, which UCX cannot pass"


class WorkerSetUser(Protocol):
    def wanted(self, endpoints: list[Endpoint]) -> Iterable[Endpoint]:
        """Of the cluster's endpoints, or those that it has just lost."""

    def changed(self, worker: RemoteWorker | None) -> None:
        """None if the list of endpoints has."""


_ranking = functools.lru_cache(4)(Ranking)


def subset(endpoints: list[Endpoint], salt: str, size: int) -> list[Endpoint]:
    return endpoints if len(endpoints) <= size else _ranking(salt).best(endpoints, size)


def _finder_for(settings: ClusterSettings) -> Finder | None:
    if node := settings.node:
        return NodeFinder(node) if node.name else RunningFinder(node.folder)
    address = settings.address
    if service := addresses.service_of(address):
        from stoker.receiver.remote.discovery.k8s import K8sFinder

        return K8sFinder(service)
    scheme, endpoints = addresses.parse("address", address)
    return DnsFinder(endpoints[0]) if scheme == "dns" else None


class WorkerSet:
    def __init__(self, loop: Loop, settings: ClusterSettings) -> None:
        self.settings = settings
        self.workers: dict[Endpoint, RemoteWorker] = {}
        self.users: list[WorkerSetUser] = []
        self.ever_up = False
        self._loop = loop
        self._finder = _finder_for(settings)
        self.endpoints = [] if self._finder else list(addresses.parse("address", settings.address).endpoints)
        self._names: dict[Endpoint, str] = {}
        self._routes = self._routes_for(settings)
        self._unresolved: Problem | None = None
        self._looked_up = self._finder is None
        self._down_since: dict[RemoteWorker, float] = {}
        loop.soon(self._look_up)

    def join(self, user: WorkerSetUser) -> None:
        self.users.append(user)
        self.review()

    def leave(self, user: WorkerSetUser) -> None:
        self.users.remove(user)
        self.review()
        if self._finder and not self.users:
            self._finder.close()
        if self._routes and not self.users:
            self._routes.close()

    def review(self) -> None:
        """Call it when what a user wants has changed."""
        wanted = {endpoint for user in self.users for endpoint in user.wanted(self.endpoints)}
        for endpoint in self.workers.keys() - wanted:
            self.workers.pop(endpoint).close()
        for endpoint in wanted - self.workers.keys():
            routed = self._routes.to(endpoint) if self._routes else endpoint
            worker = self.workers[endpoint] = RemoteWorker(self._loop, routed, self.settings, self._changed)
            self._down_since[worker] = time.monotonic()

    @property
    def settled(self) -> bool:
        """Whether each worker has either answered or failed to."""
        return self._looked_up and all(worker.welcome or worker.problem for worker in self.workers.values())

    @property
    def refused(self) -> bool:
        """Whether waiting for a first worker is pointless."""
        problems = [worker.problem for worker in self.workers.values()] or [self._unresolved]
        return not self.ever_up and all(problems) and any(each and each.kind != "later" for each in problems)

    def problems(self) -> list[str]:
        found = [self._unresolved.text] if self._unresolved else []
        if self._names and self.workers and not (found or self.ever_up or self.refused):
            advice = _POD_ADVICE + _TUNNEL_ADVICE * (self._routes is None)
            found.append(f"none of its {len(self._names)} ready pod(s) can be reached. {advice}")
        for worker in sorted(self.workers.values(), key=lambda worker: not worker.problem):
            who = f"{worker} (pod {name})" if (name := self._names.get(worker.endpoint)) else str(worker)
            if worker.problem:
                found.append(f"{who} {worker.problem.text}")
            elif not worker.welcome or worker.quiet or worker.draining:
                silent = "does not answer: it is frozen or down, behind a firewall, or not a Stoker worker"
                found.append(f"{who} {'is draining' if worker.draining else silent}")
        return found

    def failure(self, what: str) -> Broken:
        """`what` goes on a sentence that begins with the cluster."""
        problems = self.problems()
        more = [f"and {len(problems) - _PROBLEMS_SHOWN} more"] if len(problems) > _PROBLEMS_SHOWN else []
        reasons = "; ".join(problems[:_PROBLEMS_SHOWN] + more) or "its workers have not been looked up yet"
        text = f"the cluster {addresses.shown(self.settings.address)} {what}: {reasons}"
        causes = [self._unresolved, *(worker.problem for worker in self.workers.values())]
        return Broken(
            Fault(text), "auth" if any(each and each.kind == "auth" for each in causes) else "cluster"
        )

    def _routes_for(self, settings: ClusterSettings) -> "Routes | None":
        service = addresses.service_of(settings.address)
        if service is None or service.tunnel == "never":
            return None
        from stoker.receiver.remote.discovery.k8s_routes import Routes

        return Routes(service, lambda endpoint: self._names.get(endpoint))

    def _changed(self, worker: RemoteWorker | None) -> None:
        self.ever_up = self.ever_up or bool(worker and worker.welcome)
        if worker:
            self._note_if_unreached(worker)
            if worker.problem and worker.endpoint in self.endpoints and isinstance(self._finder, NodeFinder):
                self._finder.look_again()
        for user in list(self.users):
            if user in self.users:
                user.changed(worker)

    def _note_if_unreached(self, worker: RemoteWorker) -> None:
        """A pod that Kubernetes keeps calling ready is not just restarting, so loaders should warn of it."""
        if worker.problem is None or self.workers.get(worker.endpoint) is not worker:
            self._down_since.pop(worker, None)
            return
        down_for = time.monotonic() - self._down_since.setdefault(worker, time.monotonic())
        listed = worker.endpoint in self._names and not self._unresolved
        if listed and self.ever_up and worker.problem.kind == "later" and down_for > _UNREACHED_SECONDS:
            text = f"is ready for Kubernetes but cannot be reached from here. It {worker.problem.text}"
            worker.problem = Problem(text, "unreached")

    def _look_up(self) -> None:
        if self._finder:
            self._loop.in_thread(self._finder.next, self._found)

    def _found(self, finding: Finding) -> None:
        if not self.users:
            return
        self._look_up()
        self._looked_up, self._unresolved = True, finding.problem
        if finding.endpoints is not None:
            self.endpoints, self._names = finding.endpoints, finding.names or {}
        self.review()
        self._changed(None)
