"""What some processes hold by the kernel's proportional count (PSS), which walks their page tables."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

# Beyond this, mapped files may be data, which the kernel can drop and so must not count.
_SURELY_CODE = 64 << 20
_CODE = re.compile(rb" r-[-x]p .*(?:\.so[.\d]*|/python[\d.]*)\n(?:.*\n){1,8}?Pss: +(\d+)")


def of(pids: Iterable[int]) -> int | None:
    """With their descendants and their libraries, and without shared memory. None if the kernel
    cannot say."""
    sums = {pid: found for pid in _with_descendants(pids) if (found := _sums(pid))}
    if not sums or not all(b"Pss_Anon:" in each for each in sums.values()):
        return None
    files = sum(each[b"Pss_File:"] for each in sums.values())
    if files > _SURELY_CODE:
        files = sum(int(size) << 10 for pid in sums for size in _CODE.findall(_read(pid, "smaps")))
    return files + sum(each[b"Pss_Anon:"] for each in sums.values())


def _with_descendants(pids: Iterable[int]) -> set[int]:
    found: set[int] = set()
    waiting = set(pids)
    while waiting := waiting - found:
        found.add(pid := waiting.pop())
        waiting.update(map(int, _read(pid, f"task/{pid}/children").split()))
    return found


def _sums(pid: int) -> dict[bytes, int]:
    lines = _read(pid, "smaps_rollup").splitlines()[1:]
    return {name: int(size) << 10 for name, size, *_ in map(bytes.split, lines)}


def _read(pid: int, name: str) -> bytes:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes()
    return b""
