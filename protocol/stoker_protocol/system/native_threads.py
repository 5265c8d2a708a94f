"""Finds the threads that native libraries have started. A fork lacks them, and may wait for them."""

import array
import bisect
import contextlib
import os
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from stoker_protocol.inspection import origins

_STACK_BYTES = 2048
_LISTINGS = 10
_SETTLE_SECONDS = 0.05
# What every thread's stack passes through.
_COMMON = re.compile(r"/(libc[.-]|libpthread|ld-|libstdc\+\+|libgcc|libm[.-]|libpython|libffi)")
# By a thread's name or its library: those that mend themselves after a fork, that only tidy up, or whose pool
# Stoker ends before a fork (see thread_pools.py).
_SURVIVING = re.compile(
    r"openblas|lib[gi]?omp|libmkl|libtbb|numexpr|blosc|arrow|jemalloc|mimalloc|polars-ooc|cv2|opencv"
    r"|libtorch|libc10"
)


class NativeThread(NamedTuple):
    name: str  # empty unless it has one of its own
    library: str  # below site-packages; empty if it cannot be told


def ids() -> set[int]:
    """Of those that Python did not start. The kernel cuts a listing short at a thread that is just ending."""
    listed: list[str] = []
    for _ in range(_LISTINGS):
        if listed == (listed := os.listdir("/proc/self/task")):
            break
    return set(map(int, listed)) - {each.native_id for each in threading.enumerate()}


def lost_in_a_fork(thread_ids: Collection[int]) -> list[NativeThread]:
    """Those of them that a fork may miss. One that tells nothing of itself gets the benefit of the doubt."""
    if not thread_ids:
        return []
    found, code, own_name = [], _Code(), _name(os.getpid())
    deadline = time.monotonic() + _SETTLE_SECONDS
    for thread_id in sorted(thread_ids):
        with contextlib.suppress(OSError):  # it has ended
            name = _name(thread_id)
            found.append(NativeThread("" if name == own_name else name, code.library_of(thread_id, deadline)))
    return [thread for thread in found if any(thread) and not _survives(thread)]


def described(threads: Iterable[NativeThread]) -> str:
    """As in "av.libs/libavcodec.so (av:h264:df0, av:h264:df1)"."""
    names: dict[str, list[str]] = {}
    for thread in threads:
        names.setdefault(thread.library or "a library", []).extend(filter(None, [thread.name]))
    return "; ".join(
        library + (f" ({', '.join(list(dict.fromkeys(own))[:6])})" if own else "")
        for library, own in names.items()
    )


def _survives(thread: NativeThread) -> bool:
    if thread.library.startswith("tokenizers/"):  # which does without them in a fork, unless told otherwise
        return os.environ.get("TOKENIZERS_PARALLELISM", "").lower() in ("", "0", "false", "off", "no")
    return bool(_SURVIVING.search(f"{thread.name} {thread.library}"))


def _name(thread_id: int) -> str:
    return Path(f"/proc/self/task/{thread_id}/comm").read_text(errors="replace").strip()


class _Code:
    """Where each library's code lies. A sleeping thread's stack has return addresses into its own."""

    def __init__(self) -> None:
        lines = (
            line.split(maxsplit=5) for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        )
        python = os.path.realpath(sys.executable)
        self._places = [
            (int(words[0].partition("-")[0], 16), int(words[0].partition("-")[2], 16), words[5])
            for words in lines
            if len(words) == 6 and "x" in words[1] and words[5][0] == "/" and words[5] != python
            if not _COMMON.search(words[5])
        ]

    def library_of(self, thread_id: int, deadline: float) -> str:
        try:
            while len(call := Path(f"/proc/self/task/{thread_id}/syscall").read_text().split()) < 3:
                if time.monotonic() > deadline:  # it is still running
                    return ""
                time.sleep(0.002)
            with open("/proc/self/mem", "rb", buffering=0) as memory:
                stack = os.pread(memory.fileno(), _STACK_BYTES, int(call[-2], 16) & ~7)
        except OSError:  # as under gVisor
            return ""
        paths = Counter(filter(None, map(self._path_at, array.array("Q", stack))))
        path = paths.most_common(1)[0][0] if paths else ""
        return origins.below_packages(path) or os.path.basename(path)

    def _path_at(self, address: int) -> str | None:
        after = bisect.bisect(self._places, address, key=lambda place: place[0])
        return self._places[after - 1][2] if after and address < self._places[after - 1][1] else None
