"""CPU time and memory of this process and all its descendants."""

import contextlib
import ctypes
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import psutil

PR_SET_CHILD_SUBREAPER = 36
LIBC = ctypes.CDLL(None, use_errno=True)


class Tree:
    """Make one before the loader: it adopts orphans from then on, so that none escapes the count."""

    def __init__(self) -> None:
        if LIBC.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
            raise OSError(ctypes.get_errno(), "cannot adopt orphans")
        self._root = psutil.Process()  # also in a fork

    def pids(self) -> list[int]:
        return [self._root.pid, *(child.pid for child in self._root.children(recursive=True))]

    def cpu_share(self, seconds: float) -> float:
        """Sleep, and return the share of one core that the tree used meanwhile."""
        used = self.cpu_clock()
        time.sleep(seconds)
        return used() / seconds

    def cpu_clock(self) -> Callable[[], float]:
        """A function that gives the CPU seconds that the tree has used from now on."""
        before = {pid: cpu_seconds(pid) for pid in self.pids()}

        def used() -> float:
            known = sum(max(0.0, cpu_seconds(pid) - start) for pid, start in before.items())
            return known + sum(cpu_seconds(pid) for pid in self.pids() if pid not in before)

        return used

    def settle(self, seconds: float = 5) -> None:
        """Wait until prefetching has stopped, for so long at most."""
        for _ in range(round(seconds / 0.05)):
            if self.cpu_share(0.05) < 0.02:
                return

    def megabytes(self) -> float:
        """The PSS of anonymous and shared memory.

        Mapped files are left out, since their PSS moves with whatever else runs on the machine. PSS misses
        the pages of a memfd that nobody maps, so the open memfds' own size counts where it is larger.
        """
        pss, memfds = {"Anon": 0, "Shmem": 0}, {}
        for pid in self.pids():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
                for kind, kilobytes in re.findall(r"Pss_(Anon|Shmem): +(\d+)", rollup):
                    pss[kind] += int(kilobytes) * 1024
                memfds |= memfd_bytes(pid)
        return (pss["Anon"] + max(pss["Shmem"], sum(memfds.values()))) / 1e6


def cpu_seconds(pid: int) -> float:
    """From the process's CPU clock, as /proc counts in ticks of 10 ms. 0 for a process that has gone."""
    clock = ctypes.c_int()
    with contextlib.suppress(OSError):
        if LIBC.clock_getcpuclockid(pid, ctypes.byref(clock)) == 0:
            return time.clock_gettime(clock.value)
    return 0.0


def memfd_bytes(pid: int) -> dict[int, int]:
    """The bytes allocated to each memfd that the process has open, by inode."""
    sizes = {}
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(descriptor).startswith("/memfd:"):
                status = descriptor.stat()
                sizes[status.st_ino] = status.st_blocks * 512
    return sizes
