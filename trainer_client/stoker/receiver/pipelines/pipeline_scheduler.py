"""The scheduler of a pipeline that goes by windows.

A batch's rows go to the homes of their windows, as a Cached's do. Where the maps on them are heavy and those
homes are few or unevenly loaded, the items are first fetched from there, and the batch is then cut like any
other.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from stoker.receiver.messages import Counted, Cursor, Delivery, Settings
from stoker.receiver.pipelines.chores import Chores
from stoker.receiver.pipelines.planner import Planned, Planner
from stoker.receiver.pipelines.read_ahead import Asked
from stoker.receiver.pipelines.record_count import RecordCount
from stoker.receiver.scheduling.batch import Batch, add_tallies
from stoker.receiver.scheduling.homes import Homes
from stoker.receiver.scheduling.plans import Entry
from stoker.receiver.scheduling.scheduler import Scheduler
from stoker_protocol.messages.orders import Order, Span
from stoker_protocol.messages.tasks import Done, Fault, Lost, Slot, SourceInfo, Task
from stoker_protocol.messages.windows import Crash, Fetched, Items, Listing, Verb
from stoker_protocol.ring.allocator import Allocator

# Fetching an item costs about this much, and so much more for each of its bytes.
_FETCH_SECONDS, _FETCH_SECONDS_A_BYTE = 1e-4, 5e-9
_WORTH_FETCHING = 3  # times that cost, in its maps
_ROWS_FETCHED_AHEAD = 8  # for each executor
_HOMED_DEPTH = 4


class PipelineScheduler(Scheduler):
    """`failure` and `counted` are for its owner to pass on."""

    def __init__(
        self, feed: int, settings: Settings, ring: Allocator, info: SourceInfo, homes: Homes
    ) -> None:
        super().__init__(
            feed,
            settings,
            _Upcoming(self._seek_plan, self._next_entry),
            ring,
            splittable=not info.unsplit,
            in_flight=info.in_flight,
        )
        assert info.pipeline
        self.failure: Fault | None = None
        self.counted: Counted | None = None
        self._info, self._shape, self._homes = info, info.pipeline, homes
        self._chores = Chores(feed, settings, self._task_ids, homes)
        self._planner: Planner | None = None  # once the files have been listed
        self._sought = Cursor()
        self._upcoming: deque[Planned] = deque()  # not yet admitted; the first may be `_next`
        self._planned: dict[int, Planned] = {}  # by batch
        self._pieces: list[tuple[tuple[int, ...], str]] = []  # of the last cut: the rows and the home of each
        self._cutting: Planned
        self._count: RecordCount | None = None
        self._count_wanted = False
        if all(source.indexed for source in self._shape.sources):
            self._listed(Done(0, finding=Listing([[] for _ in self._shape.sources])))
        else:
            self._chores.ask(Verb.LIST, None, "", self._listed)

    def count(self) -> None:
        self._count_wanted = True

    def take_warnings(self) -> list[str]:
        warnings = self._planner.warnings.copy() if self._planner else []
        if self._planner:
            self._planner.warnings.clear()
        return warnings

    def advance(self) -> tuple[list[Task], list[Delivery]]:
        planner, chores = self._planner, self._chores
        if planner and self._count_wanted and self._homes.settled:
            self._count = self._count or RecordCount(planner.blocks[0], self._settings.recipe, chores)
            if counted := self._count.advance(self.forecast.workers):
                self.counted, self._count_wanted = counted, False
                self._count = None if counted.fault else self._count
        chores.number = self._number
        tasks, deliveries = super().advance()
        if planner and self.run:
            planner.executors, planner.homes = self.forecast.workers, max(1, len(self._homes.names))
            chores.number = self._number + self.forecast.window
            planner.look_ahead()
        tasks, chores.to_send = tasks + chores.to_send, []
        return tasks, deliveries

    def done(self, done: Done) -> None:
        if done.task in self._chores:
            self.forecast.worked += done.seconds
            self._chores.done(done)
        else:
            super().done(done)

    def lost(self, lost: Lost) -> None:
        if lost.task in self._chores:
            self.restarts += 1
            self._chores.lost(lost)
        else:
            super().lost(lost)

    def returned(self, task: int) -> None:
        (self._chores.again if task in self._chores else super().returned)(task)

    def abandoned(self, task_id: int, *, unsafe: bool, parts_lost: bool) -> None:
        if task_id in self._chores:
            self._chores.again(task_id)
        else:
            super().abandoned(task_id, unsafe=unsafe, parts_lost=parts_lost)

    @property
    def starved(self) -> bool:
        return super().starved or bool(self._chores and not self._untaken)

    # As its plan.

    def _seek_plan(self, cursor: Cursor) -> None:
        self._chores.forsake(but=(Verb.LIST, Verb.COUNT))
        while self._upcoming:
            self._let_go(self._upcoming.pop())
        self._sought = cursor
        if self._planner:
            self._planner.seek(cursor)

    def _next_entry(self) -> Entry | None:
        upcoming, planner = self._upcoming, self._planner
        if planner is None or not self._homes.settled:
            return None
        while (not upcoming or self._may_fetch_ahead()) and (planned := planner.next()):
            upcoming.append(planned)
            if planned.span and self._is_worth_fetching(planner, planned):
                self._fetch(planned)
        if not upcoming or upcoming[0].fetches:
            return None
        return Entry(upcoming[0].span, upcoming[0].after, upcoming[0].repeated)

    def _may_fetch_ahead(self) -> bool:
        """Enough to cover the time that a fetch takes, since what it brings is held in this process."""
        last, ahead = self._upcoming[-1], len(self._upcoming)
        room = self.forecast.window - len(self._batches) - len(self._untaken)
        few = ahead < 2 or ahead * len(last.picks) < _ROWS_FETCHED_AHEAD * self.forecast.workers
        return bool(last.fetches or last.given) and few and ahead < room

    def _listed(self, done: Done) -> None:
        if isinstance(done.finding, Listing):
            self._planner = Planner(self._settings, self._shape, done.finding.files, self._chores)
            self._planner.seek(self._sought)
        else:
            self.failure = done.fault

    def _could_run_more(self) -> bool:
        return not self._chores and super()._could_run_more()

    def _admit(self) -> bool:
        if admitted := super()._admit():
            self._planned[self._batches[-1].number] = self._upcoming.popleft()
        return admitted

    def _planned_for(self, number: int) -> Planned:
        return self._planned.get(number) or self._upcoming[0]

    def _rows_by_home(self, planned: Planned) -> dict[str, list[int]]:
        by_home = defaultdict(list)
        for row, (asked, _) in enumerate(planned.picks):
            asked.home = self._chores.home_of(asked.window, asked.home)
            by_home["" if row in planned.given else asked.home].append(row)
        return by_home

    def _is_worth_fetching(self, planner: Planner, planned: Planned) -> bool:
        if len(self._homes.names) < 2 or not any(asked.window.key for asked, _ in planned.picks):
            return False
        if not self._splittable:  # its one task needs all its items
            return len(self._rows_by_home(planned)) > 1 or self._is_heavy(planner, planned)
        return self._is_heavy(planner, planned)

    def _is_heavy(self, planner: Planner, planned: Planned) -> bool:
        made = [asked.made for asked, _ in planned.picks if asked.made]
        cost = _FETCH_SECONDS + _FETCH_SECONDS_A_BYTE * sum([each.size / each.items for each in made]) / len(
            made
        )
        has_maps = any(self._shape.sources[asked.window.source].has_item_steps for asked, _ in planned.picks)
        seconds = self.forecast.mean_row_seconds
        if not has_maps or seconds <= _WORTH_FETCHING * cost:
            return False
        return planner.busiest_share(planned.picks) * len(self._homes.names) > 1 + cost / seconds

    def _fetch(self, planned: Planned) -> None:
        def fetched(done: Done) -> None:
            """After a fault, the batch's own tasks meet it again."""
            planned.fetches -= 1
            planned.given |= done.finding.items if isinstance(done.finding, Fetched) else {}

        for home, rows in self._rows_by_home(planned).items():
            if rows := [row for row in rows if planned.picks[row][0].window.key]:
                planned.fetches += 1
                self._chores.fetch(replace(self._items(planned, rows, home), fetch=True), home, fetched)

    def _items(self, planned: Planned, rows: "range | list[int] | tuple[int, ...]", home: str) -> Items:
        assert planned.span
        numbers: dict[Asked, int] = {}
        picks = {
            row: (numbers.setdefault(planned.picks[row][0], len(numbers)), planned.picks[row][1])
            for row in rows
        }
        windows = [asked.window for asked in numbers]
        origins = tuple([asked.made.origins if asked.made else 0 for asked in numbers])
        given = {row: planned.given[row] for row in rows if row in planned.given} if planned.given else {}
        span = planned.span
        return Items(
            span.lap,
            span.start,
            span.rows,
            self._chores.lease(home),
            windows,
            picks,
            given=given,
            origins=origins,
        )

    def _give_tasks(self, batch: Batch, order: Order, *, must: bool) -> bool:
        planned = self._cutting = self._planned_for(batch.number)
        assert planned.span
        return super()._give_tasks(batch, planned.span, must=must)

    def _cut(self, order: Order) -> list[tuple[int, int]]:
        cut = super()._cut(order)
        by_home = self._rows_by_home(self._cutting) if self._homes.names else {"": []}
        if len(by_home) == 1 or not self._splittable:
            home = max(by_home, key=lambda home: len(by_home[home]))
            self._pieces = [((), home)] * len(cut)
            return cut
        self._pieces = [
            (tuple(rows[at * len(rows) // tasks : (at + 1) * len(rows) // tasks]), home)
            for home, rows in by_home.items()
            for tasks in [-(-len(cut) * len(rows) // order.rows)]
            for at in range(tasks)
        ]
        return list(
            itertools.pairwise(itertools.accumulate([len(rows) for rows, _ in self._pieces], initial=0))
        )

    def _launch(self, batch: Batch) -> None:
        for task, (rows, home) in zip(batch.tasks, self._pieces, strict=True):
            task.rows, task.home = rows, home
            task.order = self._items(self._cutting, rows or range(task.first, task.stop), home)
        if self._pieces[0][1] and self.forecast.row_seconds is not None:
            self._depth = max(
                self._depth, _HOMED_DEPTH * len(self._pieces) // min(len(self._pieces), self.forecast.workers)
            )
        super()._launch(batch)

    def _task(self, batch: Batch, order: Order, first: int, stop: int, spare: Slot | None) -> Task:
        """One that collates needs only the positions."""
        return super()._task(batch, Span(order.lap, order.start, order.rows), first, stop, spare)

    def _give_up(self, task: Task, fault: Fault) -> None:
        if isinstance(task.order, Items) and not task.order.crash:  # only an executor can name the record
            task.order = replace(task.order, crash=Crash(fault.row, fault.summary, fault.traceback))
            self._tasks.append(task)
        else:
            super()._give_up(task, fault)

    def _deliver(self, batch: Batch) -> None:
        planned = self._planned[batch.number]
        batch.forgiven = planned.passing.forgiven + batch.forgiven
        batch.tallies = add_tallies(batch.tallies, planned.passing.counts)  # type: ignore[arg-type]
        if planned.halt and planned.halt.fault:
            batch.outcome = [Done(0, fault=planned.halt.fault)]
        super()._deliver(batch)
        self._deliveries[-1].misfit = planned.halt.misfit if planned.halt else ""

    def _drop(self, batch: Batch) -> None:
        super()._drop(batch)
        self._let_go(self._planned.pop(batch.number))

    def _let_go(self, planned: Planned) -> None:
        for asked in planned.passing.left:
            self._chores.release(asked.window, asked.home)


@dataclass
class _Upcoming:
    seek: Callable[[Cursor], None]
    next: Callable[[], Entry | None]
