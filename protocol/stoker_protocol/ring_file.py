"""A ring's file, kept in step with its books."""

import os

from stoker_protocol import shared_memory
from stoker_protocol.messages import Slot
from stoker_protocol.ring import Ring


class RingFile:
    """`fd` stays the caller's."""

    def __init__(self, fd: int, limit: int) -> None:
        self.books = Ring(limit)
        self.punched: set[int] = set()  # offsets, until the owner clears them
        self._fd = fd
        self._size = os.fstat(fd).st_size

    def fit(self) -> None:
        """Call it between any change to the books and the use of a slot."""
        books = self.books
        while books.shed:
            slot = books.shed.pop()
            shared_memory.punch(self._fd, slot.offset, slot.size)
            self.punched.add(slot.offset)
        if books.end > self._size:
            self._size = sum(shared_memory.region_of(books.end - 1))
            os.ftruncate(self._fd, self._size)

    def move_in(self, fd: int, size: int, slot: Slot) -> None:
        """Copies the start of a file into a slot, and closes it."""
        self.fit()
        os.lseek(self._fd, slot.offset, os.SEEK_SET)
        moved = 0
        with open(fd, "rb"):
            while moved < size:
                if not (count := os.sendfile(self._fd, fd, moved, size - moved)):
                    raise EOFError("a blob is shorter than announced")
                moved += count
