"""What the contestants race on, and what limits each workload, which fixes its target beforehand."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from benchmarks import sources
from benchmarks.race import collates
from benchmarks.race.sources import Features, NiceJpeg, Paths, Tokens, Volumes
from stoker_protocol.system import machine

RATE, STALL, FIRST_BATCH = "samples/s", "stall, s", "first batch, s"


def wait_for_gpu() -> None:
    time.sleep(0.06)


def python_then_gpu() -> None:
    """A fixed amount of Python, which holds the GIL, and then a wait, which does not."""
    totals: dict[int, int] = {}
    for number in range(150_000):
        totals[number & 255] = totals.get(number & 255, 0) + number
    time.sleep(0.04)


@dataclass(frozen=True)
class Workload:
    """Every sample is a tuple of arrays that ends with its index."""

    name: str
    title: str
    make_source: Callable[[], Any]
    batch_size: int
    collate: collates.Collate
    limit: Literal["loader", "callback", "step"]
    headline: str = RATE
    step: Callable[[], None] | None = None  # without one, the trainer takes batches as fast as it can
    steps: int | None = None  # a fixed number from a cold start, instead of a time after a warm-up
    loaders: int | None = None  # start this many, and stop when each has given a batch
    fixed_workers: int | None = None

    @property
    def workers(self) -> int:
        return self.fixed_workers or machine.usable_cores()

    @property
    def large(self) -> bool:
        """Whether a batch is megabytes."""
        return self.name in ("ready", "jpeg", "nrrd", "training")

    def collated(self, samples: Sequence[Any]) -> list[np.ndarray]:
        return self.collate(samples, len(samples))


class Batches:
    """A source of whole batches, for the peers that are faster with one call for each."""

    def __init__(self, source: Any, workload: Workload, empty: collates.Empty = np.empty) -> None:
        self.source, self.size, self.collate, self.empty = (
            source,
            workload.batch_size,
            workload.collate,
            empty,
        )

    def __len__(self) -> int:
        return len(self.source) // self.size

    def __getitem__(self, number: int) -> list[np.ndarray]:
        indices = range(number * self.size, (number + 1) * self.size)
        return self.collate(map(self.source.__getitem__, indices), self.size, self.empty)


def _start_up(name: str, title: str) -> Workload:
    source = functools.partial(Paths, 1_000_000)
    return Workload(name, title, source, 64, collates.by_columns, "loader", FIRST_BATCH, None, None, 8, 2)


_ALL = (
    Workload("ready", "Ready images", sources.Ready, 256, collates.by_rows, "loader"),
    Workload("tiny", "Tiny samples", sources.Tiny, 1024, collates.by_columns, "loader"),
    Workload("text", "Padded text", Tokens, 128, collates.padded, "loader"),
    Workload("arrays", "200 arrays", Features, 64, collates.by_columns, "loader"),
    Workload("jpeg", "JPEG", sources.Jpeg, 64, collates.by_rows, "callback"),
    Workload("nrrd", "NRRD volumes", Volumes, 4, collates.by_rows, "callback"),
    # 8 JPEGs a core keep the workers busy for about half of each step, on any machine.
    Workload(
        "training",
        "Training loop",
        NiceJpeg,
        8 * machine.usable_cores(),
        collates.by_rows,
        "step",
        step=python_then_gpu,
    ),
    Workload(
        "skew", "Skew", sources.Skewed, 4, collates.by_rows, "step", STALL, wait_for_gpu, 120, fixed_workers=8
    ),
    _start_up("cold", "Cold start"),
    _start_up("warm", "Warm start"),
)
WORKLOADS = {workload.name: workload for workload in _ALL}
