"""What every output has, and the one for batches that stay in their slots."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.outputs.leases import Leases
from stoker.outputs.unwrapping import hold, unwrap
from stoker.receiver.messages import Delivery
from stoker_protocol.arrays import Array


class Batching(NamedTuple):
    """What an output may need to know of its loader."""

    size: int | None  # None without batches, or where a batch sampler makes them
    drop_last: bool
    collate: str | Callable[[Any], Any]
    shard: tuple[int, int] | None


class Converter:
    """Hands one feed's batches to the user."""

    looks_ahead = False

    def __init__(self, leases: Leases, convert: Callable[[Any], Any] | None = None) -> None:
        self._leases = leases
        self._convert = convert
        self._unpack_seconds = 0.0

    def take(self, delivery: Delivery) -> Any:
        batch = self._unwrap(delivery, hold(delivery, self._leases))
        return self._convert(batch) if self._convert else batch

    def look_ahead(self, delivery: Delivery | None) -> None:
        """Begins on the delivery that comes next, if that is here. It may be discarded instead of taken."""

    def pop_unpack_seconds(self) -> float:
        """The time spent unpickling since the last call."""
        seconds, self._unpack_seconds = self._unpack_seconds, 0.0
        return seconds

    def close(self) -> None:
        """Call it before the ring is closed."""

    def _unwrap(self, delivery: Delivery, memories: list[Array]) -> Any:
        started = time.perf_counter()
        batch = unwrap(delivery, memories)
        self._unpack_seconds += time.perf_counter() - started
        return batch


class Output:
    """One loader's `to` and `device`. As it stands, it gives NumPy arrays."""

    def __init__(self, convert: Callable[[Any], Any] | None = None) -> None:
        self._convert = convert

    def ranks(self) -> tuple[int, int] | None:
        """The rank and world size, where the framework knows them better than the environment does."""
        return None

    def check(self, batching: Batching, samples: int | None) -> None:
        """Called once the snapshot has been taken, with the samples in a pass if that is known."""

    def converter(self, leases: Leases) -> Converter:
        return Converter(leases, self._convert)
