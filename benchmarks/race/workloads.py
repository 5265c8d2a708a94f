"""What the contestants race on, and what limits each workload, which fixes its target beforehand."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from benchmarks import sources
from benchmarks.race import collates
from stoker_protocol import machine

RATE, STALL, FIRST_BATCH = "samples/s", "stall, s", "first batch, s"


class Volumes(sources.Cycle):
    """128x128x64 int16 volumes with noise, read by pynrrd from gzip files in the working folder."""

    def __init__(self) -> None:
        import nrrd

        super().__init__([str(Path(f"volume-{number}.nrrd").absolute()) for number in range(3)])
        z, y, x = np.ogrid[-1:1:64j, -1:1:128j, -1:1:128j]
        for seed, path in enumerate(self.items):
            if not Path(path).exists():
                tissue = np.random.default_rng(seed).normal(40, 20, (64, 128, 128))
                volume = np.where(x**2 + y**2 + z**2 / 4 < 0.8, tissue, -1000).astype(np.int16)
                nrrd.write(path, volume, {"encoding": "gzip"}, index_order="C", compression_level=6)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        import nrrd

        path, label = super().__getitem__(index)
        return nrrd.read(path, index_order="C")[0], label


class Tokens(sources.Cycle):
    """Tokenised texts of 8 to 2,048 int32 tokens: lognormal, with a median of 256."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        lengths = rng.lognormal(np.log(256), 0.7, 4999).clip(8, 2048).astype(int)
        super().__init__([rng.integers(1, 50_000, length, np.int32) for length in lengths])


class Features(sources.Cycle):
    """200 arrays of 4 to 32 float32, and a label."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        sizes = rng.integers(4, 33, 200)
        super().__init__([[rng.random(size, np.float32) for size in sizes] for _ in range(101)])

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return *self.items[index % len(self.items)], index


class Paths(sources.Strings):
    """A sample is the bytes of one of the strings."""

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return np.frombuffer(self.items[index].encode(), np.uint8).copy(), index


class NiceJpeg(sources.Jpeg):
    """Has any contestant's worker processes give way to the trainer, as Stoker's do by default."""

    def __init__(self) -> None:
        super().__init__()
        self._trainer, self._niceness = os.getpid(), os.nice(0) + 5

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        if os.getpid() != self._trainer:
            os.nice(max(0, self._niceness - os.nice(0)))
        return super().__getitem__(index)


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
