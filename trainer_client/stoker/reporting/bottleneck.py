"""What has limited a loader over the last seconds, told from readings of its counters. No I/O."""

from collections import deque
from typing import NamedTuple

from stoker.receiver.gauges import SATURATED

WINDOW_SECONDS = 5.0
READING_SECONDS = 0.5
NEGLIGIBLE_WAIT = 0.05
# Work in the trainer's own thread is the limit from this share of the time on, and this much for a batch.
_OWN_SHARE = 0.1
_OWN_SECONDS = 0.001
_STARVED_SHARE = 0.25
_STARVED_SECONDS = 10.0


class Reading(NamedTuple):
    """Totals since the loader was made."""

    time: float
    waited: float  # seconds, with the next two
    for_network: float
    for_device: float
    batches: int
    late_copies: int  # begun a step ahead, and still not ended at their batch's turn
    # Seconds that next() has spent at work:
    on_keys: float = 0.0
    on_unpacking: float = 0.0


class Verdict(NamedTuple):
    limit: str | None = None
    wait_share: float | None = None


class Bottleneck:
    """Start-up is left out: the first reading is taken with the first batch."""

    def __init__(self) -> None:
        self._readings: deque[Reading] = deque(maxlen=round(WINDOW_SECONDS / READING_SECONDS))
        self._fed_at = 0.0
        self.told: set[str | None] = set()  # limits that have been logged

    def note(self, reading: Reading) -> Verdict | None:
        """A verdict, once for each limit, if the trainer has now starved for long."""
        verdict = self.verdict(reading)
        readings = self._readings
        readings.append(reading)
        while len(readings) > 2 and reading.time - readings[1].time > WINDOW_SECONDS:
            readings.popleft()
        if (verdict.wait_share or 0) < _STARVED_SHARE:
            self._fed_at = reading.time
        elif reading.time - self._fed_at >= _STARVED_SECONDS and verdict.limit not in self.told:
            self.told.add(verdict.limit)
            return verdict
        return None

    def verdict(self, now: Reading) -> Verdict:
        """Any thread may call it."""
        first = next(iter(self._readings.copy()), now)
        gained = Reading._make(b - a for a, b in zip(first, now, strict=True))
        seconds, waited, network, device, batches, late, keys, unpacking = gained
        if seconds <= 0:
            return Verdict()
        share = min(1.0, max(0.0, waited / seconds))
        own = max(keys, unpacking)
        if own > max(waited / 2, _OWN_SHARE * seconds, _OWN_SECONDS * batches):
            return Verdict("keys" if keys > unpacking else "unpacking", min(1.0, max(share, own / seconds)))
        if share < NEGLIGIBLE_WAIT:
            # The GPU may wait for a copy while next() does not.
            return Verdict("device" if late > batches / 2 else "trainer", share)
        if device > waited / 2:
            return Verdict("device", share)
        return Verdict("network" if network > SATURATED * (waited - device) else "workers", share)


class Cause(NamedTuple):
    what: str  # goes on "the trainer waits for"
    cure: str


CAUSES = {
    "workers": Cause("the workers", "add executors, or find what makes samples slow with `stoker profile`"),
    "network": Cause(
        "the network",
        "send fewer bytes (uint8, smaller crops), use a faster link, or leave `prefetch` unset on a long one",
    ),
    "device": Cause("copies to the device", "send fewer bytes, and convert them on the device"),
    "setup": Cause("set-up", "keep the job warm with `key` or --preload"),
    "keys": Cause(
        "its sampler or its Map's keys, which run in the trainer", "move that work into the source"
    ),
    "unpacking": Cause(
        "Python objects to be unpickled, which happens in the trainer", "return arrays instead"
    ),
}
