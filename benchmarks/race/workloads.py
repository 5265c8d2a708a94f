"""What the contestants race on, with what limits each workload and its target."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from benchmarks import sources
from benchmarks.corpus.documents import TEXT, TOKENS, Documents
from benchmarks.corpus.photographs import Photographs
from benchmarks.race import collates
from benchmarks.race.sources import CostlyPaths, Features, NiceJpeg, Tokens, Volumes
from stoker_protocol.system import machine

RATE, STALL, FIRST_BATCH = "samples/s", "stall, s", "first batch, s"
CUT_OFF = "ranks without a batch"  # only in a trial that was stopped
THREADS, INLINE = "threads", "inline"  # the names of the variants that have no worker processes
TIED, AHEAD, NEAR_CEILING = "tied", "ahead", "near the ceiling"
TIED_NEAR_CEILING, AHEAD_AT_CEILING = "tied, and near the ceiling", "ahead, and at the ceiling"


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
    """Every sample is a tuple of arrays that ends with its index, unless the workload has `data`."""

    name: str
    title: str
    make_source: Callable[[], Any] | None
    batch_size: int
    collate: collates.Collate | None
    limit: Literal["loader", "callback", "step"]
    target: float | str  # a lead over the best peer, or one of the names above
    headline: str = RATE
    step: Callable[[], None] | None = None  # without one, the trainer takes batches as fast as it can
    steps: int | None = None  # a fixed number from a cold start, instead of a time after a warm-up
    loaders: int | None = None  # start this many, and stop when each has given a batch
    fixed_workers: int | None = None
    ranks: bool = False  # each loader is in a process of its own, which must not fork its workers
    peers_from: str | None = None  # in a warm start, the cold one that the peers run instead
    data: Documents | Photographs | None = None  # the files of a pipeline, in place of a source
    column: str | None = None  # of the documents
    depth: int | None = None  # resume after so many batches

    @property
    def unit(self) -> str:
        """Of the headline."""
        return "tokens/s" if self.column and self.headline == RATE else self.headline

    @property
    def start_method(self) -> str:
        return "spawn" if self.ranks else "fork"

    @property
    def slow(self) -> bool:
        """Whether a trial takes many seconds, whatever its clock."""
        return bool(self.steps or self.ranks)

    @property
    def workers(self) -> int:
        return self.fixed_workers or machine.usable_cores()

    @property
    def large(self) -> bool:
        """Whether a batch is megabytes."""
        return self.name in ("ready", "jpeg", "nrrd", "training")

    def shrunk(self) -> "Workload":
        """For a smoke run."""
        small = dataclasses.replace(self, steps=self.steps and 5, loaders=self.loaders and 2, batch_size=4)
        if self.data:
            return dataclasses.replace(small, data=self.data.shrunk(), depth=self.depth and 8)
        if self.loaders:
            return dataclasses.replace(small, make_source=functools.partial(CostlyPaths, 10_000, 0))
        return small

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


def _start_up(name: str, title: str, ranks: bool = False, peers_from: str | None = None) -> Workload:
    return Workload(
        name,
        title,
        functools.partial(CostlyPaths, 1_000_000, 5 if ranks else 0),
        64,
        collates.by_columns,
        "loader",
        AHEAD,
        FIRST_BATCH,
        loaders=8,
        fixed_workers=2,
        ranks=ranks,
        peers_from=peers_from,
    )


def _pipeline(name: str, title: str, target: float | str, column: str | None, **more: Any) -> Workload:
    data, batch_size = (Documents(), 32) if column else (Photographs(), 64)
    limit = "loader" if column == TOKENS else "callback"
    return Workload(name, title, None, batch_size, None, limit, target, data=data, column=column, **more)


_ALL = (
    Workload("ready", "Ready images", sources.Ready, 256, collates.by_rows, "loader", 1.5),
    Workload("tiny", "Tiny samples", sources.Tiny, 1024, collates.by_columns, "loader", 2),
    Workload("text", "Padded text", Tokens, 128, collates.padded, "loader", 1.5),
    Workload("arrays", "200 arrays", Features, 64, collates.by_columns, "loader", 1.5),
    Workload("jpeg", "JPEG", sources.Jpeg, 64, collates.by_rows, "callback", TIED),
    Workload("nrrd", "NRRD volumes", Volumes, 4, collates.by_rows, "callback", TIED),
    # 8 JPEGs a core keep the workers busy for about half of each step, on any machine.
    Workload(
        "training",
        "Training loop",
        NiceJpeg,
        8 * machine.usable_cores(),
        collates.by_rows,
        "step",
        TIED,
        step=python_then_gpu,
    ),
    Workload(
        "skew",
        "Skew",
        sources.Skewed,
        4,
        collates.by_rows,
        "step",
        NEAR_CEILING,
        STALL,
        wait_for_gpu,
        120,
        fixed_workers=8,
    ),
    _start_up("cold", "Cold start"),
    _start_up("warm", "Warm start", peers_from="cold"),
    _start_up("setup", "Costly set-up, cold", ranks=True),
    _start_up("setup-warm", "Costly set-up, warm", ranks=True, peers_from="setup"),
    _pipeline("tokenise", "Parquet text, tokenised and packed", TIED_NEAR_CEILING, TEXT),
    _pipeline("pack", "Ready tokens, packed", 3, TOKENS),
    _pipeline("tar", "JPEGs from tar shards", NEAR_CEILING, None),
    _pipeline("resume", "Resume", AHEAD_AT_CEILING, TEXT, headline=FIRST_BATCH, depth=1000),
)
WORKLOADS = {workload.name: workload for workload in _ALL}
