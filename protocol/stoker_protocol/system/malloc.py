"""Has malloc keep the memory that a process frees and is about to need again."""

import ctypes
import os

from stoker_protocol.system.syscalls import libc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")


def keep_freed_memory() -> None:
    """Left alone, glibc gives back large blocks as they are freed, and every page of the next one faults."""
    tuned = any(name in os.environ for name in _SETTINGS) or "malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if not tuned and (mallopt := getattr(libc, "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)


class _Statistics(ctypes.Structure):
    _fields_ = (("others", ctypes.c_int * 9), ("keepcost", ctypes.c_int))


def kept_bytes() -> int:
    """Free memory at the top of the heap, which malloc could give back at once."""
    if not hasattr(libc, "mallinfo"):
        return 0
    return max(int(ctypes.CFUNCTYPE(_Statistics)(("mallinfo", libc))().keepcost), 0)
