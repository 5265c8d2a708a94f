"""What a loader has handed out, and how long it took."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import astuple

from stoker.logs import log
from stoker.outputs.leases import Leases
from stoker.receiver.gauges import Gauge, waited_seconds
from stoker.receiver.scheduling.batch import add_tallies
from stoker.reporting.bottleneck import CAUSES, READING_SECONDS, Bottleneck, Reading, Verdict
from stoker_protocol.messages.tasks import Reuse
from stoker_protocol.messages.windows import Tallies
from stoker_protocol.system import machine
from stoker_protocol.system.compiled_loops import HOW_TO_COMPILE

_STARVED_SECONDS = 1.0
# The Python loops are worth a warning after so many small samples, and with this share of the time waited.
_SLOWED_SAMPLES = 4096
_SLOWED_WAIT = 0.1


@dataclass
class Counters:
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
    key_seconds: float = 0.0
    unpack_seconds: float = 0.0
    local_executors: int | None = None  # None with a cluster
    cure: str | None = None  # for waiting on the workers, if it has a better one than the usual
    tallies: Tallies | None = None
    _reuse: Reuse = field(default_factory=Reuse)
    _earlier: Counter[int] = field(default_factory=Counter)  # the gauges of feeds that refresh() has replaced
    _bottleneck: Bottleneck = field(default_factory=Bottleneck)
    _last_batch_at: float = 0.0
    _idle: float = 0.0  # seconds between epochs, for which the clock of readings stands still
    _batches_before_epoch: int = 0
    _reading_due: float = 0.0
    _wait_before_first: float = 0.0
    _advised: bool = False
    _warned: set[str] = field(default_factory=set)

    def follow(self, leases: Leases) -> None:
        self._earlier.update({gauge: self.leases.gauges[gauge] for gauge in Gauge})
        self.leases = leases

    def go_on_from(self, earlier: "Counters") -> None:
        """For a loader that has given no batch yet, and stands in for an earlier one."""
        self._earlier.update({gauge: earlier.total(gauge) for gauge in Gauge})
        for count in "batches", "samples", "bytes", "key_seconds", "unpack_seconds":
            setattr(self, count, getattr(earlier, count))
        self._bottleneck.told, self._advised = earlier._bottleneck.told, earlier._advised
        self._warned = earlier._warned

    def counts(self) -> tuple[int, ...]:
        return self.batches, self.samples, self.bytes, self.skipped, self.replaced, self.repeated

    def put_back(self, counts: tuple[int, ...]) -> None:
        self.batches, self.samples, self.bytes, self.skipped, self.replaced, self.repeated = counts

    def total(self, gauge: Gauge) -> int:
        return self._earlier[gauge] + self.leases.gauges[gauge]

    def reading(self) -> Reading:
        """As of the last batch, unless the trainer is waiting: an idle loader keeps its verdict."""
        gauges = self.leases.gauges
        return Reading(
            (time.monotonic() if gauges[Gauge.WAITING_SINCE] else self._last_batch_at) - self._idle,
            self._earlier[Gauge.WAITED] / 1e9 + waited_seconds(gauges),
            self.total(Gauge.WAITED_FOR_NETWORK) / 1e9,
            self.total(Gauge.WAITED_FOR_DEVICE) / 1e9,
            self.batches,
            self.total(Gauge.LATE_COPIES),
            self.key_seconds,
            self.unpack_seconds,
        )

    def verdict(self) -> Verdict:
        return self._bottleneck.verdict(self.reading())

    def begin_epoch(self) -> None:
        """A validation loader idles for most of a run. An epoch of one batch has no other time to go by."""
        if self.batches - self._batches_before_epoch > 1:
            now = time.monotonic()
            self._idle, self._last_batch_at = self._idle + now - self._last_batch_at, now
        self._batches_before_epoch = self.batches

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
            cause, cure = CAUSES[starved.limit]
            if starved.limit == "workers" and (limit := self._core_limit()):
                cure = f"{limit}, use a cluster, or find what makes samples slow with `stoker profile`"
            cure = self.cure if starved.limit == "workers" and self.cure else cure
            text = f"the trainer waits {starved.wait_share:.0%} of the time for {cause}: {cure}"
            log(logging.WARNING, self.name, text)
        self._advise_on_python_loops(reading)

    def end_epoch(self) -> None:
        self._advise_on_python_loops(self.reading())

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log(logging.WARNING, self.name, text)

    def tally(self, tallies: Tallies) -> None:
        self.tallies = add_tallies(self.tallies, tallies)

    def count_reuse(self, reuse: Reuse) -> None:
        self._reuse = Reuse.sum([self._reuse, reuse])

    def reuse(self) -> dict[str, float | None]:
        """As keys of `stats()`."""
        hits, misses, shared, unshared = astuple(self._reuse)
        return {
            "cache_hits": hits,
            "cache_misses": misses,
            "cache_hit_rate": hits / (hits + misses) if hits + misses else None,
            "share_hits": shared,
            "share_misses": unshared,
            "share_hit_rate": shared / (shared + unshared) if shared + unshared else None,
        }

    def _core_limit(self) -> str | None:
        """If more executors would find no core."""
        return machine.core_limit() if (self.local_executors or 0) >= machine.core_share() else None

    def _since_first_batch(self, reading: Reading) -> tuple[float, float]:
        """The seconds waited, and their share of the time."""
        waited = reading.waited - self._wait_before_first
        seconds = reading.time + self._idle - self.born - (self.first_batch_seconds or 0)
        return waited, waited / seconds if seconds > 0 else 0.0

    def _advise_on_python_loops(self, reading: Reading) -> None:
        slowed = self.total(Gauge.SLOWED_SAMPLES)
        if slowed >= _SLOWED_SAMPLES and self._since_first_batch(reading)[1] > _SLOWED_WAIT:
            self.warn_once(
                "its samples are so small that copying them counts, and its executors do that in Python, "
                f"since Stoker's loops are not compiled where they run. {HOW_TO_COMPILE}"
            )

    def _advise_on_one_stream(self, reading: Reading, workers: int) -> None:
        waited, share = self._since_first_batch(reading)
        if waited >= _STARVED_SECONDS and share > 0.5:
            self._advised = True
            log(
                logging.WARNING,
                self.name,
                f"the trainer waits {share:.0%} of the time for an iterable, which runs on 1 of {workers} "
                "executors. stoker.Map(keys, fn) or stoker.Streams would use them all",
            )
