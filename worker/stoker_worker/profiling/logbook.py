"""One `memfd` on each machine, to which all profiled processes append. What they wrote outlives a crash."""

import contextlib
import os
import socket
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from stoker_protocol.adapting import Adapter
from stoker_protocol.arrays import Array
from stoker_protocol.ring import memfd
from stoker_protocol.system import machine
from stoker_worker.process import stopping
from stoker_worker.profiling.events import Event

BALLAST, CORES = -1, -2
_BALLAST_BYTES = 1 << 20
_CHUNK_BYTES = 4 << 20
_encode = msgspec.json.Encoder().encode


class Cores(NamedTuple):
    """Workers that name the same `place` share their cores."""

    place: str
    usable: int


Page = tuple[str, float, bytes, bool]


class Logbook:
    """`run` tells one profile from another. On a worker it is a source, which the trainer reads by offset."""

    def __init__(self, run: str, on_worker: bool) -> None:
        self._fd = memfd.create(_name(run, _server() if on_worker else 0), 0)
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    def read(self, offset: int) -> Page:
        """Its path, its machine's clock, a chunk, and whether more follows."""
        chunk = os.pread(self._fd, _CHUNK_BYTES, offset)
        return self.path, time.monotonic(), chunk, len(chunk) == _CHUNK_BYTES

    def __getitem__(self, key: int) -> Page | Cores | Array:
        """BALLAST is there to measure the link."""
        if key == CORES:
            return cores()
        return np.broadcast_to(np.uint8(1), _BALLAST_BYTES) if key == BALLAST else self.read(key)

    def close(self) -> None:
        os.close(self._fd)


class Opener(Adapter):
    """The Factory's target that makes a worker's logbook."""

    name = "profiler's logbook"

    def __call__(self, run: str) -> Logbook:
        return Logbook(run, True)


class Pen:
    """Appends to this machine's logbook, which is at one of `paths`."""

    def __init__(self, run: str, paths: Iterable[str]) -> None:
        found = {}
        for path in paths:
            with contextlib.suppress(OSError):
                found[os.readlink(path)] = path
        for server in (_server(), 0):
            if own := found.get(f"/memfd:stoker-{_name(run, server)} (deleted)"):
                self.fd = os.open(own, os.O_WRONLY | os.O_APPEND)
                return
        raise RuntimeError("the profile has ended, or this worker has restarted since it began")

    def write(self, event: Event) -> None:
        """On a line of its own, even behind half a line of a stack dump."""
        if stopping.asked:  # the report is of how things stood when the profile ended
            return
        os.write(self.fd, b"\n%b\n" % _encode(event))

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def close(self) -> None:
        os.close(self.fd)


def cores() -> Cores:
    place = [socket.gethostname(), str(sorted(os.sched_getaffinity(0)))]
    for path in ("/proc/sys/kernel/random/boot_id", "/proc/self/cgroup"):
        with contextlib.suppress(OSError):
            place.append(Path(path).read_text())
    return Cores(" ".join(place), machine.usable_cores())


def _name(run: str, server: int) -> str:
    return f"profile-{run}-{server}"


def _server() -> int:
    """The pid of the worker that runs this job, since a machine may have several. A job is a session."""
    try:
        return int(Path(f"/proc/{os.getsid(0)}/stat").read_bytes().rpartition(b")")[2].split()[1])
    except OSError:
        return 0
