"""Samples what each process holds, and judges whether that stays level."""

import contextlib
import itertools
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.tree import memfd_bytes

MIN_SAMPLES = 12


class Reading(NamedTuple):
    pss: float  # MB of anonymous and shared memory. That of mapped files moves with whatever else runs
    memfd: float  # MB in open memfds, which PSS misses where nobody maps them
    descriptors: float
    mappings: float


SLACK = Reading(pss=1.0, memfd=1.0, descriptors=2, mappings=4)
UNITS = ("MB of PSS", "MB in memfds", "descriptors", "mappings")
RULE = (
    "A process that lives for half the run is judged by its medians in the last three quarters of its life. "
    "It leaks if one rises twice, each time by over "
    + ", ".join(f"{slack:g} {unit}" for slack, unit in zip(SLACK, UNITS, strict=True))
    + "."
)


class Trend(NamedTuple):
    """One process's medians, by quarter."""

    name: str
    quarters: list[Reading]

    def leaks(self) -> list[str]:
        return [
            f"{self.name} leaks: {' -> '.join(f'{value:.1f}' for value in values)} {unit}"
            for values, slack, unit in zip(zip(*self.quarters, strict=True), SLACK, UNITS, strict=True)
            if all(later - earlier > slack for earlier, later in itertools.pairwise(values))
        ]


class Gauges:
    def __init__(self) -> None:
        self.shm_files: set[str] = set()  # all in /dev/shm that a process has had mapped
        self._readings: dict[psutil.Process, list[Reading]] = defaultdict(list)
        self._names: dict[psutil.Process, str] = {}
        self._samples = 0

    def sample(self, processes: Iterable[tuple[str, psutil.Process]]) -> None:
        self._samples += 1
        for name, process in processes:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):  # it has ended
                self._readings[process].append(self._read(process.pid))
                self._names[process] = f"{name} ({process.pid})"

    def trends(self) -> list[Trend]:
        """Of the processes that lived long enough."""
        return [
            Trend(self._names[process], [_median(_quarter(readings, number)) for number in (1, 2, 3)])
            for process, readings in self._readings.items()
            if len(readings) >= max(MIN_SAMPLES, self._samples / 2)
        ]

    def _read(self, pid: int) -> Reading:
        pss = re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
        maps = Path(f"/proc/{pid}/maps").read_text()
        self.shm_files.update(re.findall(r" (/dev/shm/\S+)$", maps, re.MULTILINE))
        return Reading(
            pss=sum(map(int, pss)) * 1024 / 1e6,
            memfd=sum(memfd_bytes(pid).values()) / 1e6,
            descriptors=len(os.listdir(f"/proc/{pid}/fd")),
            mappings=maps.count("\n"),
        )


def _quarter(readings: list[Reading], number: int) -> list[Reading]:
    return readings[number * len(readings) // 4 : (number + 1) * len(readings) // 4]


def _median(readings: list[Reading]) -> Reading:
    return Reading(*map(statistics.median, zip(*readings, strict=True)))
