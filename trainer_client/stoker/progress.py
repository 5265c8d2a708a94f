"""Where the user stands, and where the next `iter()` starts. No I/O."""

import math
from collections.abc import Callable
from typing import NamedTuple

from stoker.receiver.messages import Cursor


class Place(NamedTuple):
    """Just behind the last batch that the user took."""

    epoch: int = 0
    step: int = 0  # batches into the epoch
    over: bool = False  # the epoch has no more
    cursor: Cursor = Cursor()
    errors: int = 0  # samples skipped or replaced in the cursor's lap


class Progress:
    """`cursor_at(n)` is where the nth batch of all starts, or None if the source's length is unknown."""

    def __init__(self, steps: float | None, cursor_at: Callable[[int], Cursor | None]) -> None:
        self.place = Place()
        self.used = False  # the epoch at `place` has been iterated, so the next iter() moves on
        self._steps = steps
        self._cursor_at = cursor_at
        self._restored = False
        self._chosen: int | None = None  # by set_epoch
        self._chosen_at: Place | None = None

    @property
    def epoch(self) -> int:
        if self._chosen is not None and self._chosen_at is self.place:
            return self._chosen
        return self.place.epoch + (self._restored and self.used)

    def to_save(self) -> Place:
        return self.upcoming() if self._chosen is not None and self._chosen_at is self.place else self.place

    def restore(self, place: Place) -> None:
        self.place, self.used, self._restored, self._chosen = place, place.over, True, None

    def set_epoch(self, epoch: int) -> None:
        if epoch == self.place.epoch and (self._restored or not self.used):
            self._chosen, self.used = None, False
        else:
            self._chosen, self._chosen_at = epoch, self.place

    def upcoming(self) -> Place:
        """Where the next iter() starts."""
        place, steps = self.place, self._steps
        if self._chosen is None and not self.used:
            return place
        epoch = place.epoch + 1 if self._chosen is None else self._chosen
        if steps is None:
            return Place(epoch, cursor=Cursor(epoch))
        going_on = Place(epoch, cursor=place.cursor, errors=place.errors)
        follows = epoch == place.epoch + 1
        if self._chosen is None or (follows and place.over):
            return going_on
        if math.isfinite(steps) and (cursor := self._cursor_at(epoch * int(steps))):
            return Place(epoch, cursor=cursor)
        return going_on if follows and place.step else Place(epoch, cursor=Cursor(epoch))

    def begin(self) -> None:
        self.place, self.used, self._restored, self._chosen = self.upcoming(), False, False, None

    def past(self, after: Cursor, *, batches: int, errors: int = 0) -> Place:
        """The place behind one more delivery, which holds a batch or not."""
        place = self.place
        step = place.step + batches
        same_lap = after.lap == place.cursor.lap
        over = not same_lap if self._steps is None else step >= self._steps
        return Place(place.epoch, step, over, after, place.errors + errors if same_lap else 0)
