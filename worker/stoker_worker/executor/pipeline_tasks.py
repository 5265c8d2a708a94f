"""What a runner does for a pipeline that it does not do for other sources."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from stoker_protocol.determinism.blocks import item_seed
from stoker_protocol.determinism.sample_keys import keys_for
from stoker_protocol.determinism.seeds import derive
from stoker_protocol.files.description import BadFile, Files
from stoker_protocol.inspection import epoch_owners
from stoker_protocol.messages.orders import MAX_SEGMENTS
from stoker_protocol.messages.tasks import IDLE, Done, Fault, Task
from stoker_protocol.messages.windows import Chore, Items, Window
from stoker_protocol.packing import unpack
from stoker_protocol.steps.calls import BadStep, Calls
from stoker_protocol.steps.description import Plan
from stoker_worker.executor.copying import Unfit
from stoker_worker.executor.job_setup import Prepared
from stoker_worker.executor.sampling import Failure, seeds_of
from stoker_worker.executor.seeding import Seeder
from stoker_worker.executor.set_epoch import Epochs
from stoker_worker.pipelines import chores
from stoker_worker.pipelines.task_items import ReadyItems, TaskItems, Wanted
from stoker_worker.pipelines.windows import WindowFailed, Windows
from stoker_worker.process import stopping
from stoker_worker.process.status_page import ROW, TICK

_LOOK_SECONDS = 0.002  # for new tasks, while calls are out


class PipelineTasks:
    """`upcoming` gives the tasks that wait in this executor behind the running one."""

    def __init__(
        self, prepared: Prepared, plan: Plan, status: memoryview, seeder: Callable[[], Seeder]
    ) -> None:
        self.upcoming: Callable[[], list[Task]] = list
        self._prepared, self._plan, self._status, self._seeder = prepared, plan, status, seeder
        self._calls = Calls()
        self.windows = Windows(plan, self._calls, status, self._begin_window)
        self._begun: dict[tuple[int, int], TaskItems | ReadyItems] = {}  # by feed and task
        self._task: Task
        self._items: TaskItems | ReadyItems
        owners = [] if plan.indexed else list(map(epoch_owners.of_pipeline_source, plan.sources))
        epochs = {id(owner): Epochs([owner], None, None) for each in owners for owner in each}
        self._epochs = [[epochs[id(owner)] for owner in each] for each in owners]
        self._told: dict[Epochs, int] = {}
        self._all_in_windows = all(each.window_steps and not each.item_steps for each in plan.sources)
        # Seeding costs more than a row that none of the user's code has a hand in.
        self._seeds = plan.indexed or any(
            each.item_steps or not (each.window_steps or isinstance(each.origin, Files))
            for each in plan.sources
        )

    @contextlib.contextmanager
    def running(self, task: Task, done: Done) -> Iterator[None]:
        """Around a task. It names the records of the task's faults."""
        self._task, self.windows.forgives = task, task.recipe.on_error != "raise"
        try:
            yield
        except WindowFailed as failed:
            failed.fault.row = task.row_at(task.first)
            raise Failure(failed.fault, failed.error) from None
        except Failure as failed:
            self._name(failed.fault)
            raise
        finally:
            if items := self._begun.pop((task.feed, task.id), None):
                items.cancel()
                done.tallies = items.tallies()
            for fault in done.forgiven:
                self._name(fault)

    def run_if_no_batch(self, task: Task, done: Done) -> bool:
        order = task.order
        if isinstance(order, Chore):
            self._status[ROW] = IDLE
            chores.run(order, self._plan, self.windows, done)
        elif isinstance(order, Items) and order.crash:
            raise Failure(Fault(order.crash.summary, order.crash.traceback, row=order.crash.row))
        elif isinstance(order, Items) and order.fetch:
            chores.fetch(order, self.windows, done)
        else:
            return False
        return True

    # As the row maker of a Sampling.

    def segments(self, keys: Any) -> Iterator[Iterator[Any]]:
        if not self._seeds:
            yield iter(keys)
            return
        seeds = self._items.late_seeds()
        for at in range(0, len(keys), MAX_SEGMENTS):
            own = seeds[at : at + MAX_SEGMENTS]
            yield self._seeder().segments(keys[at : at + MAX_SEGMENTS], list(range(len(own))), own)

    def getter(self) -> Callable[[Any], Any]:
        """Call it once for each task. It returns when the early steps have ended."""
        task, status = self._task, self._status
        items = self._items = self._begin(task)
        while awaited := items.advance():
            status[ROW] = task.first + min(place for place, _ in awaited)
            for later in self.upcoming():
                if self._may_begin(later):
                    self._begin(later).advance()
            concurrent.futures.wait([call for _, call in awaited], _LOOK_SECONDS)
            stopping.check()

        def get(key: Any) -> Any:
            try:
                return items.sample(status[ROW] - task.first, key)
            except BadFile as error:
                raise Unfit(f"cannot be read: {error}") from None
            except BadStep as error:
                raise Unfit(str(error)) from error.__cause__

        return get

    def _may_begin(self, task: Task) -> bool:
        order, running = task.order, self._task
        alike = (task.feed, order.lap) == (running.feed, running.order.lap) and task.parts is None
        return (
            alike
            and bool(task.overlap)
            and not (
                isinstance(order, Items) and (order.crash or order.fetch or not self.windows.has_all(order))
            )
        )

    def _begin(self, task: Task) -> TaskItems | ReadyItems:
        def before(place: int, seed: int) -> None:
            if task is self._task:
                self._status[ROW] = task.first + place
            self._status[TICK] += 1
            self._seeder().seed(seed)

        if (task.feed, task.id) not in self._begun:
            items = self._ready(task) or TaskItems(self._plan, self._wanted(task), self._calls, before)
            self._begun[task.feed, task.id] = items
        return self._begun[task.feed, task.id]

    def _ready(self, task: Task) -> ReadyItems | None:
        order = task.order
        if not self._all_in_windows or not isinstance(order, Items) or order.given:
            return None
        opened = [
            (each.source, self.windows.planned_items(order, at)) for at, each in enumerate(order.windows)
        ]
        picks = map(order.picks.__getitem__, task.rows or range(task.first, task.stop))
        return ReadyItems(self._plan, [(*opened[window], item) for window, item in picks])

    def _wanted(self, task: Task) -> list[Wanted]:
        order, info = task.order, self._prepared.info
        rows = task.rows or range(task.first, task.stop)
        if not isinstance(order, Items):
            seeds, load = seeds_of(task, info.kind), self._plan.sources[0].origin.__getitem__
            keys = keys_for(task, info, task)
            return [
                Wanted(0, key, seeds("sample", order.start + row), load)
                for row, key in zip(rows, keys, strict=True)
            ]
        # Any that the store lacks are made now, since that would disturb the seeds of the items.
        for number in {order.picks[row][0] for row in rows if row not in order.given}:
            self.windows.planned_items(order, number)
        wanted = []
        for row in rows:
            window, item = order.windows[order.picks[row][0]], order.picks[row][1]
            load = functools.partial(
                self._load, window, item - order.start - row, order.given.get(row), order.start + row
            )
            wanted.append(
                Wanted(window.source, order.start + row, item_seed(window, item) if self._seeds else 0, load)
            )
        return wanted

    def _load(self, window: Window, shift: int, given: bytes | None, own: int, key: int) -> Any:
        """A key is a position. Those behind the row's own stand for the items behind its item."""
        if self._epochs[window.source]:
            self._tell(window)
        if key == own:
            return self.windows.items(window)[key + shift] if given is None else unpack(given)
        with self._seeder().preserved():
            items = self.windows.items(window)
        return items[(key + shift) % len(items)]

    def _begin_window(self, window: Window) -> None:
        self._tell(window)
        self._seeder().seed(window.seed)

    def _tell(self, window: Window) -> None:
        for epochs in self._epochs[window.source]:
            if self._told.get(epochs) != window.lap:
                with self._seeder().preserved():
                    self._seeder().seed(derive("set_epoch", self._task.recipe.seed, window.lap))
                    epochs.tell(window.lap)
                self._told[epochs] = window.lap

    def _name(self, fault: Fault) -> None:
        order = self._task.order
        if isinstance(order, Items) and not fault.origin and (pick := order.picks.get(fault.row)):
            with contextlib.suppress(WindowFailed):
                fault.origin = self.windows.origin_of_item(order.windows[pick[0]], pick[1])
