"""The sources that only the race uses."""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import sources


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


class CostlyPaths(Paths):
    """Its set-up also waits, as for a listing of a bucket. That takes no CPU, so ranks can wait at once."""

    def __init__(self, count: int, seconds: float) -> None:
        super().__init__(count)
        time.sleep(seconds)


class NiceJpeg(sources.Jpeg):
    """Has any contestant's worker processes give way to the trainer, as Stoker's do by default."""

    def __init__(self) -> None:
        super().__init__()
        self._trainer, self._niceness = os.getpid(), os.nice(0) + 5

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        if os.getpid() != self._trainer:
            os.nice(max(0, self._niceness - os.nice(0)))
        return super().__getitem__(index)
