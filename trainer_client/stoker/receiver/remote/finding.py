"""What the ways of discovering workers have in common."""

from typing import NamedTuple, Protocol

from stoker.receiver.remote.line import Problem
from stoker_protocol.addresses import Place


class Finding(NamedTuple):
    """Without `places` the last ones stand: the workers may be healthier than whatever lists them."""

    places: list[Place] | None
    problem: Problem | None = None  # its text is a whole clause
    names: dict[Place, str] | None = None  # of Kubernetes pods


class Finder(Protocol):
    def next(self) -> Finding:
        """Blocks until there may be news, and never raises. One thread at a time calls it."""

    def close(self) -> None:
        """From any thread. A blocked `next` soon returns."""
