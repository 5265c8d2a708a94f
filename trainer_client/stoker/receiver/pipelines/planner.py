"""Which items a rank's next batch has: cuts a pipeline's one order as an indexed source's is cut."""

import functools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from stoker.receiver.messages import Cursor, Settings, SourcePlace
from stoker.receiver.pipelines.chores import Chores
from stoker.receiver.pipelines.read_ahead import Asked
from stoker.receiver.pipelines.resuming import Stamp
from stoker.receiver.pipelines.rounds import Rounds
from stoker.receiver.pipelines.source_cursor import Halt, Passing, SourceCursor
from stoker.receiver.scheduling import rank_split
from stoker_protocol.arguments import show
from stoker_protocol.determinism.blocks import Blocks, source_seed
from stoker_protocol.determinism.mixing import Mixture
from stoker_protocol.messages.orders import Span
from stoker_protocol.messages.windows import File, PipelineShape

_MOST_SPARE_WINDOWS = 4096
# Homes are drawn by chance. With so many blocks under way for each, seven in eight have one.
_BLOCKS_A_HOME = 2
# The leading rank asks for the windows of so many steps, and for more each time that a batch has had to wait.
_STEPS_AHEAD = 64
_WIDENING, _MOST_WIDENINGS = 4, 6


@dataclass(eq=False)
class Planned:
    """A batch, the end of a lap that no batch has announced, or a reason why there is no next batch."""

    span: Span | None
    after: Cursor
    passing: Passing
    picks: list[tuple[Asked, int]] = field(default_factory=list)  # for each row
    repeated: int = 0
    halt: Halt | None = None
    given: dict[int, bytes] = field(default_factory=dict)  # by row, where the items have been fetched
    fetches: int = 0  # that are out


class Planner:
    def __init__(
        self, settings: Settings, shape: PipelineShape, files: list[list[File]], chores: Chores
    ) -> None:
        self.executors = settings.workers
        self.homes = 1
        self.warnings: list[str] = []
        self.blocks = [Blocks(number, source, files[number]) for number, source in enumerate(shape.sources)]
        self._settings, self._shape, self._chores = settings, shape, chores
        self._stamps = [
            Stamp(source, blocks.files) for source, blocks in zip(shape.sources, self.blocks, strict=True)
        ]
        self._mixture = Mixture(shape.schedule) if shape.schedule else None
        self._size = settings.recipe.batch_size or 1
        self._cursor = Cursor()
        self._places: dict[str, SourcePlace] = {}  # also of sources that it does not have now
        self._sources: dict[int, SourceCursor] = {}  # from when they are first needed
        self._changed: set[int] = set()  # those that may have more to ask for
        self._counts: dict[int, int] = {}  # what the next step takes from each, once that is known
        self._lacking: set[int] = set()  # those that do not have that yet
        self._unchecked: set[int] = set()  # those of them that may have it by now
        self._shares: list[float] = [1.0]
        self._passing = Passing()
        self._halted = self._begun = self._stuck = False

    def seek(self, cursor: Cursor) -> None:
        for asked in [
            *self._passing.left,
            *(each for source in self._sources.values() for each in source.rounds.held()),
        ]:
            self._chores.release(asked.window, asked.home)
        self._cursor, self._places = cursor, {place.name: place for place in cursor.sources}
        self._sources, self._changed, self._passing = {}, set(), Passing()
        self._counts, self._lacking, self._unchecked = {}, set(), set()
        self._halted = self._begun = self._stuck = False

    def next(self) -> Planned | None:
        """None if it has to wait for a chore."""
        if self._halted or self._stuck:
            return None
        try:
            if not self._begun and not self._sources:
                self._check_places()
            planned = self._mixed(self._mixture) if self._mixture else self._lone()
            if planned is None and len(self._passing.forgiven) > self._settings.max_errors:
                raise Halt
        except Halt as halt:
            self._halted, planned = True, Planned(None, self._cursor, self._passing, halt=halt)
        for source in (
            self._sources.values() if planned is None or planned.span is None or not self._mixture else ()
        ):
            self.warnings += source.warnings
            source.warnings.clear()
        self._stuck = planned is None
        if planned:
            self._cursor, self._passing, self._begun = planned.after, Passing(), True
        return planned

    def look_ahead(self) -> None:
        """Asks for the windows that later batches will need. The first batch has the workers to itself."""
        if not self._begun or self._halted or self._settings.inline:
            return
        changed, self._changed = self._changed, set()
        for number in changed:
            source, share = self._sources[number], self._shares[number]
            if share and self._shape.sources[number].outline:
                source.step_items = share * self._settings.world * self._size
                source.spare_windows = source.rounds.width + math.ceil(self._spare_windows(source, share))
                source.ask_for(0)

    def busiest_share(self, picks: list[tuple[Asked, int]]) -> float:
        """Of items like these, on one home, while their sources stay in their rounds."""
        shares: defaultdict[str, float] = defaultdict(float)
        for number, rows in Counter([asked.window.source for asked, _ in picks]).items():
            current = self._sources[number].rounds.rounds[0]
            for each in current.windows:
                shares[each.home] += (
                    rows / len(picks) * each.made.items / max(1, current.items) if each.made else 0
                )
        return max(shares.values(), default=1.0)

    def _spare_windows(self, source: SourceCursor, share: float) -> float:
        """Enough to keep the source's share of the executors busy, as far as they are needed and fit."""
        ahead, width, homes = source.rounds.ahead, source.rounds.width, self.homes * share
        seen, busy = ahead.seen, 2 * self.executors * share
        needed = busy / self.homes
        if self._chores.leads:
            soon = _STEPS_AHEAD * source.step_items * seen.windows / max(1, seen.items)
            widenings = min(max(0, source.waits - 1), _MOST_WIDENINGS)
            needed = max(soon, 2 * self.executors / self.homes * _WIDENING**widenings)
        fitting = self._settings.memory / 4 / max(1, seen.bytes / max(1, seen.windows))  # on each home
        if ahead.block_windows <= fitting:
            busy += ahead.block_windows * max(0, _BLOCKS_A_HOME * (self.homes - 1) * share - width)
        else:
            homes = min(homes, width)
        return min(busy, needed, fitting * homes, _MOST_SPARE_WINDOWS)

    def _check_places(self) -> None:
        if self._cursor.position and not self._places:
            raise Halt(misfit="the state is damaged: it has a position, but none for its sources")
        names = {source.name for source in self._shape.sources}
        new, gone = sorted(names - self._places.keys()), sorted(self._places.keys() - names)
        if new and gone:
            self.warnings.append(
                f"the state has a place for the source {show(gone[0])}, which the pipeline lacks, and none "
                f"for {show(new[0])}, which starts afresh. If that is a new name for it, give it the old one"
            )
        for source, stamp, blocks in zip(self._shape.sources, self._stamps, self.blocks, strict=True):
            if source.name in self._places and (
                misfit := stamp.misfit(self._places[source.name], len(blocks))
            ):
                raise Halt(misfit=misfit)

    def _source(self, number: int) -> SourceCursor:
        if number not in self._sources:
            shape, recipe, cursor = self._shape.sources[number], self._settings.recipe, self._cursor
            saved = self._places.get(shape.name)
            place = saved or SourcePlace(shape.name, 0 if self._mixture else cursor.lap)
            seed = source_seed(recipe.seed, shape.name, cursor.lap if self._mixture else 0)
            changed = functools.partial(self._on_change, number)
            rounds = Rounds(shape, self.blocks[number], recipe, seed, place, self._chores, changed)
            self._sources[number] = SourceCursor(
                rounds, place, self._stamps[number], endless=bool(self._mixture), resumed=bool(saved)
            )
        return self._sources[number]

    def _on_change(self, number: int) -> None:
        self._changed.add(number)
        if number in self._lacking:
            self._unchecked.add(number)
        if number in self._lacking or not self._mixture:
            self._stuck = False

    def _lone(self) -> Planned | None:
        settings, size, passing, source = self._settings, self._size, self._passing, self._source(0)
        lap, position, step = self._cursor.lap, self._cursor.position, settings.world * self._size
        left = source.available(step + (step if settings.drop_last else 1), step, passing)
        if left is None:
            return None
        planned = Planned(None, Cursor(lap + 1), passing)
        if share := rank_split.share(left, size, settings):
            planned.span, planned.repeated = Span(lap, position + share.offset, share.rows), share.repeated
            planned.picks = source.picks(share.offset % left, share.rows)
        if rank_split.ends_lap(left - step, size, settings):
            source.end_lap(passing)
        else:
            source.advance(step, passing)
            planned.after = Cursor(lap, position + step, sources=(source.place(),))
        self._changed.add(0)
        return planned

    def _mixed(self, mixture: Mixture) -> Planned | None:
        settings, size, passing = self._settings, self._size, self._passing
        lap, position = self._cursor.lap, self._cursor.position
        first, stop = position + settings.rank * size, position + settings.world * size
        if not self._counts:
            self._counts = mixture.counts(position, stop)
            self._lacking, self._unchecked = set(self._counts), set(self._counts)
        counts, unchecked, self._unchecked = self._counts, sorted(self._unchecked), set()
        for number in unchecked:
            if self._source(number).available(counts[number], counts[number], passing) is not None:
                self._lacking.remove(number)
        if self._lacking:
            return None
        self._counts = {}
        before, own = mixture.counts(position, first), mixture.sources(first, first + size)
        picks = {
            number: iter(self._sources[number].picks(before.get(number, 0), count))
            for number, count in Counter(own).items()
        }
        for number, count in counts.items():
            source = self._sources[number]
            source.advance(count, passing)
            self._places[self._shape.sources[number].name] = source.place()
            self.warnings += source.warnings
            source.warnings.clear()
        self._changed.update(counts)
        self._shares = mixture.shares(stop)
        places = [
            self._places.get(source.name)
            for source, share in zip(self._shape.sources, self._shares, strict=True)
            if share
        ]
        laps = min([place.lap if place else 0 for place in places])
        after = Cursor(
            lap, stop, laps, sources=tuple(sorted(self._places.values(), key=lambda place: place.name))
        )
        return Planned(Span(lap, first, size), after, passing, [next(picks[number]) for number in own])
