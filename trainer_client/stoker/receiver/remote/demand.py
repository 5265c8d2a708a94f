"""What a trainer has had from its workers of late, and so whether it needs more of them or fewer. No I/O.

More workers help a starved trainer only if it gets a good part of those that it has. Where it gets little,
they are shared with many others or something else is the limit, and widening would only warm its job
everywhere.
"""

from typing import NamedTuple

STARVED_SECONDS = 2.0
# Longer, so that a pause for a checkpoint costs few workers.
FED_SECONDS = 30.0
# Shares of the executors' time. Once workers have four trainers each, 98% of a pool is in somebody's subset.
_WIDEN_ABOVE = 0.25
_NARROW_BELOW = 0.2  # of the workers that would stay
# Work is counted as tasks end, so a share means little over less time than this many of them take.
_TASKS = 8


class Use(NamedTuple):
    starved: bool  # at least half of the time
    executors: float  # busy for this trainer, on average
    lately: float  # the same, in the last quarter of that time

    def outgrows(self, executors: int) -> bool:
        return self.starved and min(self.executors, self.lately) >= _WIDEN_ABOVE * executors

    def fits(self, executors: int) -> bool:
        return self.executors < _NARROW_BELOW * executors


class Demand:
    """`worked` is the executors' seconds that the trainer has had in all."""

    def __init__(self, now: float) -> None:
        self._began, self._worked = now, 0.0
        self._looks = self._starved = 0
        self._late = now, 0.0  # as the period's last quarter began
        self._judged = now, 0.0

    def look(self, now: float, worked: float, *, starved: bool, task_seconds: float) -> Use | None:
        """Call it at even intervals. Now and then it sums up the time since it last did."""
        if starved and not self._starved:
            self._begin(now, worked)  # a long time of plenty must not hide this
        self._looks += 1
        self._starved += starved
        starved, seconds = 2 * self._starved >= self._looks, now - self._began
        period = max(STARVED_SECONDS if self._starved else FED_SECONDS, _TASKS * task_seconds)
        if seconds < period:
            if seconds <= 0.75 * period:
                self._late = now, worked
            return None
        since, before = self._late
        use = Use(starved, (worked - self._worked) / seconds, (worked - before) / (now - since))
        mixed = self._starved and not starved
        self._begin(now, worked)
        if mixed:  # a trainer that starves for a moment now and then is judged as a fed one
            since, before = self._judged
            if now - since < FED_SECONDS:
                return None
            use = Use(False, (worked - before) / (now - since), use.lately)
        self._judged = now, worked
        return use

    def _begin(self, now: float, worked: float) -> None:
        self._began, self._worked = now, worked
        self._late = now, worked
        self._looks = self._starved = 0
