"""The pods of one cluster. Only those that some user wants are dialled."""

import functools
import time
from collections.abc import Iterable
from typing import Protocol

from stoker.receiver.messages import ClusterSettings
from stoker.receiver.remote.dns_finder import DnsFinder
from stoker.receiver.remote.finding import Finder, Finding
from stoker.receiver.remote.line import Problem
from stoker.receiver.remote.pod import Pod
from stoker.receiver.remote.ranking import Ranking
from stoker_protocol import addresses
from stoker_protocol.addresses import Place
from stoker_protocol.loop import Loop
from stoker_protocol.messages import Broken, Fault

FIRST_SUBSET = 16
_PROBLEMS_SHOWN = 5
_UNREACHED_SECONDS = 2.0
_POD_ADVICE = (
    "Pod addresses are usually routed only inside their Kubernetes cluster, and the chart's NetworkPolicy "
    "admits only its own namespace and allowedNamespaces"
)


class User(Protocol):
    def wanted(self, places: list[Place]) -> Iterable[Place]:
        """Of the cluster's places, or those that it has just lost."""

    def changed(self, pod: Pod | None) -> None:
        """None if the list of places has."""


_ranking = functools.lru_cache(4)(Ranking)


def subset(places: list[Place], salt: str, size: int) -> list[Place]:
    return places if len(places) <= size else _ranking(salt).best(places, size)


def _finder_for(address: str) -> Finder | None:
    if service := addresses.service_of(address):
        from stoker.receiver.remote.k8s_finder import K8sFinder

        return K8sFinder(service)
    scheme, places = addresses.parse("address", address)
    return DnsFinder(places[0]) if scheme == "dns" else None


class Members:
    def __init__(self, loop: Loop, settings: ClusterSettings) -> None:
        self.settings = settings
        self.pods: dict[Place, Pod] = {}
        self.users: list[User] = []
        self.ever_up = False
        self._loop = loop
        self._finder = _finder_for(settings.address)
        self.places = [] if self._finder else list(addresses.parse("address", settings.address).places)
        self._names: dict[Place, str] = {}
        self._unresolved: Problem | None = None
        self._looked_up = self._finder is None
        self._down_since: dict[Pod, float] = {}
        loop.soon(self._look_up)

    def join(self, user: User) -> None:
        self.users.append(user)
        self.review()

    def leave(self, user: User) -> None:
        self.users.remove(user)
        self.review()
        if self._finder and not self.users:
            self._finder.close()

    def review(self) -> None:
        """Call it when what a user wants has changed."""
        wanted = {place for user in self.users for place in user.wanted(self.places)}
        for place in self.pods.keys() - wanted:
            self.pods.pop(place).close()
        for place in wanted - self.pods.keys():
            pod = self.pods[place] = Pod(self._loop, place, self.settings, self._changed)
            self._down_since[pod] = time.monotonic()

    @property
    def settled(self) -> bool:
        """Whether each pod has either answered or failed to."""
        return self._looked_up and all(pod.welcome or pod.problem for pod in self.pods.values())

    @property
    def refused(self) -> bool:
        """Whether waiting for a first pod is pointless."""
        problems = [pod.problem for pod in self.pods.values()] or [self._unresolved]
        return not self.ever_up and all(problems) and any(each and each.kind != "later" for each in problems)

    def problems(self) -> list[str]:
        found = [self._unresolved.text] if self._unresolved else []
        if self._names and self.pods and not (found or self.ever_up or self.refused):
            found.append(f"none of its {len(self._names)} ready pod(s) can be reached. {_POD_ADVICE}")
        for pod in sorted(self.pods.values(), key=lambda pod: not pod.problem):
            who = f"{pod} (pod {name})" if (name := self._names.get(pod.place)) else str(pod)
            if pod.problem:
                found.append(f"{who} {pod.problem.text}")
            elif not pod.welcome or pod.quiet or pod.draining:
                silent = "does not answer: it is frozen or down, behind a firewall, or not a Stoker worker"
                found.append(f"{who} {'is draining' if pod.draining else silent}")
        return found

    def failure(self, what: str) -> Broken:
        """`what` goes on a sentence that begins with the cluster."""
        problems = self.problems()
        more = [f"and {len(problems) - _PROBLEMS_SHOWN} more"] if len(problems) > _PROBLEMS_SHOWN else []
        reasons = "; ".join(problems[:_PROBLEMS_SHOWN] + more) or "its workers have not been looked up yet"
        text = f"the cluster {addresses.shown(self.settings.address)} {what}: {reasons}"
        causes = [self._unresolved, *(pod.problem for pod in self.pods.values())]
        return Broken(
            Fault(text), "auth" if any(each and each.kind == "auth" for each in causes) else "cluster"
        )

    def _changed(self, pod: Pod | None) -> None:
        self.ever_up = self.ever_up or bool(pod and pod.welcome)
        if pod:
            self._note_if_unreached(pod)
        for user in list(self.users):
            if user in self.users:
                user.changed(pod)

    def _note_if_unreached(self, pod: Pod) -> None:
        """A pod that Kubernetes keeps calling ready is not just restarting, so loaders should warn of it."""
        if pod.problem is None or self.pods.get(pod.place) is not pod:
            self._down_since.pop(pod, None)
            return
        down_for = time.monotonic() - self._down_since.setdefault(pod, time.monotonic())
        listed = pod.place in self._names and not self._unresolved
        if listed and self.ever_up and pod.problem.kind == "later" and down_for > _UNREACHED_SECONDS:
            text = f"is ready for Kubernetes but cannot be reached from here. It {pod.problem.text}"
            pod.problem = Problem(text, "unreached")

    def _look_up(self) -> None:
        if self._finder:
            self._loop.in_thread(self._finder.next, self._found)

    def _found(self, finding: Finding) -> None:
        if not self.users:
            return
        self._look_up()
        self._looked_up, self._unresolved = True, finding.problem
        if finding.places is not None:
            self.places, self._names = finding.places, finding.names or {}
        self.review()
        self._changed(None)
