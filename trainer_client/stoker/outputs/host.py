"""Batches that stay in their slots."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stoker.leases import Leases
from stoker.receiver.messages import Delivery
from stoker.unwrapping import hold, unwrap
from stoker_protocol.arrays import Array

if TYPE_CHECKING:
    from stoker.feed import Feed
    from stoker.options import Options


class Unconvertible(Exception):
    """The message goes on "... is the first of a batch that"."""


class Porter:
    """Hands one feed's batches to the user."""

    def __init__(self, leases: Leases, convert: Callable[[Any], Any] | None = None) -> None:
        self._leases = leases
        self._convert = convert
        self.unpack_seconds = 0.0  # since its reader last counted

    def take(self, delivery: Delivery) -> Any:
        batch = self._unwrap(delivery, hold(delivery, self._leases))
        return self._convert(batch) if self._convert else batch

    def look_ahead(self, feed: "Feed") -> None:
        """Begins on what the next `take` will need."""

    def close(self) -> None:
        """Call it before the ring is closed."""

    def _unwrap(self, delivery: Delivery, memories: list[Array]) -> Any:
        started = time.perf_counter()
        batch = unwrap(delivery, memories)
        self.unpack_seconds += time.perf_counter() - started
        return batch


class Output:
    """One loader's `to` and `device`. As it stands, it gives NumPy arrays."""

    def __init__(self, convert: Callable[[Any], Any] | None = None) -> None:
        self._convert = convert

    def ranks(self) -> tuple[int, int] | None:
        """The rank and world size, where the framework knows them better than the environment does."""
        return None

    def check(self, options: "Options", samples: int | None) -> None:
        """Called once the snapshot has been taken, with the samples in a pass if that is known."""

    def porter(self, leases: Leases) -> Porter:
        return Porter(leases, self._convert)
