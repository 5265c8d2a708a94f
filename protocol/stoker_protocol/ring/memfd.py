"""Views of `memfd` memory.

A ring is one sparse file that only grows. It is mapped in regions that double in size, so addresses never
move, and a process needs a handful of mappings and one descriptor however many slots there are.
"""

import ctypes
import functools
import mmap
import os
import re
import weakref
from typing import Any

from stoker_protocol.messages.tasks import Slot
from stoker_protocol.system.syscalls import libc, memfd_create

PAGE = mmap.PAGESIZE
FIRST_REGION = 16 << 20
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_MADV_POPULATE_WRITE = 23
_WORTH_POPULATING = 1 << 20
_MAX_REMEMBERED = 4096
_BLANK = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_PROT_NONE, _MAP_FIXED = 0, 0x10

_barred: set[int] = set()

libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def create(name: str, size: int) -> int:
    fd = memfd_create(f"stoker-{name}")
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd


def map_file(fd: int, size: int, offset: int = 0, *, private: bool = False) -> memoryview:
    """Mapped until the last view of it goes. Unlike `mmap.mmap`, it holds no descriptor."""
    return _map(size, mmap.MAP_PRIVATE if private else mmap.MAP_SHARED, fd, offset)


def map_blank(size: int) -> memoryview:
    return _map(size, _BLANK, -1, 0)


def extent(view: memoryview) -> tuple[int, int]:
    """The address and size of the mapping that a view lies in."""
    memory: Any = view.obj
    return ctypes.addressof(memory), len(memory)


def bar(view: memoryview) -> None:
    """Once its mapping has gone, nothing gets those addresses again, and any access to them fails."""
    _barred.add(extent(view)[0])


def leave_shared_mappings() -> None:
    """For a fork that runs none of its parent's code. They would keep their files' locks and space."""
    with open("/proc/self/maps", "rb") as maps:
        shared = re.findall(rb"^(\w+)-(\w+) ...s (?!.*gconv-modules)", maps.read(), re.MULTILINE)
    for start, stop in shared:
        libc.mmap(int(start, 16), int(stop, 16) - int(start, 16), _PROT_NONE, _BLANK | _MAP_FIXED, -1, 0)


def _unmap(address: int, size: int) -> None:
    if address in _barred:
        _barred.remove(address)
        libc.mmap(address, size, _PROT_NONE, _BLANK | _MAP_FIXED, -1, 0)
    else:
        libc.munmap(address, size)


def _map(size: int, flags: int, fd: int, offset: int) -> memoryview:
    address = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
    if address == ctypes.c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size} bytes of shared memory: {os.strerror(code)}")
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _unmap, address, size).atexit = False
    return memoryview(memory).cast("B")


def punch(fd: int, offset: int, size: int) -> None:
    """Gives pages back to the system. They read as zeros from then on."""
    if size > 0:
        libc.fallocate(fd, _PUNCH_HOLE, offset, size)


@functools.cache
def can_punch() -> bool:
    """gVisor cannot. A file then keeps every page that was ever written, until it is gone."""
    with open(create("probe", PAGE), "rb") as file:
        return not libc.fallocate(file.fileno(), _PUNCH_HOLE, 0, PAGE)


def used_bytes(fd: int, end: int) -> int:
    """The memory of a sparse file that was never written past `end`. gVisor counts its holes too."""
    return min(os.fstat(fd).st_blocks * 512, -(-end // PAGE) * PAGE)


def punch_view(view: memoryview) -> None:
    """As `punch`, for one who has only a view that starts at a page."""
    _advise(view, mmap.MADV_REMOVE)


def populate(view: memoryview) -> None:
    """Mapping a new slot's pages in one go halves their cost. Older kernels fault them one by one."""
    if len(view) >= _WORTH_POPULATING:
        _advise(view, _MADV_POPULATE_WRITE)


def _advise(view: memoryview, advice: int) -> None:
    libc.madvise(ctypes.addressof(ctypes.c_char.from_buffer(view)), len(view), advice)


def region_of(offset: int) -> tuple[int, int]:
    """The start and size of the region that `offset` lies in. No slot crosses a region's end."""
    size = FIRST_REGION << ((offset // FIRST_REGION + 1).bit_length() - 1)
    return size - FIRST_REGION, size


class RingView:
    """One process's view of a ring. Owns `fd`."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._populated: set[int] = set()
        self._regions: dict[int, memoryview] = {}

    def view(self, slot: Slot) -> memoryview:
        start, size = region_of(slot.offset)
        region = self._regions.get(start)
        if region is None:
            region = self._regions[start] = map_file(self.fd, size, start)
        return region[slot.offset - start : slot.offset - start + slot.size]

    def view_to_fill(self, slot: Slot, size: int) -> memoryview:
        """For a writer of its first `size` bytes."""
        view = self.view(slot)
        if size >= _WORTH_POPULATING and slot.offset not in self._populated:
            if len(self._populated) > _MAX_REMEMBERED:
                self._populated.clear()
            self._populated.add(slot.offset)
            populate(view[:size])
        return view

    def close(self) -> None:
        """Views that were handed out stay valid."""
        self._regions.clear()
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    """It leaves the descriptor's own offset alone, which other processes share."""
    view = memoryview(data)
    while len(view):
        count = os.pwrite(fd, view, offset)
        view, offset = view[count:], offset + count
