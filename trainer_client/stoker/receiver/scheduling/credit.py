"""How many tasks must be out for each executor, so that none waits for its next."""

from typing import NamedTuple

_AHEAD_SECONDS = 0.02  # for the receiver's own delays
_MOST_AHEAD = 32
_MOST_IN_TRANSIT = 256
_MARGIN = 1.25  # on the round trip
_NEGLIGIBLE_SHARE = 0.04  # of a task's time
_NOTICEABLE_SECONDS = 0.002


class Distance(NamedTuple):
    """How far away a feed's workers are."""

    round_trip: float = 0.0  # in seconds, to the farthest
    chains: bool = False  # all of them take chained reads

    def in_transit(self, seconds: float) -> float:
        """The tasks of so many seconds that an executor gets through in a round trip."""
        return min(_MARGIN * self.round_trip / (seconds + 1e-6), _MOST_IN_TRANSIT)

    def depth(self, seconds: float) -> int:
        return int(min(2 + _AHEAD_SECONDS / (seconds + 1e-6), _MOST_AHEAD) + self.in_transit(seconds))

    def matters(self, seconds: float) -> bool:
        return self.round_trip > _NEGLIGIBLE_SHARE * seconds

    def starves(self, seconds: float, depth: float) -> bool:
        """Whether an executor with so many tasks out is idle for over a quarter of its time, for that
        reason."""
        busy = max(depth, 1) * seconds / (seconds + self.round_trip + 1e-9)
        return self.round_trip > _NOTICEABLE_SECONDS and busy < 0.75
