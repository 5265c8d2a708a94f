"""Asks for a source's windows ahead of their turn, in several blocks side by side. It decides no order.

A block's windows are read one after another, and all on one home. So a large pool is busy only if the blocks
that come later are begun too, as far as the lengths of earlier ones say that they will be needed.

Every rank must learn every window's count. A home tells those of a whole block in one answer, once they have
been made. So only the lowest rank works far ahead, and the others follow it cheaply.
"""

import functools
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from stoker.receiver.pipelines.chores import Chores
from stoker_protocol.determinism.blocks import Blocks
from stoker_protocol.messages.orders import Recipe
from stoker_protocol.messages.tasks import Done, Fault
from stoker_protocol.messages.windows import Known, Locator, SourceShape, Summary, Verb, Window

# A block's next read may wait for its executor to make a whole window, so one read must keep a worker busy.
_MOST_AT_ONCE = 8  # windows
_LAST_BATCH = 1 << 60


@dataclass(eq=False, slots=True)
class Asked:
    """A window that workers have been asked for."""

    window: Window
    home: str
    read: Summary | None = None
    made: Summary | None = None
    forgiven: list[Fault] = field(default_factory=list)
    fault: Fault | None = None
    then: "Callable[[Asked], None] | None" = None  # once it has been made, or has failed


@dataclass(slots=True)
class Seen:
    """In all the windows that have been made."""

    windows: int = 0
    items: int = 0
    bytes: int = 0


@dataclass(eq=False, slots=True)
class _OpenBlock:
    lap: int
    turn: int
    at: Locator | None  # of the next window to ask for, if there is one and that is known
    windows: deque[Asked] = field(default_factory=deque)  # not yet taken
    taken: int = 0
    ended: bool = False


class ReadAhead:
    """`width` is the number of lanes, and `changed` is called when a chore has ended."""

    def __init__(
        self,
        shape: SourceShape,
        blocks: Blocks,
        recipe: Recipe,
        seed: int,
        width: int,
        chores: Chores,
        changed: Callable[[], None],
    ) -> None:
        self.seen = Seen()
        self._shape, self._blocks, self._width = shape, blocks, width
        self._window = functools.partial(blocks.window, recipe, seed)
        self._chores, self._changed = chores, changed
        self._open: dict[int, _OpenBlock] = {}  # by turn, all of one lap
        self._untaken = 0
        self._ended_blocks = self._ended_windows = 0

    @property
    def block_windows(self) -> float:
        """How many a block usually has. It is infinite until one has ended."""
        return math.ceil(self._ended_windows / self._ended_blocks) if self._ended_blocks else math.inf

    def held(self) -> list[Asked]:
        return [asked for block in self._open.values() for asked in block.windows]

    def take(self, lap: int, turn: int, at: Locator) -> Asked | None:
        """A block's next window, once reading it has ended."""
        block = self._opened(lap, turn, at)
        if not block.windows or not (block.windows[0].read or block.windows[0].fault):
            return None
        block.taken, self._untaken = block.taken + 1, self._untaken - 1
        if block.ended and len(block.windows) == 1:
            del self._open[turn]
        return block.windows.popleft()

    def cover(
        self,
        lap: int,
        lanes: Iterable[tuple[int, Locator]],
        next_block: int,
        wanted: int,
        before: int,
        pace: float,
    ) -> None:
        """Reads on in each block that is likely to have one of the next `wanted` windows.

        They are needed after `before` others, and each window lasts for `pace` batches.
        """
        width, usual = self._width, self.block_windows
        later = ((turn, ()) for turn in range(next_block, len(self._blocks)))
        free: list[float] = list(range(width))  # a heap: when each lane can begin a block
        for turn, at in itertools.chain(lanes, later):
            start = heapq.heappop(free)
            misjudged = turn >= next_block and turn not in self._open and self._untaken >= 2 * wanted
            if start >= wanted or misjudged:
                return
            block = self._opened(lap, turn, at)
            if block.at is not None and (place := start + width * len(block.windows)) < wanted:
                due = itertools.count(self._chores.number + (before + place) * pace, width * pace)
                self._read(block, math.ceil((wanted - place) / width), due)
            known = block.taken + len(block.windows) + (block.at is not None)
            length = known if block.ended else usual if known <= usual else 2 * known
            heapq.heappush(free, start + width * (length - block.taken))

    def _opened(self, lap: int, turn: int, at: Locator) -> _OpenBlock:
        if turn not in self._open:
            self._open[turn] = _OpenBlock(lap, turn, at)
        return self._open[turn]

    def _read(self, block: _OpenBlock, wanted: int, due: Iterator[float]) -> None:
        """`due` gives the batch at which each of the block's next windows is likely to be needed."""
        assert block.at is not None
        window = self._window(block.lap, block.turn, block.at)
        asked = self._add(block, window, self._chores.home_of(window))
        if self._shape.indexed:
            records = window.block.stop - window.block.start
            self._was_read(block, asked, Summary(records, None, 0, records, 0))
            self._make(asked, next(due))
        else:
            more = min(wanted, _MOST_AT_ONCE) - 1 if self._shape.has_window_steps else 0
            ended = functools.partial(self._read_ended, block, asked, due)
            self._chores.ask(Verb.READ, window, asked.home, ended, more=more)

    def _add(self, block: _OpenBlock, window: Window, home: str) -> Asked:
        self._chores.hold(window, home)
        block.windows.append(Asked(window, home))
        block.at, self._untaken = None, self._untaken + 1
        return block.windows[-1]

    def _read_ended(self, block: _OpenBlock, asked: Asked, due: Iterator[float], done: Done) -> None:
        summaries = _summaries(done, asked.window.raw_key)
        asked.fault, asked.forgiven = done.fault, done.forgiven
        while summaries:
            window, needed_at = asked.window, next(due)
            made = summaries.pop(window.key, None)
            self._was_read(block, asked, made or summaries.pop(window.raw_key))
            if made:
                self._was_made(asked, made)
            else:
                self._make(asked, needed_at)
            if block.at is None or not summaries:
                break
            window = self._window(block.lap, block.turn, block.at)
            if window.key not in summaries and window.raw_key not in summaries:
                break
            asked = self._add(block, window, asked.home)
        self._changed()

    def _was_read(self, block: _OpenBlock, asked: Asked, read: Summary) -> None:
        asked.read, block.at, block.ended = read, read.following, read.following is None
        if block.ended:
            self._ended_blocks += 1
            self._ended_windows += block.taken + len(block.windows)

    def _make(self, asked: Asked, due: float) -> None:
        assert asked.read
        if self._shape.has_window_steps and asked.read.records:
            ended = functools.partial(self._make_ended, asked)
            self._chores.ask(
                Verb.MAKE, asked.window, asked.home, ended, asked.read, number=int(min(due, _LAST_BATCH))
            )
        else:
            self._was_made(asked, asked.read)

    def _make_ended(self, asked: Asked, done: Done) -> None:
        asked.fault, asked.forgiven = done.fault, done.forgiven
        if made := _summaries(done, asked.window.key).get(asked.window.key):
            self._was_made(asked, made)
        if then := asked.then:
            asked.then = None
            then(asked)
        self._changed()

    def _was_made(self, asked: Asked, made: Summary) -> None:
        asked.made, seen = made, self.seen
        if made.records:
            seen.windows += 1
            seen.items += made.items
            seen.bytes += made.size


def _summaries(done: Done, key: bytes) -> dict[bytes, Summary]:
    """`key` names the window that was asked for."""
    if isinstance(done.finding, Known):
        return done.finding.summaries
    return {key: done.finding} if isinstance(done.finding, Summary) else {}
