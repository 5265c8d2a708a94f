"""What a loader has handed out, and how long it took."""

import logging
import time
from dataclasses import dataclass, field

from stoker.logs import log

_STARVED_SECONDS = 1.0


@dataclass
class Tally:
    born: float = field(default_factory=time.monotonic)
    batches: int = 0
    samples: int = 0
    bytes: int = 0
    skipped: int = 0
    replaced: int = 0
    repeated: int = 0
    first_batch_seconds: float | None = None
    # Of the feeds that refresh() has replaced:
    earlier_wait_seconds: float = 0.0
    earlier_restarts: int = 0
    _wait_before_first: float = 0.0
    _advised: bool = False

    def first_batch(self, waited: float) -> None:
        self.first_batch_seconds = time.monotonic() - self.born
        self._wait_before_first = waited

    def advise_on_one_stream(self, name: str, waited: float, workers: int) -> None:
        """Says once that a single stream holds the trainer up, while the other executors idle."""
        waited -= self._wait_before_first
        if self._advised or waited < _STARVED_SECONDS:
            return
        share = waited / (time.monotonic() - self.born - (self.first_batch_seconds or 0))
        if share > 0.5:
            self._advised = True
            log(
                logging.WARNING,
                name,
                f"the trainer waits {share:.0%} of the time for an iterable, which runs on 1 of {workers} "
                "executors. stoker.Map(keys, fn) or stoker.Streams would use them all",
            )
