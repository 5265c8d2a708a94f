"""A ring's file, kept in step with its allocator."""

import os

from stoker_protocol.messages.tasks import Fault, Slot
from stoker_protocol.ring import memfd
from stoker_protocol.ring.allocator import Allocator
from stoker_protocol.system import machine

_FEWEST_MAPPINGS, _MOST_MAPPINGS = 8, 4096


class RingFile:
    """`fd` stays the caller's."""

    def __init__(self, fd: int, limit: int) -> None:
        self.allocator = Allocator(limit, machine.largest_file())
        self.punched: set[int] = set()  # offsets, until the owner clears them
        self.overflow: Fault | None = None  # once the allocator has outgrown the file: use no slot then
        self.fd = fd
        self._size = os.fstat(fd).st_size
        self._mappings: dict[int, memoryview] = {}  # by offset; the one used last comes last
        self._mapping_bytes = 0

    def mapping_of(self, slot: Slot, size: int) -> memoryview:
        """Its first `size` bytes, in a mapping of the slot alone, for a device to register.

        A registration holds pages and not addresses, so a slot that loses its pages gets a new mapping.
        """
        mappings = self._mappings
        view = mappings.pop(slot.offset, None)
        if view is None:
            view = memfd.map_file(self.fd, slot.size, slot.offset)
            memfd.populate(view[:size])
            self._mapping_bytes += slot.size
        mappings[slot.offset] = view
        # Slots that the user keeps are outside the limit, and must not stay locked in memory.
        most = _MOST_MAPPINGS if self._mapping_bytes <= 2 * self.allocator.limit else _FEWEST_MAPPINGS
        if len(mappings) > most:
            self._drop_mapping(next(iter(mappings)))
        return view[:size]

    def drop_mappings(self) -> None:
        while self._mappings:
            self._drop_mapping(next(iter(self._mappings)))

    def _drop_mapping(self, offset: int) -> None:
        self._mapping_bytes -= len(self._mappings.pop(offset, b""))

    def fit(self) -> None:
        """Call it between any change to the allocator and the use of a slot."""
        allocator = self.allocator
        while allocator.shed:
            slot = allocator.shed.pop()
            memfd.punch(self.fd, slot.offset, slot.size)
            self.punched.add(slot.offset)
            self._drop_mapping(slot.offset)
        if allocator.end > self._size:
            self._size = min(sum(memfd.region_of(allocator.end - 1)), machine.largest_file())
            os.ftruncate(self.fd, self._size)
        if allocator.end > self._size:
            self.overflow = Fault(
                f"needs over {self._size >> 20:,} MiB of shared memory for its batches, which is the most "
                "that `ulimit -f` allows. Raise that, or use smaller batches and keep fewer of them"
            )

    def move_in(self, fd: int, size: int, slot: Slot) -> None:
        """Copies the start of a file into a slot, and closes it."""
        self.fit()
        os.lseek(self.fd, slot.offset, os.SEEK_SET)
        moved = 0
        with open(fd, "rb"):
            while moved < size and not self.overflow:
                if not (count := os.sendfile(self.fd, fd, moved, size - moved)):
                    raise EOFError("a blob is shorter than announced")
                moved += count
