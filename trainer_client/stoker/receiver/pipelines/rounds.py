"""One source's order: its windows, round after round and lap after lap. It is frozen.

A few blocks are open at once, as lanes. They give a window each in turn, and one that has ended makes way for
the next block. So many windows make a round, whose items are shuffled together. Without a shuffle there is
one lane, and a round is one window.

Where a block's next window starts is known only once the one before it has been read. So the order is found
step by step, by chores, and none of it depends on when those end.
"""

import bisect
import functools
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from stoker.receiver.messages import SourcePlace
from stoker.receiver.pipelines.chores import Chores
from stoker.receiver.pipelines.read_ahead import Asked, ReadAhead
from stoker_protocol.determinism.blocks import Blocks, round_order
from stoker_protocol.determinism.seeds import derive
from stoker_protocol.messages.orders import Recipe
from stoker_protocol.messages.tasks import Fault
from stoker_protocol.messages.windows import SourceShape


@dataclass(eq=False)
class Round:
    start: SourcePlace
    windows: list[Asked] = field(default_factory=list)
    closed: bool = False
    last: bool = False  # of its lap
    entered: bool = False  # its counts and its forgiven records have been passed on
    items: int = 0  # of the windows that have been made
    unmade: int = 0  # windows
    size: int | None = None  # once all its windows have been made
    firsts: list[int] = field(default_factory=list)  # each window's first item
    order: list[int] | None = None

    @property
    def fault(self) -> Fault | None:
        """The first, once no earlier one can come."""
        return next((each.fault for each in self.windows if not each.made), None)

    @property
    def records(self) -> int:
        return sum([each.read.records for each in self.windows if each.read])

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
        self.items = self.unmade = 0  # as a round has them, for all together
        self.width = (
            shape.per_round if recipe.shuffle and (shape.has_window_steps or not shape.indexed) else 1
        )
        self.ahead = ReadAhead(shape, blocks, recipe, seed, self.width, chores, changed)
        self._blocks, self._recipe, self._seed, self._chores = blocks, recipe, seed, chores
        self._lap, self._next_block = place.lap, place.next_block
        self._lanes = deque(place.lanes)
        self._halted = False

    def grow(self, wanted: int, pace: float) -> bool:
        """Adds a window to the last round. False if that has to wait for a read.

        It then asks for the `wanted` next, and takes each window to last for `pace` batches.
        """
        lanes, current = self._lanes, self.rounds[-1]
        if self._halted:
            return False
        while len(lanes) < self.width and self._next_block < len(self._blocks):
            lanes.append((self._next_block, ()))
            self._next_block += 1
        if lanes:
            if (asked := self.ahead.take(self._lap, *lanes[0])) is None:
                before = (len(self.rounds) - 1) * self.width + len(current.windows)
                self.ahead.cover(self._lap, lanes, self._next_block, wanted, before, pace)
            if (asked := asked or self.ahead.take(self._lap, *lanes[0])) is None:  # an index needs no read
                return False
            self._add(current, asked)
            if not asked.read:
                current.closed = True
                return True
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

    def leave(self) -> None:
        """The first round."""
        self.items -= self.rounds.popleft().items

    def held(self) -> list[Asked]:
        return [*self.ahead.held(), *(each for current in self.rounds for each in current.windows)]

    def _add(self, current: Round, asked: Asked) -> None:
        turn, _ = self._lanes.popleft()
        if asked.read and asked.read.following is not None:
            self._lanes.append((turn, asked.read.following))
        if asked.read and not asked.read.records:
            self._chores.release(asked.window, asked.home)
            return
        current.windows.append(asked)
        current.unmade += 1
        self.unmade += 1
        if asked.made or asked.fault:
            self._made(current, asked)
        else:
            asked.then = functools.partial(self._made, current)

    def _made(self, current: Round, asked: Asked) -> None:
        if asked.made is None:
            self._halted = True
            return
        current.items, current.unmade = current.items + asked.made.items, current.unmade - 1
        self.items, self.unmade = self.items + asked.made.items, self.unmade - 1
        _size_up(current)

    def _close(self, current: Round) -> None:
        current.closed = True
        _size_up(current)
        number = current.start.round + 1
        if current.last:
            self._lap, self._next_block, number = self._lap + 1, 0, 0
        start = SourcePlace(current.start.name, self._lap, number, 0, self._next_block, tuple(self._lanes))
        self.rounds.append(Round(start))


def _size_up(current: Round) -> None:
    if current.closed and not current.unmade:
        sizes = [each.made.items for each in current.windows if each.made]
        current.firsts = list(itertools.accumulate(sizes, initial=0))
        current.size = current.items
