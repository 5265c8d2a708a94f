"""Who has which slot of a ring. It only counts: its owner sizes the file, and punches what it sheds."""

import itertools
import sys
from collections import Counter, defaultdict

from stoker_protocol.messages.tasks import Slot
from stoker_protocol.ring.memfd import PAGE, region_of

_SPARE_SLOTS = 128


def slot_size(size: int) -> int:
    """One of eight sizes for each doubling, so that batches of varying size can reuse each other's slots."""
    step = max(PAGE, 1 << max(0, size.bit_length() - 4))
    return max(1, -(-size // step)) * step


class Allocator:
    """A slot is in use, lent to the user, warm (free, with its pages) or cold (free, without them).

    Warm slots save a page fault for every 4 KiB. They fill what slots in use leave of `limit`.
    """

    def __init__(self, limit: int, room: int = sys.maxsize) -> None:
        """`room` is the most that its file may be."""
        self.limit = limit
        self._room = room // PAGE * PAGE
        self._gaps: list[Slot] = []  # free, with no pages, and not of a slot's size
        self.used = 0
        self.warm = 0
        self.end = PAGE  # the first page has the gauges
        self.shed: list[Slot] = []  # whose pages the owner must give back, before it sends more tasks
        self._holders: dict[int, int] = {}
        self._lent: dict[int, Slot] = {}
        self._warm: list[Slot] = []  # the one freed last, and so the likeliest to be in cache, comes last
        self._cold: defaultdict[int, list[Slot]] = defaultdict(list)
        self._transfers: Counter[int] = Counter()
        self._freed_in_transfer: set[int] = set()
        self._tainted: set[int] = set()

    def allocate(self, size: int) -> Slot:
        """Never refuses: the scheduler decides what may exceed the limit."""
        size = slot_size(size)
        slot = self._take_warm(size) or (self._cold[size].pop() if self._cold[size] else self._extend(size))
        self._holders[slot.offset] = 1
        self.used += slot.size
        self._trim(0)
        return slot

    def share(self, slot: Slot) -> None:
        """It takes one more `free`."""
        self._holders[slot.offset] += 1

    def free(self, slot: Slot) -> None:
        self._holders[slot.offset] -= 1
        if not self._holders[slot.offset]:
            self._leave_budget(slot)
            self._keep_warm(slot)

    def lend(self, slot: Slot) -> None:
        self._leave_budget(slot)
        self._lent[slot.offset] = slot

    def set_aside(self, slot: Slot) -> None:
        """For a slot that something may yet write to. It loses its pages, and is never used again."""
        self._leave_budget(slot)
        self.shed.append(slot)

    def begin_transfer(self, slot: Slot) -> None:
        """A transfer may write to it, so whoever frees it, it is not used again until `end_transfer`."""
        self._transfers[slot.offset] += 1

    def end_transfer(self, slot: Slot, *, tainted: bool = False) -> None:
        """`tainted` if a write was cut off: the slot's next user then gets other pages."""
        if tainted:
            self._tainted.add(slot.offset)
        self._transfers[slot.offset] -= 1
        if not self._transfers[slot.offset]:
            del self._transfers[slot.offset]
            if slot.offset in self._freed_in_transfer:
                self._freed_in_transfer.remove(slot.offset)
                self._keep_warm(slot)

    def take_back(self, offset: int) -> None:
        self._keep_warm(self._lent.pop(offset))

    def _leave_budget(self, slot: Slot) -> None:
        del self._holders[slot.offset]
        self.used -= slot.size

    def _take_warm(self, size: int) -> Slot | None:
        for index in range(len(self._warm) - 1, -1, -1):
            found = self._warm[index].size
            if found == size or (size < found <= 2 * size and self.used + found <= self.limit):
                self.warm -= found
                return self._warm.pop(index)
        return None

    def _keep_warm(self, slot: Slot) -> None:
        if slot.offset in self._transfers:
            self._freed_in_transfer.add(slot.offset)
            return
        if slot.offset in self._tainted:
            self._tainted.remove(slot.offset)
            self._make_cold(slot)
            return
        self._warm.append(slot)
        self.warm += slot.size
        # The next batch is about to want this one, even if a batch alone is over the limit.
        self._trim(keep=0 if self.used else 1)

    def _trim(self, keep: int) -> None:
        """Spare slots beyond _SPARE_SLOTS are what a user let go of all at once, or of a size gone by."""
        while len(self._warm) > keep and (
            self.used + self.warm > self.limit or len(self._warm) > len(self._holders) + _SPARE_SLOTS
        ):
            slot = self._warm.pop(0)
            self.warm -= slot.size
            self._make_cold(slot)

    def _make_cold(self, slot: Slot) -> None:
        self._cold[slot.size].append(slot)
        self.shed.append(slot)

    def _extend(self, size: int) -> Slot:
        while self.end + size > (stop := sum(region_of(self.end))) and stop <= self._room:
            self._gaps.append(Slot(self.end, stop - self.end))
            self.end = stop
        if self.end + size > self._room and (slot := self._from_gaps(size)):
            return slot
        while self.end + size > sum(region_of(self.end)):  # beyond the room, which the owner reports
            self.end = sum(region_of(self.end))
        self.end += size
        return Slot(self.end - size, size)

    def _from_gaps(self, size: int) -> Slot | None:
        """Slots keep their sizes, so many sizes fill a file that `ulimit -f` bounds. This joins the free
        ones."""
        if self.end < self._room:
            self._gaps.append(Slot(self.end, self._room - self.end))
            self.end = self._room
        while True:
            self._join_gaps()
            fitting = [gap for gap in self._gaps if gap.size >= size]
            if fitting or not self._warm:
                break
            self.warm -= self._warm[0].size
            self._make_cold(self._warm.pop(0))
        if not fitting:
            return None
        gap = min(fitting, key=lambda gap: gap.size)
        self._gaps.remove(gap)
        self._gaps.append(Slot(gap.offset + size, gap.size - size))
        return Slot(gap.offset, size)

    def _join_gaps(self) -> None:
        free = [*self._gaps, *itertools.chain.from_iterable(self._cold.values())]
        self._cold.clear()
        self._gaps = []
        for gap in sorted((gap for gap in free if gap.size), key=lambda gap: gap.offset):
            last = self._gaps[-1] if self._gaps else None
            if last and last.offset + last.size == gap.offset != region_of(gap.offset)[0]:
                self._gaps[-1] = Slot(last.offset, last.size + gap.size)
            else:
                self._gaps.append(gap)
