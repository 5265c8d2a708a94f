"""Which jobs go when memory or disk is short, and which an edit has replaced. It does no I/O."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from stoker_protocol.messages.tasks import Manifest

# So that undoing an edit finds its job warm, also where training and validation share a name.
_REPLACED_KEPT = 2
_GROWING_BYTES = 4 << 20


class Candidate(Protocol):
    manifest: Manifest
    size: int
    used: float
    replaced_by: str | None  # the author whose edit has left it without any

    @property
    def priority(self) -> float: ...

    @property
    def growth(self) -> int: ...


J = TypeVar("J", bound=Candidate)


def is_edit(old: Manifest, new: Manifest) -> bool:
    """Jobs that differ only in their data, as the folds of one data set do, are no edits of each other."""
    before, after = _code_of(old), _code_of(new)
    return old.name == new.name and any(after.get(name, digest) != digest for name, digest in before.items())


def idle_in_order(idle: Iterable[J]) -> list[J]:
    """The first to go comes first."""
    return sorted(idle, key=lambda job: (job.replaced_by is None, job.priority, job.used))


def long_replaced(idle: Iterable[J]) -> list[J]:
    """Those that go even if there is room."""
    seen: Counter[tuple[str | None, str]] = Counter()
    found = []
    for job in sorted(idle, key=lambda job: -job.used):
        seen[job.replaced_by, job.manifest.name] += 1
        if job.replaced_by is not None and seen[job.replaced_by, job.manifest.name] > _REPLACED_KEPT:
            found.append(job)
    return found


def over_the_bound(jobs: Sequence[J], memory: int) -> J:
    """The one to end when the jobs in use outgrow `memory`. None makes way for one that cannot fit anyway."""
    return min(jobs, key=lambda job: (job.size <= memory, job.priority, -job.size))


def near_the_limit(jobs: Sequence[J], shortfall: int) -> list[J]:
    """Those to end before the kernel kills them all: the one that grows, unless lower priorities make room.

    If none grows, the memory is another process's, or will do.
    """
    growing = max(jobs, key=lambda job: job.growth, default=None)
    if growing is None or growing.growth < _GROWING_BYTES:
        return []
    chosen = []
    for job in sorted(jobs, key=lambda job: (job.priority, -job.size)):
        if job.priority < growing.priority and shortfall > 0:
            chosen.append(job)
            shortfall -= job.size
    return chosen if shortfall <= 0 else [growing]


def _code_of(manifest: Manifest) -> dict[str, str]:
    parts = manifest.parts
    keyed = {f"under {parts['key']}": parts.get("source's code", "")} if "key" in parts else {}
    return manifest.code | manifest.script | keyed
