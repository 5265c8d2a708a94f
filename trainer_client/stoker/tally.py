"""What a loader has handed out, and how long it took."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field

from stoker.bottleneck import READING_SECONDS, Bottleneck, Reading, Verdict
from stoker.leases import Leases
from stoker.logs import log
from stoker.receiver.messages import Gauge, waited_seconds

_STARVED_SECONDS = 1.0
_CURES = {
    "workers": "the workers. Add executors or pods, or run `stoker profile` to see where samples' time goes",
    "network": "the network. Send fewer bytes, such as uint8 that you normalise on the GPU",
    "device": "copies to the device. Send fewer bytes, such as uint8 that you normalise on the GPU",
}


@dataclass
class Tally:
    name: str
    leases: Leases  # of the present feed, for its gauges
    born: float
    batches: int = 0
    samples: int = 0
    bytes: int = 0
    skipped: int = 0
    replaced: int = 0
    repeated: int = 0
    first_batch_seconds: float | None = None
    _earlier: Counter[int] = field(default_factory=Counter)  # the gauges of feeds that refresh() has replaced
    _bottleneck: Bottleneck = field(default_factory=Bottleneck)
    _last_batch_at: float = 0.0
    _reading_due: float = 0.0
    _wait_before_first: float = 0.0
    _advised: bool = False

    def follow(self, leases: Leases) -> None:
        self._earlier.update({gauge: self.leases.gauges[gauge] for gauge in Gauge})
        self.leases = leases

    def total(self, gauge: Gauge) -> int:
        return self._earlier[gauge] + self.leases.gauges[gauge]

    def reading(self) -> Reading:
        """As of the last batch, unless the trainer is waiting: an idle loader keeps its verdict."""
        gauges = self.leases.gauges
        return Reading(
            time.monotonic() if gauges[Gauge.WAITING_SINCE] else self._last_batch_at,
            self._earlier[Gauge.WAITED] / 1e9 + waited_seconds(gauges),
            self.total(Gauge.WAITED_FOR_NETWORK) / 1e9,
            self.total(Gauge.WAITED_FOR_DEVICE) / 1e9,
            self.batches,
            self.total(Gauge.LATE_COPIES),
        )

    def verdict(self) -> Verdict:
        return self._bottleneck.verdict(self.reading())

    def count_batch(self, idle_workers: int) -> None:
        """`idle_workers` are the executors that a source of one stream cannot use."""
        self.batches += 1
        now = self._last_batch_at = time.monotonic()
        if now < self._reading_due:
            return
        self._reading_due = now + READING_SECONDS
        reading = self.reading()
        if self.first_batch_seconds is None:
            self.first_batch_seconds, self._wait_before_first = now - self.born, reading.waited
        elif idle_workers > 0 and not self._advised:
            self._advise_on_one_stream(reading, idle_workers + 1)
        if (starved := self._bottleneck.note(reading)) and starved.limit and not self._advised:
            text = f"the trainer waits {starved.wait_share:.0%} of the time for {_CURES[starved.limit]}"
            log(logging.WARNING, self.name, text)

    def _advise_on_one_stream(self, reading: Reading, workers: int) -> None:
        waited = reading.waited - self._wait_before_first
        share = waited / (reading.time - self.born - (self.first_batch_seconds or 0))
        if waited >= _STARVED_SECONDS and share > 0.5:
            self._advised = True
            log(
                logging.WARNING,
                self.name,
                f"the trainer waits {share:.0%} of the time for an iterable, which runs on 1 of {workers} "
                "executors. stoker.Map(keys, fn) or stoker.Streams would use them all",
            )
