"""The tasks that a pipeline asks for beside those of its batches, and the windows that it holds."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from stoker.receiver.messages import Settings
from stoker.receiver.scheduling.homes import Homes, block_name
from stoker.receiver.scheduling.scheduler import MAX_CRASHES
from stoker_protocol.determinism.seeds import derive
from stoker_protocol.messages.orders import Order
from stoker_protocol.messages.tasks import Done, Fault, Lost, Task
from stoker_protocol.messages.windows import Chore, Crash, Items, Known, Lease, Summary, Verb, Window

# A rank follows until so many answers in a row have not told of a lower rank.
_ANSWERS_TO_LEAD = 16


@dataclass
class _Out:
    task: Task
    then: Callable[[Done], None] | None  # None once nobody waits for it
    crashes: int = 0


class Chores:
    def __init__(self, feed: int, settings: Settings, task_ids: Iterator[int], homes: Homes) -> None:
        self.to_send: list[Task] = []
        self.number = 0  # of the batch whose turn a window's steps take
        self._feed, self._settings, self._task_ids, self._homes = feed, settings, task_ids, homes
        self._out: dict[int, _Out] = {}
        self._unled = _ANSWERS_TO_LEAD
        self._holders: Counter[bytes] = Counter()
        self._released: defaultdict[str, dict[bytes, None]] = defaultdict(
            dict
        )  # by home, until its next task

    def __contains__(self, task: int) -> bool:
        return task in self._out

    def __len__(self) -> int:
        return len(self._out)

    @property
    def leads(self) -> bool:
        """Whether it is for this rank to work far ahead, as the lowest on its workers."""
        return self._unled >= _ANSWERS_TO_LEAD

    def home_of(self, window: Window, known: str | None = None) -> str:
        """A window stays at the home that it is `known` to have, for as long as that serves."""
        if known in self._homes.names or not self._homes.names or not window.key:
            return known or ""
        return self._homes.of(block_name(window))

    def lease(self, home: str) -> Lease:
        settings, recipe = self._settings, self._settings.recipe
        run = derive("run", recipe.seed, recipe.shuffle, settings.world) >> 1
        world = settings.world if self._homes.awaited else 1
        return Lease(run, settings.rank, world, settings.memory, tuple(self._released.pop(home, ())))

    def hold(self, window: Window, home: str) -> None:
        for key in {window.key, window.raw_key} - {b""}:
            self._holders[key] += 1
            self._released.get(home, {}).pop(key, None)

    def release(self, window: Window, home: str) -> None:
        for key in {window.key, window.raw_key} - {b""}:
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                if home in self._homes.names or not self._homes.names:
                    self._released[home][key] = None

    def ask(
        self,
        verb: Verb,
        window: Window | None,
        home: str,
        then: Callable[[Done], None],
        read: Summary | None = None,
        *,
        number: int | None = None,
        more: int = 0,
    ) -> None:
        """A read is short, and the next of its block waits for it, so it goes before all else."""
        order = Chore(0, verb, self.lease(home), window, read, more=more)
        if number is None:
            number = 0 if verb in (Verb.LIST, Verb.READ) else self.number
        task = self._task(order, number, home, then)
        if window and verb is Verb.READ:
            task.affinity = block_name(window) >> 1 | 1

    def fetch(self, order: Items, home: str, then: Callable[[Done], None]) -> None:
        """It is short, and other workers wait for it, so it goes first too."""
        self._task(order, 0, home, then)

    def forsake(self, *, but: tuple[Verb, ...]) -> None:
        for out in self._out.values():
            if not (isinstance(out.task.order, Chore) and out.task.order.verb in but):
                out.then = None
        unsent = {task.id for task in self.to_send if self._out[task.id].then is None}
        self.to_send = [task for task in self.to_send if task.id not in unsent]
        for task in unsent:
            del self._out[task]

    def done(self, done: Done) -> None:
        if isinstance(done.finding, Known | Summary):
            self._unled = 0 if isinstance(done.finding, Known) and done.finding.led else self._unled + 1
        if then := self._out.pop(done.task).then:
            then(done)

    def again(self, task: int) -> None:
        if self._out[task].then:
            self.to_send.append(self._out[task].task)
        else:
            del self._out[task]

    def lost(self, lost: Lost) -> None:
        out = self._out[lost.task]
        out.crashes += 1
        summary = f"was running at {out.crashes} crashes. The last time, its executor {lost.how}"
        order = out.task.order
        if out.crashes > MAX_CRASHES or (
            out.crashes == MAX_CRASHES and not (isinstance(order, Chore) and order.window)
        ):
            self.done(Done(lost.task, fault=Fault(summary, lost.traceback, origin="the source")))
            return
        if isinstance(order, Chore) and order.more:  # a later window may be to blame
            out.task = replace(out.task, order=replace(order, more=0))
        if out.crashes == MAX_CRASHES:  # only an executor can name the record
            out.task = replace(out.task, order=replace(order, crash=Crash(lost.row, summary, lost.traceback)))
        self.again(lost.task)

    def _task(self, order: Order, number: int, home: str, then: Callable[[Done], None]) -> Task:
        head = next(self._task_ids), self._feed, number, self._settings.recipe
        task = Task(*head, order, 0, order.rows, None, None, None, None, home=home)
        self._out[task.id] = _Out(task, then)
        self.to_send.append(task)
        return task
