"""One result on its way into the ring."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

from stoker_protocol.messages.tasks import Layout, Task

# Where the next bytes go, or how many to pass over.
Stretch = memoryview | int


class Transfer:
    """`ended` is called once, on the main thread, when this process writes no more: with whether all came.

    It raises ValueError for a result that cannot be trusted.
    """

    def __init__(self, stretches: Iterable[Stretch], ended: Callable[[bool], None] = lambda _: None) -> None:
        self.stretches = deque(filter(size_of, stretches))  # still to come
        self.ended = ended
        self.lock = threading.Lock()  # held from a look at `revoked` until the write is made, or counted
        self.revoked = False
        self.writing = 0  # writes that were left to UCX and have not succeeded

    def revoke(self) -> bool:
        """No write begins from here on. True if none is under way either."""
        with self.lock:
            self.revoked = True
            return not self.writing

    def next_place(self, most: int) -> Stretch:
        """For up to `most` bytes, and never across a stretch's end."""
        stretch = self.stretches.popleft()
        count = min(most, size_of(stretch))
        if count < size_of(stretch):
            self.stretches.appendleft(stretch - count if isinstance(stretch, int) else stretch[count:])
        return count if self.revoked or isinstance(stretch, int) else stretch[:count]


def row_stretches(task: Task, layout: Layout, slot: memoryview, *, padded: bool) -> list[Stretch]:
    """From a slot that has only the task's rows, to the batch's. `padded` if the gaps are sent too."""
    stretches: list[Stretch] = []
    sent = 0
    for own, place, size in task.stretches(layout):
        if padded and own > sent:
            stretches.append(own - sent)
        stretches.append(slot[place : place + size])
        sent = own + size
    if padded:
        stretches.append(layout.offsets(task.stop - task.first)[-1] - sent)
    return stretches


def size_of(stretch: Stretch) -> int:
    return stretch if isinstance(stretch, int) else len(stretch)
