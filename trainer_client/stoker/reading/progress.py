"""Where the user stands, and where the next `iter()` starts. A state machine with no I/O.

A loader is in one of four phases, which decide what the next `iter()` and a live iterator do:

    phase     reached by                             iter() starts       a live iterator
    BEGUN     iter()                                 at the same place   goes on
    READING   taking a batch                         at the next epoch   goes on
    MOVED     loading a state, or set_epoch()        at that place       begins anew, as iter() would
    FINISHED  loading a state from an epoch's end    at the next epoch   begins anew

An epoch that `set_epoch` has chosen takes the place of the one in that column. Loading a state while READING
ends the live iterator.
"""

import enum
import math
import weakref
from collections.abc import Callable
from typing import NamedTuple

from stoker.receiver.messages import Cursor
from stoker_protocol.errors import SampleError

Phase = enum.Enum("Phase", "BEGUN READING MOVED FINISHED")
BEGUN, READING, MOVED, FINISHED = Phase

# The phase after `set_epoch`: with the epoch that the loader stands in, and with any other.
_AFTER_SET_EPOCH = {
    BEGUN: (MOVED, MOVED),
    READING: (READING, READING),
    MOVED: (MOVED, MOVED),
    FINISHED: (MOVED, FINISHED),
}


class Place(NamedTuple):
    """Just behind the last batch that the user took."""

    epoch: int = 0
    step: int = 0  # batches into the epoch
    over: bool = False  # the epoch has no more
    cursor: Cursor = Cursor()
    errors: int = 0  # samples skipped or replaced in the cursor's lap


class Progress:
    """`cursor_at(n)` is where the nth batch of all starts, or None if the source's length is unknown.

    `sampled` says that a sampler gives the keys, and `supplied` that a sampler or a Map does.
    """

    def __init__(
        self, steps: float | None, cursor_at: Callable[[int], Cursor | None], *, sampled: bool, supplied: bool
    ) -> None:
        self._steps = steps
        self._cursor_at = cursor_at
        self._sampled = sampled
        self._supplied = supplied
        self.place = Place()
        self.before_last = self.place  # ahead of the last batch that was taken
        self.phase = BEGUN
        self._iterator: Callable[[], object] | None = None  # a weak reference to the live one
        self._chosen: tuple[int, Place] | None = None  # by set_epoch, and where the user stood then
        self._error: Place | SampleError | None = None  # the place behind a failed batch, or a stream's error
        self._redraw = False  # keys that were drawn before a state was loaded do not count
        self._prefetching = False

    # Questions.

    @property
    def epoch(self) -> int:
        if self._chosen and self._chosen[1] is self.place:
            return self._chosen[0]
        return self.place.epoch + (self.phase is FINISHED)

    @property
    def iterating(self) -> bool:
        """Whether an iterator may yet ask for more of the current epoch."""
        alive = self._iterator is not None and self._iterator() is not None
        return alive and self.phase in (BEGUN, READING) and not self.place.over

    @property
    def exhausted(self) -> bool:
        """Whether the live iterator has no more batches."""
        return (self._error if isinstance(self._error, Place) else self.place).over

    def is_live(self, iterator: object) -> bool:
        return self._iterator is not None and self._iterator() is iterator

    def to_save(self) -> Place:
        return self.upcoming() if self._chosen and self._chosen[1] is self.place else self.place

    def to_prefetch(self) -> Place | None:
        """Where to make batches ahead of the next iter(), if anywhere. A sampler may not run before that."""
        return self.upcoming() if self._prefetching and not (self._sampled or self.iterating) else None

    def upcoming(self) -> Place:
        """Where the next iter() starts."""
        place, steps = self.place, self._steps
        if self._chosen is None and self.phase in (BEGUN, MOVED):
            return place
        epoch = self._chosen[0] if self._chosen else place.epoch + 1
        if steps is None:
            return Place(epoch, cursor=Cursor(epoch))
        going_on = Place(epoch, cursor=place.cursor, errors=place.errors)
        follows = epoch == place.epoch + 1
        if self._chosen is None or (follows and place.over):
            return going_on
        if math.isfinite(steps) and (cursor := self._cursor_at(epoch * int(steps))):
            return Place(epoch, cursor=cursor)
        return going_on if follows and place.step else Place(epoch, cursor=Cursor(epoch))

    def batches_left(self, place: Place) -> float:
        """In that place's epoch, as far as `steps` says."""
        return (self._steps or math.inf) - place.step

    # Events.

    def prefetch(self) -> None:
        self._prefetching = True

    def begin(self, iterator: object) -> bool:
        """The iterator starts its epoch. True if what was made ahead for that place does not count."""
        place = self.upcoming()
        # The user may have changed a sampler's order, unless this epoch goes on in the middle of it.
        goes_on = self.phase is READING and place.cursor is self.place.cursor and place.cursor.position > 0
        anew = (self._sampled and not goes_on) or self._redraw or isinstance(self._error, SampleError)
        self.place, self.phase, self._chosen, self._error, self._redraw = place, BEGUN, None, None, False
        self._iterator, self._prefetching = weakref.ref(iterator), True
        return anew

    def set_epoch(self, epoch: int) -> None:
        same = epoch == self.place.epoch and self.phase is not READING
        self._chosen = None if same else (epoch, self.place)
        self.phase = _AFTER_SET_EPOCH[self.phase][0 if same else 1]

    def load(self, place: Place) -> None:
        if self._steps is not None and place.step >= self._steps:
            place = place._replace(over=True)
        self._iterator = None if self.phase is READING else self._iterator
        self._error = None if isinstance(self._error, Place) else self._error
        self.place, self.phase = place, FINISHED if place.over else MOVED
        self._chosen, self._redraw = None, self._supplied

    def go_on(self) -> None:
        """next() has been called. It passes a failed batch, or raises a stream's error again."""
        if isinstance(self._error, SampleError):
            raise self._error
        if self._error:
            self.place, self.phase, self._error = self._error, READING, None

    def took(self, after: Cursor, errors: int) -> None:
        self.before_last, self.place, self.phase = self.place, self._past(after, 1, errors), READING

    def passed(self, after: Cursor, errors: int) -> None:
        """A delivery held no batch."""
        self.place = self._past(after, 0, errors)

    def take_back(self, place: Place, phase: Phase) -> bool:
        """The batch behind that place did not reach the user. False if another thread has gone on."""
        if taken_back := self.place.step - place.step <= 1:
            self.place, self.phase = place, phase
        return taken_back

    def failed(self, after: Cursor, errors: int) -> None:
        """The state stays before the batch until next() is called again."""
        self._error = self._past(after, 1, errors)

    def stream_failed(self, error: SampleError) -> None:
        self._error = error

    def refreshed(self) -> None:
        self._error = None if isinstance(self._error, SampleError) else self._error

    def ended(self) -> None:
        """The live iterator has run out. An epoch without a batch is begun again."""
        self._iterator, self.phase = None, READING if self.place.step else self.phase

    def _past(self, after: Cursor, batches: int, errors: int) -> Place:
        place = self.place
        step = place.step + batches
        same_lap = after.lap == place.cursor.lap
        over = not same_lap if self._steps is None else step >= self._steps
        same_pass = same_lap and not (after.sources and after.turn != place.cursor.turn)  # a mix has one lap
        return Place(place.epoch, step, over, after, place.errors + errors if same_pass else 0)
