"""Scheduling for streams, which can only be read in order, and whose ends come unannounced.

Live streams give a batch each in rotation. A stream's short end joins a queue of tails, which becomes a batch
as soon as it is long enough, so only a lap's last batch is short. None of this depends on timing: everything
that changes the order happens when a read is the oldest.

A read starts from the mark that the one before it leaves. To far workers the next few are sent ahead,
chained: such a read goes on from wherever its executor has the stream open. It counts only if that was the
very mark that came before it, and else it is sent again, with that mark. A read whose mark holds a large
state is chained too, however near its worker is, and results and deliveries leave out a state that has not
changed. So each state travels once.
"""

import bisect
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from stoker.receiver.messages import Ahead, Cursor, Settings, Tail
from stoker.receiver.scheduling.batch import Batch
from stoker.receiver.scheduling.plans import Entry
from stoker.receiver.scheduling.scheduler import Scheduler
from stoker_protocol.messages.orders import Mark, Order, Read, Tails
from stoker_protocol.messages.tasks import Blob, Done, Form, Layout, Part, Slot, Task
from stoker_protocol.ring.allocator import Allocator

_ENDED = Mark(ended=True)
_LARGE_STATE = 4096  # characters


class _Rotation:
    """Plans reads. Each one's mark is filled in when the read before it has ended."""

    def __init__(self, streams: range, size: int) -> None:
        self._streams = streams
        self._size = size
        self.live: list[int] = []
        self._cursor = Cursor()
        self._turn = 0
        self._tails: deque[Tail] = deque()

    def seek(self, cursor: Cursor) -> None:
        over = {stream for stream, mark in cursor.marks.items() if mark.ended}
        over.update(tail.stream for tail in cursor.tails)
        self.live = [stream for stream in self._streams if stream not in over]
        self._cursor, self._turn, self._tails = cursor, cursor.turn, deque(cursor.tails)

    def turn_to_least(self, waiting: Callable[[int], int]) -> None:
        """Passes over streams that have more reads waiting than others, or a slow one would fill the
        window."""
        self._turn = min(self.live, key=lambda stream: (waiting(stream), stream < self._turn))

    def next(self) -> Entry | None:
        lap = self._cursor.lap
        if self._tails:
            tail = self._tails.popleft()
            return Entry(Read(lap, tail.rows, tail.stream, Mark(), tail=True), self._cursor)
        if not self.live:
            return None
        stream = self.live[bisect.bisect_left(self.live, self._turn) % len(self.live)]
        self._turn = stream + 1
        return Entry(Read(lap, self._size, stream, Mark()), self._cursor)


@dataclass
class _Held:
    tail: Tail
    blob: Blob | None = None  # None until a tail from a saved state has been read again


@dataclass
class _Reads:
    """One stream's unfinished reads."""

    batches: deque[Batch] = field(default_factory=deque)
    sent: int = 0  # the first so many
    abandoned: set[Batch] = field(default_factory=set)  # chained ones, of which no result will come
    broken: bool = False  # one has missed its stream, as all behind it will. No more are chained to them.
    open: bool = False  # the last read has left the stream open at its mark, as far as is known


class StreamScheduler(Scheduler):
    def __init__(self, feed: int, settings: Settings, streams: int, ring: Allocator) -> None:
        self._size = settings.recipe.batch_size or 1
        self._rotation = _Rotation(range(settings.rank, streams, settings.world), self._size)
        super().__init__(feed, settings, self._rotation, ring, splittable=False)
        self._marks: dict[int, Mark] = {}  # after each stream's last finished read
        self._reads: defaultdict[int, _Reads] = defaultdict(_Reads)
        self._halted = False  # until the next seek
        # As of the last delivery:
        self._lap = self._position = self._turn = 0
        self._changed: dict[int, Mark] = {}
        self._tails: deque[_Held] = deque()
        self._ahead: tuple[Ahead, ...] = ()
        self._told: dict[int, int] = {}  # the digest of each stream's state that the trainer has

    def _could_run_more(self) -> bool:
        return len(self._running) < self._usable_executors() * self._reach()

    def _usable_executors(self) -> int:
        return max(1, min(self.forecast.workers, len(self._rotation.live)))

    def _reach(self) -> int:
        """How many reads a stream may have out."""
        distance, seconds = self.forecast.distance, self.forecast.task_seconds
        if not (distance.chains and seconds and distance.matters(seconds)):
            return 1
        wanted = self._usable_executors() * (1 + math.ceil(distance.in_transit(seconds)))
        return math.ceil(wanted / max(1, len(self._rotation.live)))

    def _restart(self, cursor: Cursor) -> None:
        super()._restart(cursor)
        for held in self._tails:
            if isinstance(held.blob, Slot):
                self._ring.free(held.blob)
        self._marks, self._changed, self._halted = dict(cursor.marks), {}, False
        self._reads.clear()
        self._lap, self._position, self._turn = cursor.lap, cursor.position, cursor.turn
        self._tails, self._ahead = deque(map(_Held, cursor.tails)), cursor.ahead
        self._told = {stream: mark.saved_digest for stream, mark in cursor.marks.items()}

    def _has_credit(self) -> bool:
        """Each stream has only a few reads out, which is limit enough once sizes are known."""
        known = self.forecast.row_seconds is not None
        return not self._halted and (known or len(self._batches) < self.forecast.workers)

    def _admit(self) -> bool:
        if not self._batches and not self._halted and not self._rotation.live and self._all_tails_read():
            if len(self._untaken) >= self.forecast.window:
                return False
            self._next = None
            self._end_lap()
            return True
        order = self._next.order if self._next else None
        if isinstance(order, Read) and not order.tail and order.stream not in self._rotation.live:
            self._next = None
        if not self._settings.in_order and self._rotation.live and not self._next:
            self._rotation.turn_to_least(lambda stream: len(self._reads[stream].batches))
        return super()._admit()

    def _layout_for(self, order: Order) -> Layout | None:
        return None if isinstance(order, Read) and order.tail else super()._layout_for(order)

    def _launch(self, batch: Batch) -> None:
        assert isinstance(batch.order, Read)
        reads = self._reads[batch.order.stream]
        if batch not in reads.batches:
            reads.batches.append(batch)
        elif batch is reads.batches[0]:  # it is being redone
            reads.open = False
            self._send_first(batch)
        else:
            reads.abandoned.add(batch)
        self._send_more(reads)

    def _send_more(self, reads: _Reads) -> None:
        batches = reads.batches
        if batches and not reads.sent:
            reads.sent, reads.broken = 1, False
            self._send_first(batches[0])
        if len(batches) <= reads.sent or reads.broken or self._parked:
            return
        for batch in itertools.islice(batches, reads.sent, max(reads.sent, self._reach())):
            read, before = batch.order, batches[reads.sent - 1].tasks[0].order
            assert isinstance(read, Read)
            if self._lacking_bytes(batch):
                return
            batch.tasks[0].order = replace(read, mark=Mark(before.start + before.rows), chained=True)
            reads.sent += 1
            self._send(batch, batch.tasks[0])

    def _send_first(self, batch: Batch) -> None:
        read, task = batch.order, batch.tasks[0]
        assert isinstance(read, Read)
        read.mark, task.order = self._marks.get(read.stream, read.mark), read
        if self._reads[read.stream].open and len(read.mark.saved or "") > _LARGE_STATE:
            task.order = replace(read, mark=Mark(read.start), chained=True)
        batch.results.clear()
        if size := self._lacking_bytes(batch):
            self._park(batch, task, size)
        else:
            self._send(batch, task)

    def _lacking_bytes(self, batch: Batch) -> int:
        """What it needs, if items have grown since it was admitted."""
        task = batch.tasks[0]
        if task.layout and task.layout == self.forecast.layout:
            return 0
        size = self.forecast.spare(Form.BATCH, task.order.rows)
        return size if size > 2 * sum(slot.size for slot in batch.slots) else 0

    def _decide(self, batch: Batch, results: list[tuple[Task, Done]]) -> None:
        """Results count in their stream's order, so this one may have to wait, or others have waited for
        it."""
        assert isinstance(batch.order, Read)
        reads = self._reads[batch.order.stream]
        while reads.sent and self._settle_first(reads):
            pass
        self._send_more(reads)

    def _settle_first(self, reads: _Reads) -> bool:
        batch = reads.batches[0]
        read, task = batch.order, batch.tasks[0]
        assert isinstance(read, Read)
        done = batch.results.get(task.id)
        if done is None and batch not in reads.abandoned:
            return False
        read.mark = self._marks.get(read.stream, read.mark)
        if done is None or (task.order is not read and done.chained_to != read.mark.fingerprint()):
            reads.abandoned.discard(batch)
            reads.broken, reads.open = True, False
            self._send_first(batch)
            return False
        batch.outcome = [done]
        reads.batches.popleft()
        reads.sent -= 1
        if done.mark is not None and done.fault is None:
            self._marks[read.stream] = done.mark = done.mark.completed_from(read.mark)
            reads.open = True
        elif not read.tail:
            self._rotation.live.remove(read.stream)
            reads.sent = 0
            while reads.batches:
                self._batches.remove(reads.batches[-1])
                self._drop(reads.batches.pop())
        return True

    def _deliver_decided(self) -> None:
        while self._batches and (self._batches[0].outcome is not None or self._bring_forward()):
            batch = self._batches.popleft()
            outcome = batch.outcome or []
            if outcome and outcome[0].fault:
                self._fail(batch)
            elif not isinstance(batch.order, Read):
                self._deliver(batch)
                if batch.after.lap != self._lap:
                    self._restart(batch.after)
                    self._halted = self._settings.one_lap or self._settings.live
            elif outcome[0].mark is None:
                self._hold_tail(batch, batch.order, outcome[0])
            else:
                self._turn = batch.order.stream + 1
                self._note_mark(batch.order.stream, outcome[0].mark)
                batch.after = self._moved(batch.order.rows)
                batch.order = replace(batch.order, mark=batch.order.mark.brief())
                self._deliver(batch)
            if not self._halted and self._all_tails_read() and self._rows_in_tails() >= self._size:
                self._join_tails(self._size)

    def _note_mark(self, stream: int, mark: Mark) -> None:
        self._changed[stream] = mark.brief() if self._told.get(stream) == mark.saved_digest else mark
        self._told[stream] = mark.saved_digest

    def _fail(self, batch: Batch) -> None:
        self._deliver(batch)
        self._halted = True
        while self._batches:
            self._drop(self._batches.pop())

    def _hold_tail(self, batch: Batch, read: Read, done: Done) -> None:
        if isinstance(done.blob, Slot):
            self._ring.share(done.blob)
        self._drop(batch)
        if read.tail:
            next(held for held in self._tails if held.tail.stream == read.stream).blob = done.blob
            return
        self._turn = read.stream + 1
        if done.count:
            self._tails.append(_Held(Tail(read.stream, done.count), done.blob))
        else:
            self._changed[read.stream] = _ENDED

    def _all_tails_read(self) -> bool:
        return all(held.blob is not None for held in self._tails)

    def _rows_in_tails(self) -> int:
        return sum(held.tail.rows - held.tail.used for held in self._tails)

    def _end_lap(self) -> None:
        rows = self._rows_in_tails()
        if rows and not self._settings.drop_last:
            self._join_tails(rows)
        else:
            self._batches.append(Batch(self._next_number(), None, Cursor(), outcome=[]))
        self._batches[0].after = Cursor.of_streams(self._lap + 1, self._ahead)

    def _join_tails(self, rows: int) -> None:
        """Puts a batch of the first `rows` items of the tails ahead of all others."""
        order = Tails(self._lap, self._position, rows)
        batch = Batch(self._batches[0].number - 1 if self._batches else self._next_number(), order, Cursor())
        parts = []
        while rows:
            held = self._tails[0]
            stop = min(held.tail.rows, held.tail.used + rows)
            parts.append(Part(held.tail.used, stop, Form.SAMPLES, held.blob))
            rows -= stop - held.tail.used
            held.tail = replace(held.tail, used=stop)
            if isinstance(held.blob, Slot):
                batch.slots.append(held.blob)
                if stop < held.tail.rows:
                    self._ring.share(held.blob)
            if stop == held.tail.rows:
                self._changed[self._tails.popleft().tail.stream] = _ENDED
        batch.after = self._moved(order.rows)
        self._batches.appendleft(batch)
        self._collate(batch, order, parts)

    def _moved(self, rows: int) -> Cursor:
        self._position += rows
        changed, self._changed = self._changed, {}
        return Cursor(
            self._lap, self._position, self._turn, changed, tuple([held.tail for held in self._tails])
        )
