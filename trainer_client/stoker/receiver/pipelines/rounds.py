"""One source's order: its windows, round after round and lap after lap. It is frozen.

A few blocks are open at once, as lanes. They give a window each in turn, and one that has ended makes way for
the next block. So many windows make a round, whose items are shuffled together. Without a shuffle there is
one lane, and a round is one window.

Where a block's next window starts is known only once the one before it has been read. So the order is found
step by step, by chores, and none of it depends on when those end.
"""

import bisect
import itertools
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from stoker.receiver.messages import SourcePlace
from stoker.receiver.pipelines.chores import Chores
from stoker_protocol.determinism.blocks import Blocks, round_order
from stoker_protocol.determinism.seeds import derive
from stoker_protocol.messages.orders import Recipe
from stoker_protocol.messages.tasks import Done, Fault
from stoker_protocol.messages.windows import Locator, SourceShape, Summary, Verb, Window

_SMALL_BLOCKS_AHEAD = 8


@dataclass(eq=False, slots=True)
class Asked:
    """A window that workers have been asked for."""

    window: Window
    home: str
    read: Summary | None = None
    made: Summary | None = None
    forgiven: list[Fault] = field(default_factory=list)
    fault: Fault | None = None


@dataclass(eq=False)
class Round:
    start: SourcePlace
    windows: list[Asked] = field(default_factory=list)
    closed: bool = False
    last: bool = False  # of its lap
    entered: bool = False  # its counts and its forgiven records have been passed on
    size: int | None = None  # once all its windows have been made
    firsts: list[int] = field(default_factory=list)  # each window's first item
    order: list[int] | None = None

    @property
    def fault(self) -> Fault | None:
        """The first, once no earlier one can come."""
        return next((each.fault for each in self.windows if not each.made), None)

    @property
    def digest(self) -> int:
        return derive("round", *[each.made.digest for each in self.windows if each.made]) >> 11


class Rounds:
    """`changed` is called when a chore has ended. The first round is the one that the source stands in."""

    def __init__(
        self,
        shape: SourceShape,
        blocks: Blocks,
        recipe: Recipe,
        seed: int,
        place: SourcePlace,
        chores: Chores,
        changed: Callable[[], None],
    ) -> None:
        self.rounds = deque([Round(replace(place, offset=0), entered=bool(place.offset))])
        self.seen: Counter[str] = Counter()  # in all that has been made: windows, their items and their bytes
        self.unmade = 0  # windows
        self._shape, self._blocks, self._recipe, self._seed = shape, blocks, recipe, seed
        self._chores, self._changed = chores, changed
        self.width = (
            shape.per_round if recipe.shuffle and (shape.has_window_steps or not shape.indexed) else 1
        )
        self._lap, self._next_block = place.lap, place.next_block
        self._lanes = deque(place.lanes)
        self._reads: dict[
            tuple[int, int, Locator], Asked
        ] = {}  # not yet in a round: by lap, turn and locator
        self._small_blocks = False
        self._halted = False

    def grow(self) -> bool:
        """Adds a window to the last round. False if that has to wait for a read."""
        lanes, current = self._lanes, self.rounds[-1]
        if self._halted:
            return False
        while len(lanes) < self.width and self._next_block < len(self._blocks):
            lanes.append((self._next_block, ()))
            self._next_block += 1
        if lanes and not self._take_turn(current):
            return False
        current.last = not lanes and self._next_block >= len(self._blocks)
        if current.last or len(current.windows) == self.width:
            self._close(current)
        return True

    def pick(self, current: Round, item: int) -> tuple[Asked, int]:
        """A round's item, as one of a window's."""
        if (
            self._recipe.shuffle and current.windows[0].window.key
        ):  # else the source's own shuffle is a full one
            if current.order is None:
                start = current.start
                current.order = round_order(current.firsts[-1], self._seed, start.lap, start.round)
            item = current.order[item]
        number = bisect.bisect(current.firsts, item) - 1
        return current.windows[number], item - current.firsts[number]

    def held(self) -> list[Asked]:
        return [*self._reads.values(), *(each for current in self.rounds for each in current.windows)]

    def _take_turn(self, current: Round) -> bool:
        lanes = self._lanes
        turn, at = lanes[0]
        asked = self._read(turn, at)
        if not asked.read and not asked.fault:
            more = range(
                self._next_block,
                min(len(self._blocks), self._next_block + _SMALL_BLOCKS_AHEAD * self._small_blocks),
            )
            for lane in (*lanes, *((each, ()) for each in more)):
                self._read(*lane)
            return False
        del self._reads[self._lap, turn, at]
        if not asked.read:
            current.windows.append(asked)
            current.closed = self._halted = True
            return False
        lanes.popleft()
        if asked.read.following is not None:
            lanes.append((turn, asked.read.following))
        self._small_blocks = self.width == 1 and not at and asked.read.following is None
        if not asked.read.records:
            self._chores.release(asked.window, asked.home)
            return True
        current.windows.append(asked)
        self.unmade += 1
        if self._shape.has_window_steps:
            self._chores.ask(
                Verb.MAKE, asked.window, asked.home, lambda done: self._made(current, asked, done), asked.read
            )
        else:
            self._made(current, asked, Done(0, finding=asked.read))
        return True

    def _read(self, turn: int, at: Locator) -> Asked:
        if asked := self._reads.get((self._lap, turn, at)):
            return asked
        window = self._blocks.window(self._recipe, self._seed, self._lap, turn, at)
        new = self._reads[self._lap, turn, at] = Asked(window, self._chores.home_of(window))
        self._chores.hold(window, new.home)

        def ended(done: Done) -> None:
            new.fault, new.read = done.fault, done.finding if isinstance(done.finding, Summary) else None
            self._changed()

        if self._shape.indexed:
            records = window.block.stop - window.block.start
            new.read = Summary(records, None, 0, records, 0)
        else:
            self._chores.ask(Verb.READ, window, new.home, ended)
        return new

    def _made(self, current: Round, asked: Asked, done: Done) -> None:
        self.unmade -= 1
        if isinstance(done.finding, Summary):
            asked.made, asked.forgiven = done.finding, done.forgiven
            self.seen.update(windows=1, items=asked.made.items, bytes=asked.made.size)
            _size_up(current)
        else:
            asked.fault, self._halted = done.fault, True
        self._changed()

    def _close(self, current: Round) -> None:
        current.closed = True
        _size_up(current)
        number = current.start.round + 1
        if current.last:
            self._lap, self._next_block, number = self._lap + 1, 0, 0
        start = SourcePlace(current.start.name, self._lap, number, 0, self._next_block, tuple(self._lanes))
        self.rounds.append(Round(start))


def _size_up(current: Round) -> None:
    sizes = [each.made.items for each in current.windows if each.made]
    if current.closed and len(sizes) == len(current.windows):
        current.firsts = list(itertools.accumulate(sizes, initial=0))
        current.size = current.firsts[-1]
