"""Where a planner stands in one source, what it finds ahead of that, and how far ahead it asks."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from stoker.receiver.messages import SourcePlace
from stoker.receiver.pipelines.read_ahead import Asked
from stoker.receiver.pipelines.resuming import Stamp
from stoker.receiver.pipelines.rounds import Round, Rounds
from stoker_protocol.arguments import show
from stoker_protocol.messages.tasks import Fault

_MOST_UNMADE = 4096  # windows
_MOST_SPARE_ROUNDS = 1024
_PLENTY = 1 << 40  # the items that a window is taken to have, until one has been made
_BARREN_RECORDS = 50_000


@dataclass
class Passing:
    """What a planner has come past since its last batch."""

    counts: dict[str, Counter[str]] = field(default_factory=dict)  # by source
    forgiven: list[Fault] = field(default_factory=list)
    left: list[Asked] = field(default_factory=list)  # windows that no later batch needs


class Halt(Exception):
    """The order cannot go on."""

    def __init__(self, fault: Fault | None = None, misfit: str = "") -> None:
        self.fault, self.misfit = fault, misfit


class SourceCursor:
    """It stays in a round until an item of a later one is taken, so that its place needs no later counts.

    In a mix, a source is `endless`. A lone one stops at the end of each lap, until `end_lap`.
    """

    def __init__(
        self, rounds: Rounds, place: SourcePlace, stamp: Stamp, *, endless: bool, resumed: bool
    ) -> None:
        self.rounds = rounds
        self.warnings: list[str] = []
        self.spare_windows = 0  # to ask for, beyond those that are needed
        self.step_items = math.inf  # what all ranks take from it in a step
        self.waits = 0  # batches that have had to wait for it
        self._awaited = False
        self._name, self._offset, self._stamp, self._endless = place.name, place.offset, stamp, endless
        self._unchecked = place if resumed else None
        self._barren = 0  # records since the last item
        self._warned_ahead = self._warned_of_shuffle = False
        self._lap_gave = bool(place.offset or place.round)

    @property
    def lap(self) -> int:
        return self.rounds.rounds[0].start.lap

    def place(self) -> SourcePlace:
        """After `advance`."""
        current, stamp = self.rounds.rounds[0], self._stamp
        compared = {"outline": stamp.outline, "files": stamp.files, "times": stamp.times}
        return replace(
            current.start, offset=self._offset, items=current.size, digest=current.digest, **compared
        )

    def available(self, wanted: int, needed: int, passing: Passing) -> int | None:
        """How many of the next `wanted` items its lap has, or None until that is known.

        It raises Halt for a window that has failed, if the first `needed` reach it, and else takes it to have
        all.
        """
        while True:
            self._pass_spent_rounds(passing)
            found = -self._offset
            for current in self.rounds.rounds:
                if current.size is None:
                    break
                found += current.size
                if found >= wanted or (current.last and not self._endless):
                    return min(found, wanted)
            if current.fault and found < needed:
                raise Halt(current.fault)
            if current.fault:
                return wanted
            if not self.ask_for(wanted):
                self._awaited = True
                self._warn_if_barren_ahead()
                return None

    def ask_for(self, items: int) -> bool:
        """For windows enough, by those so far, for so many items and the spare. Whether it has added any."""
        rounds, seen, grown = self.rounds, self.rounds.ahead.seen, False
        while True:
            mean = max(1.0, seen.items / seen.windows) if seen.windows else _PLENTY
            current = rounds.rounds[-1]
            lacking = self._offset + items - rounds.items - rounds.unmade * mean
            closed = rounds.items - current.items + (rounds.unmade - current.unmade) * mean
            needed = closed < self._offset + items
            wanted = math.ceil(lacking / mean + (self.spare_windows if seen.windows else 0))
            if not needed and (wanted <= 0 or len(rounds.rounds) >= _MOST_SPARE_ROUNDS):
                return grown
            # Windows that give next to nothing must not be asked for by the thousand.
            most = min(_MOST_UNMADE, 2 * (rounds.width + (seen.windows if seen.items else 0)))
            if rounds.unmade >= most and not current.windows:
                return grown
            least = rounds.width - len(current.windows) if needed else 1
            if not rounds.grow(max(least, min(wanted, most - rounds.unmade)), mean / self.step_items):
                return grown
            grown = True
            if current.size == 0:
                return grown

    def picks(self, first: int, count: int) -> list[tuple[Asked, int]]:
        """The items from the `first` next on, which must be available."""
        picks: list[tuple[Asked, int]] = []
        first += self._offset
        for current in self.rounds.rounds:
            if len(picks) == count:
                break
            assert current.size is not None
            picks += [
                self.rounds.pick(current, item)
                for item in range(first, min(current.size, first + count - len(picks)))
            ]
            first = max(0, first - current.size)
        return picks

    def advance(self, count: int, passing: Passing) -> None:
        self._offset += count
        while (size := self._enter(passing).size or 0) < self._offset:
            self._offset -= size
            self._leave(passing)
        self._barren, self._lap_gave = 0, True
        self.waits, self._awaited = self.waits + self._awaited, False

    def end_lap(self, passing: Passing) -> None:
        while not self._leave(passing).last:
            pass
        self._offset = 0

    def _pass_spent_rounds(self, passing: Passing) -> None:
        while (current := self.rounds.rounds[0]).size is not None:
            self._check(current)
            if self._offset < current.size or (current.last and not self._endless):
                return
            self._offset, gave = 0, self._lap_gave
            self._leave(passing)
            if current.last and not gave:
                raise Halt(
                    Fault(
                        "gives no item in a whole pass. Is it empty, or does a filter pass nothing?",
                        origin=f"the source {show(self._name)}",
                    )
                )

    def _check(self, current: Round) -> None:
        if place := self._unchecked:
            if misfit := self._stamp.misfit_of_round(place, current):
                raise Halt(misfit=misfit)
            self.warnings += filter(None, [self._stamp.doubt(place, current)])
            self._unchecked, self._offset = None, min(self._offset, current.size or 0)

    def _enter(self, passing: Passing) -> Round:
        current = self.rounds.rounds[0]
        if not current.entered:
            current.entered = True
            self._warn_if_hardly_shuffled(current)
            for each in current.windows:
                assert each.made
                passing.counts.setdefault(self._name, Counter()).update(each.made.counts)
                passing.forgiven += each.forgiven
        return current

    def _leave(self, passing: Passing) -> Round:
        current = self._enter(passing)
        self.rounds.leave()
        passing.left += current.windows
        self._barren = 0 if current.size else self._barren + current.records
        self._lap_gave |= bool(current.size)
        if self._barren >= _BARREN_RECORDS or (current.last and self._barren and not self._lap_gave):
            self._warn_of_no_item(in_a_row=self._barren >= _BARREN_RECORDS)
            self._barren = 0
        if current.last:
            self._lap_gave = False
        return current

    def _warn_if_barren_ahead(self) -> None:
        """Behind a round that has some items left, though too few."""
        made = (
            [each for each in self.rounds.rounds if each.size is not None] if not self._warned_ahead else []
        )
        empty = itertools.takewhile(lambda each: not each.size, reversed(made))
        if sum([each.records for each in empty]) >= _BARREN_RECORDS:
            self._warned_ahead = True
            self._warn_of_no_item(in_a_row=True)

    def _warn_of_no_item(self, *, in_a_row: bool) -> None:
        what = f"{_BARREN_RECORDS:,} records in a row" if in_a_row else "all its records"
        self.warnings.append(
            f"the steps of the source {show(self._name)} have given no item for {what}. "
            "Does a filter pass nothing?"
        )

    def _warn_if_hardly_shuffled(self, current: Round) -> None:
        if current.start.round or current.last or self._warned_of_shuffle:
            return
        places = len({(each.window.block.file.path, each.window.block.start) for each in current.windows})
        if 2 * places < self.rounds.width:
            self._warned_of_shuffle = True
            self.warnings.append(
                f"the source {show(self._name)} can be read at only {places} place{'s' * (places > 1)} at "
                f"once, so each pass goes through it nearly in order, and shuffles {current.records:,} "
                "records at a time. Save it as more files or row groups, or start the pipeline from an "
                "indexed source"
            )
