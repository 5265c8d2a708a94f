"""Reads a pod's data connection into the ring. The control connection says what comes, in order."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from stoker_protocol.messages import Layout, Task
from stoker_protocol.sealing import TAG, Cipher
from stoker_protocol.wire import DATA_FRAME, DATA_WINDOW

# Where the next bytes go, or how many to pass over.
Stretch = memoryview | int


@dataclass
class Transfer:
    stretches: deque[Stretch]
    wanted: Callable[[], bool]  # asked before each frame: once false, the slots may be another task's
    arrived: Callable[[], None]


def row_stretches(task: Task, layout: Layout, slot: memoryview) -> list[Stretch]:
    """From a slot that has only the task's rows, to the batch's."""
    rows = task.stop - task.first
    sent, here = layout.offsets(rows), layout.offsets(task.order.rows)
    if rows == task.order.rows:
        return [slot[: here[-1]]]
    stretches: list[Stretch] = []
    for column, width in enumerate(layout.widths):
        start = here[column] + task.first * width
        stretches += [slot[start : start + rows * width], sent[column + 1] - sent[column] - rows * width]
    return stretches


def size_of(stretch: Stretch) -> int:
    return stretch if isinstance(stretch, int) else len(stretch)


class Inflow:
    """`acknowledge` gets the bytes read so far. Raises ValueError for a frame that does not belong."""

    def __init__(self, key: bytes, acknowledge: Callable[[int], None]) -> None:
        self._cipher = Cipher(key) if key else None
        self._scratch = memoryview(bytearray(DATA_FRAME if key else 0))
        self._acknowledge = acknowledge
        self._transfers: deque[Transfer] = deque()
        self._total = self._acknowledged = 0

    @property
    def expecting(self) -> bool:
        return bool(self._transfers)

    def expect(self, transfer: Transfer) -> None:
        transfer.stretches = deque(filter(size_of, transfer.stretches))
        self._transfers.append(transfer)

    def take(self, frame: memoryview) -> None:
        transfer = self._transfers[0]
        stretches, wanted = transfer.stretches, transfer.wanted()
        size = len(frame) - TAG if self._cipher else len(frame)
        if not 0 < size <= DATA_FRAME or not stretches:
            raise ValueError("a frame of the wrong size")
        self._total += size
        in_place = False
        if self._cipher:
            first = stretches[0]
            in_place = wanted and not isinstance(first, int) and len(first) >= size
            plain = first[:size] if in_place and not isinstance(first, int) else self._scratch[:size]
            self._cipher.open_into(frame, plain)
            frame = plain
        while len(frame):
            if not stretches:
                raise ValueError("more bytes than were announced")
            stretch = stretches.popleft()
            count = min(len(frame), size_of(stretch))
            if wanted and not in_place and not isinstance(stretch, int):
                stretch[:count] = frame[:count]
            if count < size_of(stretch):
                stretches.appendleft(stretch - count if isinstance(stretch, int) else stretch[count:])
            frame = frame[count:]
        if not stretches or self._total - self._acknowledged >= DATA_WINDOW // 4:
            self._acknowledged = self._total
            self._acknowledge(self._total)
        if not stretches:
            self._transfers.popleft()
            if wanted:
                transfer.arrived()
