"""What the ways of discovering workers have in common."""

from typing import NamedTuple, Protocol

from stoker.receiver.remote.transports.base import Problem
from stoker_protocol.net.addresses import Endpoint


class Finding(NamedTuple):
    """Without `endpoints` the last ones stand: the workers may be healthier than whatever lists them."""

    endpoints: list[Endpoint] | None
    problem: Problem | None = None  # its text is a whole clause
    names: dict[Endpoint, str] | None = None  # of Kubernetes pods


class Finder(Protocol):
    def next(self) -> Finding:
        """Blocks until there may be news, and never raises. One thread at a time calls it."""

    def close(self) -> None:
        """From any thread. A blocked `next` soon returns."""
