"""The trainer's end of a feed: asks for batches from a cursor on, and waits for them one by one."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable

from stoker.logs import log, logger
from stoker.reading.connection import Connection
from stoker.reading.key_supplier import KeySupplier
from stoker.receiver.gauges import Gauge, waiting
from stoker.receiver.messages import (
    Count,
    Counted,
    Cursor,
    Delivery,
    Full,
    Seek,
    Settings,
    Took,
    ToReceiver,
    Waiting,
    Why,
)
from stoker.reporting import error_text
from stoker.reporting.status_line import StatusLine
from stoker_protocol.arguments import show
from stoker_protocol.errors import StokerError
from stoker_protocol.messages.tasks import Broken, Notice, Ready, SourceInfo
from stoker_protocol.system.channel import Hangup

LONG_WAIT = 10.0
_ANSWER_SECONDS = 1.0
_STATUS_AFTER_SECONDS = 1.0
_STATUS_SECONDS = 0.25
_REPORT_SECONDS = 0.002  # how long a wait may leave the receiver behind on what was taken
# How long one call may draw keys while it has a batch to return, or nothing to wait for.
_DRAW_SECONDS = 0.0002
_FIRST_DRAW_SECONDS = 0.02


class Feed:
    """One thread at a time, except for `interrupt`.

    Ctrl-C can strike between any two lines. `_head` is None from the moment that something could get lost
    until it is safe, and whoever finds it None starts a new run.
    """

    def __init__(
        self, connection: Connection, settings: Settings, supplier: KeySupplier | None, name: str
    ) -> None:
        self.connection = connection
        self.info: SourceInfo | None = None
        self.live = False  # see Ready
        self.closed = False
        self._supplier = supplier
        self._key_seconds = 0.0
        self._batches_left: float = math.inf  # in this epoch: a sampler is not asked for more
        self._settings = settings
        self._name = name
        self.leases = connection.leases
        self._inbox: deque[Delivery] = deque()
        self._run = 0
        self._head: Cursor | None = None  # where the next delivery starts
        self._taken = 0  # in this run
        self._unreported = 0
        self._failure: Callable[[], StokerError] | None = None
        self._answer: Waiting | None = None
        self._status = StatusLine()
        self._counted: Counted | None = None
        self._cold = True  # nothing has been delivered yet
        self._set_up_step = ""

    @property
    def window(self) -> int:
        return self.leases.gauges[Gauge.WINDOW] or self._settings.first_window

    @property
    def ready(self) -> int:
        gauges = self.leases.gauges
        return max(0, gauges[Gauge.DELIVERED] - self._taken) if gauges[Gauge.RUN] == self._run else 0

    def aim(self, cursor: Cursor, batches_left: float, *, anew: bool = False) -> bool:
        """Makes the next delivery start at `cursor`, and says whether that took a new run.

        With `anew`, a sampler is iterated again.
        """
        supplier, self._batches_left = self._supplier, batches_left
        if seeks := anew or cursor != self._head or bool(supplier and not supplier.stands_at(cursor)):
            self.drop_unread()
            self._run += 1
            self._taken = self._unreported = 0
            if supplier:
                supplier.seek(cursor, anew=anew)
            self._send(Seek(self._run, cursor))
        self._head = cursor
        self._supply(_FIRST_DRAW_SECONDS)
        return seeks

    def take(self, cursor: Cursor, batches_left: float) -> Delivery:
        """The delivery that starts at `cursor`. Its `after` is whole, and its slots are the caller's."""
        self._batches_left = batches_left
        if cursor is not self._head:
            self.aim(cursor, batches_left)
        inbox = self._inbox
        if not inbox and self.connection.wait(0):
            self._read()
        if not inbox:
            with waiting(self.leases.gauges):
                self._wait(lambda: bool(inbox), math.inf)
        self._head = None
        delivery = inbox.popleft()
        after = delivery.after
        if cursor.marks and after.lap == cursor.lap:
            after = delivery.after = after.completed_from(cursor)
        self._taken += 1
        self._unreported += 1
        if self._supplier and (error := self._supplier.taken(delivery.order)):
            raise error
        self._head = None if after.lap != cursor.lap and (self._settings.one_lap or self.live) else after
        self._supply(_DRAW_SECONDS)
        # Tiny batches come by the thousand, and each report wakes the receiver.
        if (
            self._unreported > self.leases.gauges[Gauge.WINDOW] >> 3
            or delivery.size > 1 << 20
            or not self._deep()
        ):
            self.report()
        return delivery

    def peek(self) -> Delivery | None:
        """The next delivery, if it is here."""
        if not self._inbox and self.connection.wait(0):
            self._read()
        return self._inbox[0] if self._inbox else None

    def read_all(self) -> list[Delivery]:
        """The deliveries that are here, and have not been taken."""
        while not self.closed and not self._failure and self.connection.wait(0):
            self._read()
        return list(self._inbox)

    def drop_unread(self) -> None:
        self._head = None
        while self._inbox:
            self.discard(self._inbox.popleft())

    def report(self) -> None:
        """Tells the receiver what the user has taken and let go of."""
        if self._unreported or self.leases.released:
            head, self._head = self._head, None
            count, self._unreported = self._unreported, 0
            self._send(Took(count, self.leases.collect()))
            self._head = head

    def wait_for_set_up(self, deadline: float = math.inf) -> SourceInfo:
        self._wait(lambda: self.info is not None, deadline)
        assert self.info is not None
        return self.info

    def count_records(self) -> Counted:
        """Of a pipeline's files, once."""
        if self._counted is None or self._counted.fault:
            self.wait_for_set_up()
            self._counted = None
            self._send(Count())
            self._wait(lambda: self._counted is not None, math.inf)
        assert self._counted
        return self._counted

    def wait_for_batches(self, count: int, deadline: float) -> None:
        """Or for as many as this lap has, and memory allows."""

        def enough() -> bool:
            lap = self._head.lap if self._head else None
            return len(self._inbox) >= count or any(
                each.fault or each.misfit or each.after.lap != lap or (each.full and each is self._inbox[-1])
                for each in self._inbox
            )

        self._wait(enough, deadline)

    def pop_key_seconds(self) -> float:
        """The time spent drawing keys since the last call."""
        seconds, self._key_seconds = self._key_seconds, 0.0
        return seconds

    def discard(self, delivery: Delivery) -> None:
        self.leases.release(delivery.slots())

    def interrupt(self) -> None:
        """Marks it closed, and wakes a thread that waits."""
        self.closed = True
        self.connection.interrupt()

    def check(self) -> None:
        """Raises what stands in the way of any more batches."""
        if self.closed:
            raise StokerError(f"loader {show(self._name)} is closed")
        if self._failure:
            raise self._failure()

    def _deep(self) -> bool:
        """Whether the window is what limits prefetch, so that a late report costs only a part of it."""
        return self.leases.gauges[Gauge.RING_BYTES] * 2 < self._settings.memory > 1 << 24

    def _wait(self, done: Callable[[], bool], deadline: float) -> None:
        started = time.monotonic()
        ask_at, answer_by = started + LONG_WAIT, math.inf
        report_at = started + _REPORT_SECONDS * bool(self._unreported)
        draw_at = started + _STATUS_AFTER_SECONDS if self._status.enabled and self._cold else math.inf
        try:
            while not done():
                self.check()
                now = time.monotonic()
                if now >= report_at:
                    report_at = math.inf
                    self.report()
                if now >= draw_at:
                    draw_at = now + _STATUS_SECONDS
                    self._status.show(f"loader {show(self._name)}: {now - started:.0f} s, {self._stage()}")
                    self._send(Why())
                wake_at = min(deadline, ask_at, answer_by, report_at, draw_at)
                if self.connection.wait(0 if self._supply(0) else max(1e-3, wake_at - now)):
                    self._read()
                elif time.monotonic() >= deadline:
                    raise TimeoutError(f"loader {show(self._name)} is not ready yet")
                if (now := time.monotonic()) >= ask_at and not done():
                    self._answer, ask_at = None, now + max(LONG_WAIT, min(now - started, 30 * LONG_WAIT))
                    answer_by = min(answer_by, now + min(_ANSWER_SECONDS, LONG_WAIT * 10))
                    self._send(Why())
                if answer_by != math.inf and (self._answer or now >= answer_by):
                    advice = self.connection.advice_on_wait(set_up=self.info is not None)
                    self._log(
                        logging.WARNING, f"has waited {now - started:.0f} s for {self._reason()}{advice}"
                    )
                    answer_by = math.inf
        finally:
            self._status.clear()

    def _reason(self) -> str:
        return error_text.reason_for_wait(self._answer, self._settings.recipe, self.info, self._set_up_step)

    def _stage(self) -> str:
        if self._answer and self._answer.outage:
            return f"waiting for {self._reason()}"
        if self.info:
            return "making the first batch"
        return self._set_up_step or "shipping and setting up the source"

    def _log(self, level: int, text: str) -> None:
        if logger.isEnabledFor(level):
            self._status.clear()
            log(level, self._name, text)

    def _read(self) -> None:
        head, self._head = self._head, None
        try:
            messages = self.connection.receive()
        except Hangup:
            messages = []
            self._hung_up()
        for message in messages:
            if isinstance(message, Delivery):
                self._cold = False
                self.leases.shed.update(message.shed)
                (self._inbox.append if message.run == self._run else self.discard)(message)
            elif isinstance(message, Ready):
                self.info, self.live = message.info, message.live
                self.connection.on_ready()
            elif isinstance(message, Full):
                if message.run == self._run and self._inbox:
                    self._inbox[-1].full = True
            elif isinstance(message, Counted):
                self._counted = message
            elif isinstance(message, Broken):
                self._broken(message)
            elif isinstance(message, Notice):
                if message.set_up_step:
                    self._set_up_step = message.text
                self._log(message.level, message.text)
            else:
                self._answer = message
        self._head = head

    def _broken(self, broken: Broken) -> None:
        original = self.connection.original_error()
        self._failure = lambda: error_text.error_of(self._name, broken, original)
        broken.fault.summary += self.connection.on_broken()

    def _hung_up(self) -> None:
        if not self.closed and not self._failure:
            text = (
                f"loader {show(self._name)} cannot go on: {self.connection.fate()}. refresh() starts it again"
            )
            self._failure = lambda: StokerError(text)

    def _supply(self, seconds: float) -> bool:
        """Draws keys while the window has room: one batch, and then for up to `seconds`. Whether it did."""
        supplier = self._supplier
        if supplier is None or self._head is None or (supplier.on_demand and seconds):
            return False
        head, self._head = self._head, None
        room = min(self.window, self._batches_left if self._settings.sampled else math.inf)
        supplies = []
        started = now = time.perf_counter()
        while supplier.outstanding < room and (supply := supplier.next()):
            supplies.append(supply)
            if (now := time.perf_counter()) >= started + seconds:
                break
        self._key_seconds += now - started
        if supplies:
            self._send(*supplies)
        self._head = head
        return bool(supplies)

    def _send(self, *messages: ToReceiver) -> None:
        try:
            self.connection.send(*messages)
        except Hangup:
            self._hung_up()
        except OSError:
            self.check()  # another thread has closed the loader
            raise
