"""Where a DataLoader stands: which of its iterators its state follows, and how the next one begins."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from stoker.torch.state import Place


class _Iterator(Protocol):
    place: Place


@dataclass
class Bookmark:
    place: Place = field(default_factory=Place)  # of the last epoch that gave a batch, or from a state
    restored: dict[str, Any] | None = None  # the state's generators, until a batch has been taken
    skip: int = 0  # batches, at the start of the next epoch
    seed_and_age: Callable[[], tuple[int, int]] | None = None  # in place of torch's draw
    on_load: Callable[[int], None] | None = None  # tells a framework the epoch that comes next
    _followed: weakref.ref[_Iterator] | None = None

    @property
    def resumes_midway(self) -> bool:
        return self.restored is not None and self.place.base_seed is not None and not self.place.over

    def next_epoch(self) -> int:
        return self.place.epoch + (self.place.base_seed is not None and not self.resumes_midway)

    def load(self, place: Place, restored: dict[str, Any]) -> None:
        self.place, self.restored = place, restored
        if self.on_load:
            self.on_load(self.next_epoch())

    def begin(self, epoch: _Iterator) -> weakref.ref[_Iterator] | None:
        """At an iterator's first batch. Returns the one that it displaces."""
        displaced, self.restored, self.skip = self._followed, None, 0
        self.place, self._followed = epoch.place, weakref.ref(epoch)
        return displaced

    def follow(self, epoch: _Iterator) -> None:
        """At each later batch. A state that has been loaded meanwhile stands."""
        if self.restored is None and not epoch.place.over:
            self.place, self._followed = epoch.place, weakref.ref(epoch)

    def give_back(self, dropped: Place, displaced: Place) -> None:
        """After a peek, as by `next(iter(loader))` in a callback, the state is the running loop's again."""
        if self.place is dropped and dropped.count == 1 and not displaced.over:
            self.place = displaced
