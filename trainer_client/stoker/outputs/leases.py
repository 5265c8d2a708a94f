"""The trainer's view of a ring. A slot is the user's for as long as any array on it lives."""

import os
import select
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from stoker.launch import receiver_handle
from stoker_protocol.arrays import Array
from stoker_protocol.messages.tasks import INLINE_BYTES, Slot
from stoker_protocol.ring import memfd
from stoker_protocol.ring.memfd import PAGE, RingView

_all: "weakref.WeakSet[Leases]" = weakref.WeakSet()


class _Lease(weakref.ref):  # type: ignore[type-arg]
    """Watches the array that every array of a batch has as its base."""

    __slots__ = ("forks", "slot", "view")
    slot: Slot
    view: memoryview
    forks: list["_Fork"]


class _Fork:
    """A child that was forked while the user held batches. It shares their memory until it ends."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()

    def lives(self) -> bool:
        if self.reader >= 0:
            poller = select.poll()
            poller.register(self.reader)
            if poller.poll(0):
                self.close_reader()
        return self.reader >= 0

    def close_reader(self) -> None:
        reader, self.reader = self.reader, -1
        if reader >= 0:
            os.close(reader)


class Leases:
    def __init__(self) -> None:
        self._ring = RingView(memfd.create("ring", memfd.FIRST_REGION))
        receiver_handle.private.add(self._ring)
        self.gauges = memfd.map_file(self._ring.fd, PAGE).cast("q")
        self.released: deque[int] = deque()  # offsets; any thread may append, from a collection
        self.shed: set[int] = set()  # offsets of slots that have lost their pages, for whoever pins them
        self._held: dict[int, _Lease] = {}
        self._forks: list[_Fork] = []
        self._with_forks: list[_Lease] = []  # dropped here, and perhaps not there
        self._owner = os.getpid()
        self._closed = False
        _all.add(self)

    @property
    def fd(self) -> int:
        return self._ring.fd

    def take(self, slot: Slot, size: int, *, copy_small: bool = True) -> Array:
        """The slot's bytes, of which `size` matter. A small batch is copied, so keeping it costs no page."""
        view = self._ring.view(slot)
        if size <= INLINE_BYTES and copy_small:
            memory = np.frombuffer(bytearray(view[:size]), np.uint8)
            self.released.append(slot.offset)
            return memory
        memory = np.frombuffer(view, np.uint8)
        lease = self._held[slot.offset] = _Lease(memory, self._dropped)
        lease.slot, lease.view, lease.forks = slot, view, []
        return memory

    def release(self, slots: list[Slot]) -> None:
        """For a batch that the user never gets. A slot that was taken ahead goes when its memory is
        dropped."""
        self.released.extend([slot.offset for slot in slots if slot.offset not in self._held])

    def collect(self) -> list[int]:
        """The slots that can be reused, each reported once."""
        for _ in range(len(self._with_forks)):
            self._settle(self._with_forks.pop(0))
        return [self.released.popleft() for _ in range(len(self.released))]

    def close(self) -> None:
        """Gives back every page but those of the batches that the user holds."""
        self._closed = True
        end = PAGE
        kept = [*self._held.copy().values(), *self._with_forks]
        for slot in sorted((lease.slot for lease in kept), key=lambda slot: slot.offset):
            memfd.punch(self.fd, end, slot.offset - end)
            end = slot.offset + slot.size
        memfd.punch(self.fd, end, os.fstat(self.fd).st_size - end)
        self._ring.close()
        self.gauges = memoryview(bytearray(self.gauges)).cast("q")
        self._with_forks.clear()
        living = [fork for fork in self._forks if fork.lives()]
        for fork in living:
            fork.close_reader()
        for lease in kept:
            lease.forks = [fork for fork in lease.forks if fork in living]

    def _dropped(self, lease: _Lease, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """A batch that lasts until Python exits, as DDP's does, finds the globals of modules gone."""
        if not exiting() and os.getpid() == self._owner:
            del self._held[lease.slot.offset]
            self._settle(lease)

    def _settle(self, lease: _Lease) -> None:
        if self._closed:
            # Pages that a fork may see go when the last mapping does.
            if not lease.forks:
                memfd.punch_view(lease.view)
        elif lease.forks and any(fork.lives() for fork in lease.forks):
            self._with_forks.append(lease)
        else:
            self.released.append(lease.slot.offset)

    def before_fork(self) -> _Fork | None:
        held = self._held.copy().values()
        if not held or os.getpid() != self._owner:
            return None
        fork = _Fork()
        for lease in held:
            lease.forks = [fork, *(other for other in lease.forks if other.reader >= 0)]
        if self._closed:
            fork.close_reader()
        self._forks = [fork, *(other for other in self._forks if other.lives())]
        return fork


_forking = threading.local()


def _before_fork() -> None:
    _forking.forks = [fork for leases in list(_all) if (fork := leases.before_fork())]


def _in_parent() -> None:
    while _forking.forks:
        os.close(_forking.forks.pop().writer)


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent)
