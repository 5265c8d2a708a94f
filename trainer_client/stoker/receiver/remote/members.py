"""The pods of one cluster. Only those that some user wants are dialled."""

import socket
from collections.abc import Iterable
from typing import Protocol

import xxhash

from stoker.receiver.messages import ClusterSettings
from stoker.receiver.remote.pod import Pod
from stoker_protocol import addresses
from stoker_protocol.addresses import Place
from stoker_protocol.loop import Loop
from stoker_protocol.messages import Broken, Fault

FIRST_SUBSET = 16
_LOOK_UP_SECONDS = 2.0
_PROBLEMS_SHOWN = 5


class User(Protocol):
    def wanted(self, places: list[Place]) -> Iterable[Place]:
        """Of the cluster's places, or those that it has just lost."""

    def changed(self, pod: Pod | None) -> None:
        """None if the list of places has."""


def subset(places: list[Place], salt: str, size: int) -> list[Place]:
    """Rendezvous hashing: a pod that comes or goes changes at most one choice of each trainer."""
    if len(places) <= size:
        return places
    return sorted(places, key=lambda place: xxhash.xxh64_intdigest(f"{salt} {place}".encode()))[:size]


class Members:
    def __init__(self, loop: Loop, settings: ClusterSettings) -> None:
        self.settings = settings
        self.pods: dict[Place, Pod] = {}
        self.users: list[User] = []
        self.ever_up = False
        self._loop = loop
        address = addresses.parse("address", settings.address)
        self.places: list[Place] = [] if address.scheme == "dns" else list(address.places)
        self._unresolved: str | None = None
        self._looked_up = address.scheme != "dns"
        if address.scheme == "dns":
            loop.soon(lambda: self._look_up(address.places[0]))

    def join(self, user: User) -> None:
        self.users.append(user)
        self.review()

    def leave(self, user: User) -> None:
        self.users.remove(user)
        self.review()

    def review(self) -> None:
        """Call it when what a user wants has changed."""
        wanted = {place for user in self.users for place in user.wanted(self.places)}
        for place in self.pods.keys() - wanted:
            self.pods.pop(place).close()
        for place in wanted - self.pods.keys():
            self.pods[place] = Pod(self._loop, place, self.settings, self._changed)

    @property
    def settled(self) -> bool:
        """Whether each pod has either answered or failed to."""
        return self._looked_up and all(pod.welcome or pod.problem for pod in self.pods.values())

    @property
    def refused(self) -> bool:
        """Whether waiting for a first pod is pointless."""
        problems = [pod.problem for pod in self.pods.values()]
        return not self.ever_up and all(problems) and any(each and each.kind != "later" for each in problems)

    def problems(self) -> list[str]:
        found = [f"{pod} {pod.problem.text}" for pod in self.pods.values() if pod.problem]
        for pod in self.pods.values():
            if not pod.problem and (not pod.welcome or pod.quiet or pod.draining):
                silent = "does not answer: it is frozen or down, behind a firewall, or not a Stoker worker"
                found.append(f"{pod} {'is draining' if pod.draining else silent}")
        return [self._unresolved, *found] if self._unresolved else found

    def failure(self, what: str) -> Broken:
        """`what` goes on a sentence that begins with the cluster."""
        problems = self.problems()
        more = [f"and {len(problems) - _PROBLEMS_SHOWN} more"] if len(problems) > _PROBLEMS_SHOWN else []
        text = f"the cluster {self.settings.address} {what}: {'; '.join(problems[:_PROBLEMS_SHOWN] + more)}"
        auth = any(pod.problem and pod.problem.kind == "auth" for pod in self.pods.values())
        return Broken(Fault(text), "auth" if auth else "cluster")

    def _changed(self, pod: Pod | None) -> None:
        self.ever_up = self.ever_up or bool(pod and pod.welcome)
        for user in list(self.users):
            if user in self.users:
                user.changed(pod)

    def _look_up(self, name: Place) -> None:
        def resolve() -> list[Place] | str:
            try:
                found = socket.getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError) as error:
                return f"the name {name.host} does not resolve ({error}): is it misspelt, or no worker ready?"
            # A worker with both kinds of address would count twice.
            family = min(entry[0] for entry in found)
            return sorted({Place(str(entry[4][0]), name.port) for entry in found if entry[0] == family})

        def resolved(found: list[Place] | str) -> None:
            if not self.users:
                return
            self._loop.later(_LOOK_UP_SECONDS if self.places else 0.5, lambda: self._look_up(name))
            self._looked_up = True
            if isinstance(found, str):
                self._unresolved = found  # and keep the pods: they may be healthier than the name server
            else:
                self._unresolved, self.places = None, found
            self.review()
            self._changed(None)

        self._loop.in_thread(resolve, resolved)
