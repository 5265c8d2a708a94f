"""A worker and a trainer without processes, which act in whatever order a test draws."""

from msgspec.structs import replace

from stoker.receiver.messages import Settings
from stoker_protocol.messages.orders import Mark, Read, Recipe, Tails
from stoker_protocol.messages.tasks import Done, Form, Layout, Lost, Slot

ROW_BYTES = 10_000
LAYOUT = Layout(b"", ROW_BYTES, (ROW_BYTES,))


def settings(batch_size=4, **changes):
    base = Settings(
        recipe=Recipe(seed=0, shuffle=False, batch_size=batch_size, rank=0, on_error="raise", sharded=False),
        drop_last=False,
        rank=0,
        world=1,
        unsharded_ranks=1,
        even=True,
        has_steps=False,
        sampled=False,
        supplied=False,
        length=None,
        workers=2,
        prefetch=None,
        memory=1 << 30,
        largest_batch=1 << 36,
        sample_timeout=None,
    )
    return replace(base, **changes)


class World:
    """Samples are their positions, or (stream, position). Slots really hold them, so that a slot that is
    reused too early shows as a wrong sample."""

    def __init__(self, scheduler, *, ends=None, misfits=(), seconds=0.1):
        self.scheduler = scheduler
        self.ends = ends or {}  # where each stream, or the Callback (None), runs out
        self.misfits = misfits  # positions that do not match the layout
        self.seconds = seconds
        self.tasks = []
        self.deliveries = []
        self.kept = []  # (delivery, its samples)
        self.memory = {}
        self.most_ahead = 0

    def advance(self):
        tasks, deliveries = self.scheduler.advance()
        self.tasks += tasks
        self.deliveries += deliveries
        self.most_ahead = max(self.most_ahead, len(self.deliveries))
        writable = {slot.offset for task in self.tasks for slot in (task.slot, task.spare) if slot}
        for delivery in [*self.deliveries, *(delivery for delivery, _ in self.kept)]:
            assert not writable & {slot.offset for slot in delivery.slots()}, "a task may write to a delivery"
        for delivery, samples in self.kept:
            assert self.read(delivery) == samples, "a kept batch changed"

    def seek(self, cursor):
        self.scheduler.seek(self.scheduler.run + 1, cursor)
        stale, self.deliveries = self.deliveries, []
        self.scheduler.took(0, [slot.offset for delivery in stale for slot in delivery.slots()])
        self.advance()

    def take(self):
        delivery = self.deliveries.pop(0)
        self.kept.append((delivery, self.read(delivery)))
        self.scheduler.took(1, [])
        self.advance()
        return self.kept[-1]

    def release(self, index):
        delivery, _ = self.kept.pop(index % len(self.kept))
        self.scheduler.took(0, [slot.offset for slot in delivery.slots()])
        self.advance()

    def crash(self, index, row=0):
        task = self.tasks.pop(index % len(self.tasks))
        self.scheduler.lost(Lost(task.id, row, "was killed", ""))
        self.advance()

    def finish(self, index):
        task = self.tasks.pop(index % len(self.tasks))
        self.scheduler.done(self.run(task))
        self.advance()

    def read(self, delivery):
        if delivery.form is Form.ROWS:
            return [self.memory[delivery.slot.offset, row] for row in range(delivery.count)]
        return self.memory[delivery.blobs[0].offset] if delivery.blobs else []

    def run(self, task):
        order, done = task.order, Done(task.id, seconds=self.seconds * (task.stop - task.first))
        if task.parts is not None:
            return self.put(task, done, Form.BATCH, [s for part in task.parts for s in self.part(task, part)])
        stream = order.stream if isinstance(order, Read) else None
        positions = range(order.start + task.first, order.start + task.stop)
        samples = [p if stream is None else (stream, p) for p in positions if p < self.ends.get(stream, 1e18)]
        done.ended = len(samples) < len(positions)
        loose = done.ended or (stream is not None and order.tail)
        if stream is not None and not loose:
            done.mark = Mark(positions.stop)
        if task.layout and not loose and not any(p in self.misfits for p in positions):
            self.memory.update({(task.slot.offset, task.first + row): s for row, s in enumerate(samples)})
            done.form, done.count = Form.ROWS, len(samples)
            return done
        if not samples:
            return done
        done.layout = LAYOUT
        return self.put(
            task, done, Form.BATCH if len(samples) == order.rows and not loose else Form.SAMPLES, samples
        )

    def part(self, task, part):
        if part.form is Form.ROWS:
            return [self.memory[task.slot.offset, row] for row in range(part.first, part.stop)]
        samples = self.memory[part.blob.offset]
        return samples[part.first : part.stop] if isinstance(task.order, Tails) else samples

    def put(self, task, done, form, samples):
        done.form, done.count, done.size = form, len(samples), 2 * ROW_BYTES * len(samples)
        fits = isinstance(task.spare, Slot) and task.spare.size >= done.size
        done.blob = task.spare if fits else self.scheduler.spill_slot(task.id, done.size)
        self.memory[done.blob.offset] = samples
        return done

    def step(self, random):
        """Does one thing that can be done. Returns a delivery and its samples if that was to take one."""
        choices = ["finish"] * 3 * bool(self.tasks) + ["take"] * bool(self.deliveries)
        assert choices, "the scheduler is stuck"
        choice = random.choice(choices + ["release"] * bool(self.kept) + ["crash"] * bool(self.tasks))
        if choice == "take":
            return self.take()
        index = random.randrange(1000)
        if choice == "crash":
            self.crash(index, row=random.randrange(10**9))  # never the same sample twice
        else:
            getattr(self, choice)(index)
        return None
