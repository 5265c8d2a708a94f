"""A batch in the making, and when its tasks' results decide it."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from stoker.receiver.messages import Cursor
from stoker_protocol.messages.orders import Order
from stoker_protocol.messages.tasks import Done, Fault, Layout, Part, Reuse, Slot, Task
from stoker_protocol.messages.windows import Tallies


@dataclass(slots=True, eq=False)
class Batch:
    number: int
    order: Order | None
    after: Cursor
    repeated: int = 0
    layout: Layout | None = None
    slot: Slot | None = None
    spare: Slot | None = None  # for the task that collates
    slots: list[Slot] = field(default_factory=list)  # all that it holds
    inline: int = 0  # bytes that it takes outside the ring
    tasks: list[Task] = field(default_factory=list)  # in row order, unless their rows are scattered
    results: dict[int, Done] = field(default_factory=dict)  # by task
    running: int = 0  # tasks that are with the worker, and so may write to its slots
    crashes: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))  # by row
    collating: int | None = None  # the task
    forgiven: list[Fault] = field(default_factory=list)
    reuse: Reuse | None = None
    tallies: Tallies | None = None
    ended: bool = False
    outcome: list[Done] | None = None  # the results that make the delivery
    gone: bool = False  # delivered or dropped

    def deciding(self) -> list[tuple[Task, Done]] | None:
        """The results up to the first that failed or met the source's end. None while any is missing.

        Later rows are not waited for: they may hang, and they cannot change the outcome.
        """
        if self.tasks and self.tasks[0].rows:
            return self._deciding_if_scattered()
        found = []
        for task in self.tasks:
            done = self.results.get(task.id)
            if done is None:
                return None
            found.append((task, done))
            if done.fault or done.ended:
                break
        return found

    def _deciding_if_scattered(self) -> list[tuple[Task, Done]] | None:
        found = [(task, self.results[task.id]) for task in self.tasks if task.id in self.results]
        limit = min([done.fault.row for _, done in found if done.fault], default=math.inf)
        if any(task.rows[0] < limit and task.id not in self.results for task in self.tasks):
            return None
        return sorted(found, key=lambda each: bool(each[1].fault and each[1].fault.row == limit))


def part_of(task: Task, done: Done) -> Part:
    rows = task.rows
    if rows and task.recipe.on_error == "skip":
        skipped = {fault.row for fault in done.forgiven}
        rows = tuple([row for row in rows if row not in skipped])
    return Part(task.first, task.stop, done.form, done.blob, rows)


def add_tallies(total: Tallies | None, more: Tallies | None) -> Tallies | None:
    """It changes `total`."""
    for source, counts in (more or {}).items():
        total = total or {}
        own = total.setdefault(source, {})
        for name, count in counts.items():
            own[name] = own.get(name, 0) + count
    return total
