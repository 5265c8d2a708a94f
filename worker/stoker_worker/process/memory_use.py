"""How much memory a job's processes hold, apart from files and shared memory."""

import functools
import logging
import resource
import time
from pathlib import Path

from stoker_protocol.messages.tasks import Notice
from stoker_protocol.ring import memfd
from stoker_protocol.system import malloc

_WEIGH_SECONDS = 0.25
_WEIGH_SHARE = 0.005  # of the time: weighing walks page tables
_UNWEIGHED_PAGES = 4096


class Scale:
    """An executor's growth. Reference counts dirty the pages that it shares with its template, one by one."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _WEIGH_SECONDS
        self._empty: int | None = None
        self._faults, self._size = _faults(), _own_bytes()

    def growth_if_due(self) -> int | None:
        """The first weighing waits until it is due or many pages are new, since it would delay the first
        batch."""
        if time.monotonic() < self._due and (
            self._empty is not None or _faults() - self._faults < _UNWEIGHED_PAGES
        ):
            return None
        size = self._weigh()
        if self._empty is None:  # it has grown by its new memory, and by the pages that faults have copied
            copied = min((_faults() - self._faults) * memfd.PAGE, _private_bytes())
            self._empty = size - max(0, copied, _own_bytes() - self._size)
        return size - self._empty

    def _weigh(self) -> int:
        started = time.thread_time()
        size = _own_share() - malloc.kept_bytes()
        self._due = _next_due(started)
        return size


class Watched:
    """Another process's resident bytes, by a count that is cheap enough to take often."""

    def __init__(self) -> None:
        self._due = 0.0
        self._size = 0

    def size(self, pid: int | None) -> int:
        try:
            if _kernel_counts_shared_pages():
                resident, shared = _resident_pages(pid)
                return (resident - shared) * memfd.PAGE
            if time.monotonic() >= self._due:
                started = time.thread_time()
                self._size = _share_by_mapping(pid)
                self._due = _next_due(started)
        except OSError:
            return 0
        return self._size


def unkept_bounds() -> Notice | None:
    """A warning, where the kernel lacks what a limit on memory needs."""
    unkept = []
    if not memfd.can_punch():
        unkept.append(
            "take back pages of shared memory, so a loader keeps the most that it has ever used until it is "
            "closed and its batches are gone, which may be more than `memory`"
        )
    if not _kernel_counts_shared_pages():
        unkept.append("tell which pages a fork has copied, so executors are replaced only for new memory")
    text = f"this kernel cannot {'. Nor can it '.join(unkept)}. gVisor is such a kernel"
    return Notice(logging.WARNING, text) if unkept else None


@functools.cache
def _kernel_counts_shared_pages() -> bool:
    """Any process has some, such as its program's."""
    return _resident_pages("self")[1] > 0


def _resident_pages(pid: int | str | None) -> tuple[int, int]:
    """All, and those of files and shared memory."""
    _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    return resident, shared


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _own_bytes() -> int:
    """With all the pages that it shares with its template."""
    resident, shared = _resident_pages("self")
    return (resident - shared) * memfd.PAGE - malloc.kept_bytes()


def _sums() -> dict[bytes, int]:
    """Over all mappings. Linux has them ready from 5.3 on."""
    try:
        lines = Path("/proc/self/smaps_rollup").read_bytes().splitlines()[1:]
    except OSError:
        return {}
    return {name: int(size) << 10 for name, size, *_ in map(bytes.split, lines)}


def _private_bytes() -> int:
    sums = _sums()
    return sums.get(b"Private_Dirty:", 0) - sums.get(b"Pss_Shmem:", 0) - malloc.kept_bytes()


def _own_share() -> int:
    """With pages that forks share counted by their share."""
    try:
        return _sums().get(b"Pss_Anon:") or _share_by_mapping("self")
    except OSError:
        return 0


def _share_by_mapping(pid: int | str | None) -> int:
    size, anonymous = 0, False
    for line in Path(f"/proc/{pid}/smaps").read_bytes().splitlines():
        if not line[:1].isupper():  # a mapping's heading: addresses, access, offset, device, inode
            anonymous = line.split()[4] == b"0"
        elif anonymous and line.startswith(b"Pss:"):
            size += int(line.split()[1]) << 10
    return size


def _next_due(started: float) -> float:
    return time.monotonic() + max(_WEIGH_SECONDS, (time.thread_time() - started) / _WEIGH_SHARE)
