"""The worker's log: one JSON object a line, so that users' text stays text.

The events are listening, ready, trainer_connected, ucx_linked, trainer_left, refused, job_started, job_ready,
job_output, job_failed, job_evicted, package_stored, unkept_bounds, internal_error, draining and stopped.
"""

import contextlib
import datetime
import json
import sys
import time
from collections import Counter

REFUSAL_REASONS = ("auth", "mismatch", "malformed")

# Since the worker started:
logged: Counter[str] = Counter()  # by event
refusals: Counter[str] = Counter()  # by reason, logged or not


def log(event: str, level: str = "info", **fields: object) -> None:
    logged[event] += 1
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    with contextlib.suppress(OSError):
        sys.stderr.write(json.dumps({"time": now, "level": level, "event": event, **fields}) + "\n")
        sys.stderr.flush()


class Allowance:
    """Lets `burst` things through at once and `rate` a second after that, and counts the rest."""

    def __init__(self, rate: float, burst: float) -> None:
        self._rate = rate
        self._burst = self._left = burst
        self._at = time.monotonic()
        self._refused = 0

    def take(self) -> bool:
        now = time.monotonic()
        self._left, self._at = min(self._burst, self._left + (now - self._at) * self._rate), now
        if self._left < 1:
            self._refused += 1
            return False
        self._left -= 1
        return True

    def refused(self) -> int:
        """Since the last call."""
        count, self._refused = self._refused, 0
        return count


_refusal_lines = Allowance(rate=0.2, burst=5)


def log_refusal(reason: str, text: str) -> None:
    """Strangers must not be able to fill the log."""
    refusals[reason] += 1
    if _refusal_lines.take():
        log("refused", "warning", reason=text, unlogged=_refusal_lines.refused())
