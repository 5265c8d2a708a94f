"""How near the worker's cgroup is to its limit. Under version 2, Kubernetes then kills the whole
container."""

import contextlib
from pathlib import Path

ROOT = Path("/")
_MARGIN_SHARE, _LARGEST_MARGIN = 0.05, 512 << 20
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")


class ContainerMemory:
    """The nearest cgroup of version 2 that has a limit. False if there is none."""

    def __init__(self, root: Path | None = None) -> None:
        self._folder = _limited_cgroup(root or ROOT)
        self._used = 0
        self.limit = 0
        self.tight = False  # so that it is worth looking often

    def __bool__(self) -> bool:
        return self._folder is not None

    def shortfall(self) -> int:
        """The bytes to free, to keep a margin below the limit. That is wider while memory grows fast."""
        try:
            used = self._read()
        except (OSError, ValueError):  # such as a limit that has been lifted
            self.tight = False
            return 0
        growth, self._used = used - (self._used or used), used
        margin = min(_MARGIN_SHARE * self.limit, _LARGEST_MARGIN)
        margin = max(margin, min(2 * growth, 2 * _MARGIN_SHARE * self.limit))
        self.tight = used + 4 * max(margin, growth) > self.limit
        return max(0, int(used + margin - self.limit))

    def _read(self) -> int:
        """Without the page cache, which the kernel gives up before it kills."""
        assert self._folder
        self.limit = int((self._folder / "memory.max").read_text())
        current = int((self._folder / "memory.current").read_text())
        rows = map(str.split, (self._folder / "memory.stat").read_text().splitlines())
        return current - sum(int(size) for name, size in rows if name in _RECLAIMABLE)


def _limited_cgroup(root: Path) -> Path | None:
    lines = []
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for group in (Path(line[3:].lstrip("/")) for line in lines if line.startswith("0::")):
        for part in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / part
            with contextlib.suppress(OSError):
                if (folder / "memory.max").read_text().strip().isdigit():
                    return folder
    return None
