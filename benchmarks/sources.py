"""The datasets, the same for every contestant.

Spawned and remote workers import this module, so it imports neither torch nor pandas.
"""

import io
import os
import time
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

ENDLESS = 10**9  # a length that no trial gets to the end of


class Cycle:
    """A source of any length that serves its `items` in rotation, each with its index as the label."""

    def __init__(self, items: Any, length: int = ENDLESS) -> None:
        self.items = items
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.items[index % len(self.items)], index


class Ready(Cycle):
    """Ready-made 3x224x224 uint8 images, few enough to stay in the CPU's cache."""

    def __init__(self, length: int = ENDLESS) -> None:
        super().__init__(
            np.random.default_rng(0).integers(256, size=(7, 3, 224, 224), dtype=np.uint8), length
        )


class Tiny(Cycle):
    """16 float32 and a label."""

    def __init__(self, length: int = ENDLESS) -> None:
        super().__init__(np.random.default_rng(0).random((1000, 16), dtype=np.float32), length)


class Jpeg(Cycle):
    """scikit-image's photographs as 500x375 JPEGs in memory, decoded and resized to 224x224 by Pillow."""

    def __init__(self) -> None:
        names = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")
        super().__init__([self.encode(name) for name in names])

    @staticmethod
    def encode(name: str) -> bytes:
        encoded = io.BytesIO()
        with Image.open(str(files("skimage") / "data" / name)) as image:
            image.convert("RGB").resize((500, 375)).save(encoded, "JPEG", quality=90)
        return encoded.getvalue()

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        encoded, label = super().__getitem__(index)
        with Image.open(io.BytesIO(encoded)) as image:
            return np.array(image.resize((224, 224), Image.Resampling.BILINEAR)), label


class Skewed(Cycle):
    """Sleeps a lognormal time (median 50 ms, sigma 0.5), or 1 s for 5% of samples, fixed by the index."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        seconds = rng.lognormal(np.log(0.05), 0.5, size=480)
        seconds[rng.choice(len(seconds), len(seconds) // 20, replace=False)] = 1.0
        super().__init__(seconds)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        seconds, label = super().__getitem__(index)
        time.sleep(seconds)
        return np.zeros(16, np.float32), label


class Slow(Cycle):
    """Sleeps, and tells in which process and from when to when."""

    def __init__(self, seconds: float) -> None:
        super().__init__([seconds])

    def __getitem__(self, index: int) -> tuple[int, float, float]:
        started = time.monotonic()
        time.sleep(self.items[0])
        return os.getpid(), started, time.monotonic()


class Sleepy(Tiny):
    """Tiny samples that each take `seconds`, and no CPU."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        time.sleep(self.seconds)
        return super().__getitem__(index)


class Noisy(Cycle):
    """Touches the file MARK in the working directory, sleeps, and draws 64 kB from numpy.random."""

    MARK = "sample-begun"

    def __init__(self, seconds: float) -> None:
        super().__init__([seconds])

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        Path(self.MARK).touch()
        time.sleep(self.items[0])
        return np.random.random(8000), index


class Strings(Cycle):
    """Distinct paths that take 84 bytes each in a pickle."""

    def __init__(self, count: int) -> None:
        super().__init__([f"/data/{number:071}.jpg" for number in range(count)], count)

    def __getitem__(self, index: int) -> tuple[int, int]:
        return len(self.items[index]), index


class Costly(Strings):
    """Strings whose set-up also sleeps.

    In the working directory, each set-up adds a byte to the file BEGUN, and then the time to FINISHED.
    """

    BEGUN, FINISHED = "set-ups-begun", "set-ups-finished"

    def __init__(self, count: int, seconds: float) -> None:
        with open(self.BEGUN, "ab") as begun:
            begun.write(b".")
        super().__init__(count)
        time.sleep(seconds)
        with open(self.FINISHED, "a") as finished:
            finished.write(f"{time.monotonic()}\n")


class Frame(Cycle):
    """Rows of a pandas frame. Each time it is pickled, in any process, it adds a byte to the file `tally`."""

    def __init__(self, frame: Any, tally: str) -> None:
        super().__init__(frame, len(frame))
        self.tally = tally

    def __getitem__(self, index: int) -> tuple[float, int]:
        return self.items.iloc[index]["price"], index

    def __reduce__(self) -> tuple[Any, ...]:
        with open(self.tally, "ab") as tally:
            tally.write(b".")
        return Frame, (self.items, self.tally)
