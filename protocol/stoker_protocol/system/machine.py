"""How much of this machine a process may use."""

import contextlib
import functools
import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

from stoker_protocol.limits import MAX_BATCH_BYTES
from stoker_protocol.system import launchers


def usable_cores(root: Path = Path("/")) -> int:
    """The cores in the affinity mask, or the cgroup's CPU quota if that is less."""
    return max(1, math.ceil(min(len(os.sched_getaffinity(0)), _quota(root))))


def core_share(root: Path = Path("/")) -> int:
    """This rank's part of what the ranks on this node have together. So cores that the launcher has bound
    to one rank are not divided again, while a socket that it has bound to several is."""
    found = launchers.placement()
    together = math.ceil(min(found.cores or len(launchers.launchers_mask(found)), _quota(root)))
    return max(1, min(usable_cores(root), together // found.on_node))


def core_limit(root: Path = Path("/")) -> str | None:
    """Words for what keeps this process from the machine's other cores, if anything does, and the cure."""
    allowed, quota, cores = len(os.sched_getaffinity(0)), _quota(root), os.cpu_count() or 1
    if quota < allowed:
        return f"the cgroup's CPU quota allows {quota:g} of the machine's {cores} cores. Raise the CPU limit"
    if allowed < cores:
        return (
            f"the affinity mask allows this process {allowed} of the machine's {cores} cores. Widen it "
            "(taskset, srun --cpus-per-task, mpirun --bind-to none)"
        )
    return None


@functools.cache
def usable_memory(root: Path = Path("/")) -> int:
    """The machine's bytes of memory, or the cgroup's limit if that is less."""
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder in _cgroups(root, "memory"):
        words = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if words and words[0].isdigit():
            size = min(size, int(words[0]))
    return size


def largest_batch() -> int:
    """The limit on one batch's bytes."""
    return min(MAX_BATCH_BYTES, usable_memory(), largest_file())


@functools.cache
def largest_file() -> int:
    """`ulimit -f`, which holds for files in memory too, and counts their holes."""
    most, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return sys.maxsize if most < 0 else most


def largest_ring() -> int:
    """The rest of its file is for slots of other sizes, the gaps between regions, and what the user keeps."""
    return largest_file() // 4


def memory_share() -> int:
    """A quarter of this rank's share of the machine's memory."""
    return usable_memory() // (4 * launchers.placement().on_node)


def allow_all_descriptors() -> None:
    with contextlib.suppress(OSError, ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _quota(root: Path) -> float:
    """In cores."""
    cores = math.inf
    for folder in _cgroups(root, "cpu"):
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, int(words[0]) / int(words[1]))
    return cores


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, under version 1 or 2: any of them may set the limit."""
    for line in _words(root / "proc/self/cgroup", "\n"):
        _, names, path = line.split(":", 2)
        if not names or controller in names.split(","):
            group = Path(path.lstrip("/"))
            for part in (group, *group.parents):
                yield root / "sys/fs/cgroup" / names / part


def _words(path: Path, separator: str | None = None) -> list[str]:
    try:
        return [word for word in path.read_text().split(separator) if word]
    except OSError:
        return []
