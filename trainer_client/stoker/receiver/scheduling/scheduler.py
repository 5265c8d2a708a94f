"""Turns a plan into tasks, and their results into deliveries in order.

A pure state machine: call an event method, then `advance` for the tasks to send and the batches to deliver.

    admitted --> its tasks leave all rows in place, or one whole batch --> decided --> delivered when oldest
             --> they leave loose samples, which one more task collates --> decided

Space is reserved in batch order at admission, and a retried task keeps its space. No slot is freed while a
task that was given it is still with the worker.
"""

import functools
import heapq
import itertools
from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from stoker.receiver.messages import Cursor, Delivery, Settings
from stoker.receiver.scheduling.batch import Batch, add_tallies, part_of
from stoker.receiver.scheduling.forecast import Forecast
from stoker.receiver.scheduling.plans import Entry, Plan
from stoker_protocol.messages.orders import Order, Read
from stoker_protocol.messages.tasks import COLLATING, Done, Fault, Form, Layout, Lost, Part, Reuse, Slot, Task
from stoker_protocol.ring.allocator import Allocator, slot_size

MAX_CRASHES = 3


class Workload(NamedTuple):
    """What tells how many workers a trainer needs."""

    worked: float  # executors' seconds so far
    task_seconds: float
    starved: bool  # the trainer has taken all that is finished


class Scheduler:
    def __init__(
        self,
        feed: int,
        settings: Settings,
        plan: Plan,
        ring: Allocator,
        *,
        splittable: bool,
        in_flight: int = 0,
    ) -> None:
        self.forecast = Forecast(settings)
        self.run = 0  # none yet
        self.delivered = 0  # in this run
        self.restarts = 0
        self._feed = feed
        self._settings = settings
        self._plan = plan
        self._ring = ring
        self._splittable = splittable
        self._in_flight = in_flight
        self._largest_batch = settings.largest_batch
        self._number = self._first_lap = 0
        self._task_ids = itertools.count()
        self._next: Entry | None = None  # planned, and waiting for room
        self._batches: deque[Batch] = deque()
        self._untaken: deque[tuple[list[Slot], int]] = deque()  # each delivery's slots and inline bytes
        self._running: dict[int, tuple[Batch, Task]] = {}
        self._parked: list[tuple[int, int, Batch, Task, int]] = []  # tasks that wait for so many bytes
        self._unsized: list[Batch] = []
        self._inline = 0
        self._depth = 1  # tasks out for each executor
        self._full = False
        self._tasks: list[Task] = []
        self._deliveries: list[Delivery] = []

    def seek(self, run: int, cursor: Cursor) -> None:
        self.run, self.delivered, self._first_lap = run, 0, cursor.lap
        self.took(len(self._untaken), [])  # the trainer releases them as it comes across them
        self._restart(cursor)

    def took(self, count: int, released: list[int]) -> None:
        for _ in range(count):
            slots, inline = self._untaken.popleft()
            self._inline -= inline
            for slot in slots:
                self._ring.lend(slot)
        for offset in released:
            self._ring.take_back(offset)

    def postpone(self, done: Done) -> bool:
        """Call it before `spill_slot`. If there is no room, the result is dropped and its task is run again
        when there is, for tasks that were admitted before samples grew would all overshoot the limit."""
        batch, task = self._running[done.task]
        if not batch.gone and (isinstance(task.order, Read) or self._has_room(batch, done.size)):
            return False  # a stream cannot go back
        self.forecast.learn(task, done)
        self._back(task.id)
        self._park(batch, task, done.size)
        return True

    def spill_slot(self, task: int, size: int) -> Slot:
        """Room for a blob that outgrew what its task had."""
        return self._reserve(self._running[task][0], size)

    def done(self, done: Done) -> None:
        batch, task = self._back(done.task)
        self.forecast.learn(task, done)
        if batch.gone or batch.outcome is not None:
            return
        if task.id == batch.collating:
            batch.outcome = [done]
        elif batch.collating is None:
            batch.results[task.id] = done
            if results := batch.deciding():
                self._decide(batch, results)

    def lost(self, lost: Lost) -> None:
        self.restarts += 1
        batch, task = self._running[lost.task]
        batch.crashes[task.row_at(lost.row)] += 1
        crashes = batch.crashes[task.row_at(lost.row)]
        if batch.gone:
            self._back(task.id)
        elif crashes < MAX_CRASHES:
            self._tasks.append(task)
        else:
            if lost.row >= 0:
                subject = "was"
            else:
                subject = f"starts a batch {'whose collate' if lost.row == COLLATING else 'that'} was"
            summary = f"{subject} running at {crashes} crashes. The last time, its executor {lost.how}"
            row = task.row_at(lost.row if lost.row >= 0 else task.first)
            self._give_up(task, Fault(summary, lost.traceback, row=row))

    def _give_up(self, task: Task, fault: Fault) -> None:
        self.done(Done(task.id, fault=fault))

    def returned(self, task: int) -> None:
        self._back(task)

    def abandoned(self, task_id: int, *, unsafe: bool, parts_lost: bool) -> None:
        """No result will count. If `unsafe`, its executor cannot be shown to have stopped writing."""
        batch, task = self._running[task_id]
        for slot in (task.spare, task.slot if task.parts is None else None) if unsafe else ():
            if slot in batch.slots:
                batch.slots.remove(slot)
                self._ring.set_aside(slot)
        self._back(task_id)
        if batch.gone or batch.outcome is not None:
            return
        if task_id == batch.collating and task.parts is not None and not parts_lost:
            batch.spare = None
            self._collate(batch, task.order, task.parts)
        elif task_id == batch.collating or any(task is each for each in batch.tasks):
            batch.collating = None
            self._give_tasks(batch, task.order, must=True)

    def resize(self, executors: int, largest_worker: int) -> None:
        if executors:
            self.forecast.workers, self.forecast.largest_worker = executors, largest_worker

    @property
    def oldest_number(self) -> int:
        """No batch before this one is in the making."""
        return self._batches[0].number if self._batches else self._number

    @property
    def workload(self) -> Workload:
        return Workload(self.forecast.worked, self.forecast.task_seconds, self.starved)

    @property
    def starved(self) -> bool:
        return bool(self._batches) and not self._untaken

    @property
    def stalled(self) -> bool:
        """Whether nothing more is made until the trainer takes a batch."""
        return self._full and not self._running

    @property
    def waits_for_round_trips(self) -> bool:
        """Whether executors are idle because too few tasks are out for the distance."""
        forecast, out = self.forecast, len(self._running)
        return bool(out and forecast.task_seconds) and forecast.distance.starves(
            forecast.task_seconds, out / self._usable_executors()
        )

    def _usable_executors(self) -> int:
        return max(1, self.forecast.workers)

    def _next_number(self) -> int:
        self._number += 1
        return self._number - 1

    def advance(self) -> tuple[list[Task], list[Delivery]]:
        if self.run:
            self._deliver_decided()
            self._unpark()
            while not self._parked and self._admit():
                self._deliver_decided()
        tasks, deliveries = self._tasks, self._deliveries
        self._tasks, self._deliveries = [], []
        if deliveries:
            deliveries[-1].full = self.stalled
        return tasks, deliveries

    def held_up_by(self) -> int | None:
        """The batch that keeps the window full, and so executors idle, while the trainer runs short."""
        short = len(self._untaken) <= self.forecast.window // 4
        window_full = len(self._batches) + len(self._untaken) >= self.forecast.window
        if not (short and window_full and self._could_run_more() and self._batches):
            return None
        # Working further ahead of a sample that crashes would only meet it again in later laps.
        return None if self._batches[0].crashes else self._batches[0].number

    def _could_run_more(self) -> bool:
        return self._has_credit()

    def _restart(self, cursor: Cursor) -> None:
        while self._batches:
            self._drop(self._batches.pop())
        self._next = None
        self._plan.seek(cursor)

    def _has_room(self, batch: Batch, size: int) -> bool:
        oldest = batch is self._batches[0] and not self._untaken
        return oldest or self._ring.used + self._inline + slot_size(size) <= self._ring.limit

    def _park(self, batch: Batch, task: Task, size: int) -> None:
        heapq.heappush(self._parked, (batch.number, task.id, batch, task, size))
        self._full = True

    def _unpark(self) -> None:
        while self._parked:
            _, _, batch, task, size = self._parked[0]
            wanted = not batch.gone and batch.outcome is None
            if wanted and not self._has_room(batch, size):
                return
            heapq.heappop(self._parked)
            if wanted:
                task.spare = self._reserve(batch, size)
                self._send(batch, task)

    def _has_credit(self) -> bool:
        if self._batches and max(self._batches[0].crashes.values(), default=0) > 1:
            return False  # one more crash decides it, so let that retry have an executor
        return len(self._running) < self._depth * self.forecast.workers

    def _admit(self) -> bool:
        ahead = len(self._batches) + len(self._untaken)
        self._full = ahead >= self.forecast.window
        if self._full or not self._has_credit():
            return False
        entry = self._next = self._next or self._plan.next()
        if entry is None or (self._settings.live and not self._is_due(entry)):
            return False
        batch = Batch(self._next_number(), *entry)
        if entry.order is None:
            batch.outcome = []
        elif not self._give_tasks(batch, entry.order, must=not ahead):
            self._full = True
            return False
        self._next = None
        self._batches.append(batch)
        return True

    def _is_due(self, entry: Entry) -> bool:
        """For a live source: a run ends with its lap, and waits for the tasks that the last run has left."""
        lap = entry.order.lap if entry.order else entry.after.lap - 1
        return lap == self._first_lap and not any(batch.gone for batch, _ in self._running.values())

    def _give_tasks(self, batch: Batch, order: Order, *, must: bool) -> bool:
        """False, with nothing done, if the batch does not fit in memory."""
        forecast, rows = self.forecast, order.rows
        cut = self._cut(order)
        layout = self._layout_for(order)
        form = Form.ROWS if layout else Form.SAMPLES if len(cut) > 1 else Form.BATCH
        spares = [forecast.spare(form, stop - first) for first, stop in cut]
        in_place = layout.size(rows) if layout else 0
        collated = forecast.spare(Form.BATCH, rows) if form is Form.SAMPLES else 0
        size = sum([slot_size(size) for size in (in_place, collated, *spares) if size])
        inline = 0 if size else forecast.inline(rows)
        # Batches from before sizes were known have reserved nothing, and the slow path takes two copies.
        self._unsized = [each for each in self._unsized if each.outcome is None and not each.gone]
        owed = 2 * size * len(self._unsized)
        if not must and self._ring.used + self._inline + owed + size + inline > self._ring.limit:
            return False
        if forecast.row_seconds is None:
            self._unsized.append(batch)
        # Enough that as many calls wait as are in flight.
        overlap = 1 + -(-2 * self._in_flight * len(cut) // rows) if self._in_flight else 0
        forecast.fit_window(len(cut), size + inline, overlap)
        self._inline += inline - batch.inline
        batch.inline, batch.layout = inline, layout
        batch.slot = self._reserve(batch, in_place) if in_place else None
        batch.spare = self._reserve(batch, collated) if collated else None
        batch.tasks = [
            self._task(batch, order, first, stop, self._reserve(batch, spare) if spare else None)
            for (first, stop), spare in zip(cut, spares, strict=True)
        ]
        if (seconds := batch.tasks[0].seconds) is not None:
            self._depth = forecast.distance.depth(seconds) + overlap
        for task in batch.tasks if overlap else ():
            task.overlap = overlap
        self._launch(batch)
        return True

    def _cut(self, order: Order) -> list[tuple[int, int]]:
        return list(
            itertools.pairwise(self.forecast.cut(order.rows) if self._splittable else (0, order.rows))
        )

    def _layout_for(self, order: Order) -> Layout | None:
        """None for a batch over the limit, too: the slow path refuses it."""
        layout = self.forecast.layout
        return layout if layout and layout.size(order.rows) <= self._largest_batch else None

    def _launch(self, batch: Batch) -> None:
        for task in batch.tasks:
            self._send(batch, task)

    def _task(self, batch: Batch, order: Order, first: int, stop: int, spare: Slot | None) -> Task:
        per_row = self.forecast.row_seconds
        seconds = None if per_row is None else self.forecast.mean_row_seconds * (stop - first)
        head = next(self._task_ids), self._feed, batch.number, self._settings.recipe
        return Task(*head, order, first, stop, batch.layout, batch.slot, spare, seconds)

    def _send(self, batch: Batch, task: Task) -> None:
        batch.running += 1
        self._running[task.id] = batch, task
        self._tasks.append(task)

    def _back(self, task_id: int) -> tuple[Batch, Task]:
        batch, task = self._running.pop(task_id)
        batch.running -= 1
        self._free_if_unused(batch)
        return batch, task

    def _reserve(self, batch: Batch, size: int) -> Slot:
        batch.slots.append(self._ring.allocate(size))
        return batch.slots[-1]

    def _decide(self, batch: Batch, results: list[tuple[Task, Done]]) -> None:
        order, last = results[0][0].order, results[-1][1]
        forms = {done.form for _, done in results}
        if Form.UNSPLITTABLE in forms:
            self._splittable = False
            self._give_tasks(batch, order, must=True)
            return
        batch.forgiven = [fault for _, done in results for fault in done.forgiven]
        if results[0][0].rows:  # scattered, and so neither in order nor all ahead of a fault
            kept = [each for each in batch.forgiven if not last.fault or each.row < last.fault.row]
            batch.forgiven = sorted(kept, key=lambda each: each.row)
        batch.ended = last.ended
        if last.tallies:
            batch.tallies = functools.reduce(add_tallies, [done.tallies for _, done in results], None)
        if last.reuse:
            batch.reuse = Reuse.sum([done.reuse for _, done in results])
        if last.fault or Form.BATCH in forms:
            batch.outcome = [last]
        elif forms == {Form.ROWS}:
            batch.outcome = [done for _, done in results]
        elif forms == {Form.NOTHING} or (last.ended and self._settings.drop_last):
            batch.outcome = []
        else:
            self._collate(batch, order, [part_of(task, done) for task, done in results if done.count])

    def _collate(self, batch: Batch, order: Order, parts: list[Part]) -> None:
        size = 0 if batch.spare else self.forecast.spare(Form.BATCH, order.rows)
        if size and self._has_room(batch, size):
            batch.spare = self._reserve(batch, size)
        task = self._task(batch, order, 0, order.rows, batch.spare)
        batch.collating = task.id
        self._send(batch, replace(task, parts=parts, seconds=None))

    def _deliver_decided(self) -> None:
        while self._batches and (self._batches[0].outcome is not None or self._bring_forward()):
            batch = self._batches.popleft()
            if batch.ended and batch.order:
                # A Callback ran out: what was planned after this batch is past its end.
                batch.after = Cursor(batch.order.lap + 1)
                self._restart(batch.after)
            self._deliver(batch)

    def _bring_forward(self) -> bool:
        """Where order does not matter, puts a decided batch first. Cursors keep their order, and so count."""
        if self._settings.in_order or (batch := self._first_decided()) is None:
            return False
        cursors = [each.after for each in self._batches]
        self._batches.remove(batch)
        self._batches.appendleft(batch)
        for each, after in zip(self._batches, cursors, strict=True):
            each.after = after
        return True

    def _first_decided(self) -> Batch | None:
        return next((batch for batch in self._batches if batch.order and batch.outcome is not None), None)

    def _deliver(self, batch: Batch) -> None:
        delivery = Delivery(
            self.run, batch.after, forgiven=batch.forgiven, reuse=batch.reuse, tallies=batch.tallies
        )
        for done in batch.outcome or ():
            delivery.form, delivery.fault, delivery.first_item = done.form, done.fault, done.first_item
            delivery.count += done.count
            delivery.size += done.size
            if done.blob is not None and done.fault is None:
                delivery.blobs.append(done.blob)
        if delivery.form is Form.ROWS and batch.layout:
            delivery.layout, delivery.slot = batch.layout, batch.slot
            delivery.size += batch.layout.row_bytes * delivery.count
            if delivery.blobs and batch.tasks and batch.tasks[0].rows:
                delivery.rows = tuple([row for task in batch.tasks for row in task.rows])
        delivery.repeated, delivery.order = batch.repeated, batch.order
        slots = delivery.slots()
        batch.slots = [slot for slot in batch.slots if slot not in slots]
        self._untaken.append((slots, batch.inline))
        batch.inline = 0
        self._drop(batch)
        self.delivered += 1
        self._deliveries.append(delivery)

    def _drop(self, batch: Batch) -> None:
        batch.gone = True
        self._inline -= batch.inline
        self._free_if_unused(batch)

    def _free_if_unused(self, batch: Batch) -> None:
        if batch.gone and not batch.running:
            while batch.slots:
                self._ring.free(batch.slots.pop())
