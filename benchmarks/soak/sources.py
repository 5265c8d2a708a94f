"""What the soak's trainers load. A sample has its index, and bytes that follow from two random draws."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import stoker

LENGTH = 203  # an epoch ends on a short batch
STREAMS = 3
EXECUTOR_NAME = "soak-executor"
SAMPLE_SECONDS = 0.005  # asleep, so that a fault finds tasks under way

Sample = dict[str, Any]
# From an index and the draws of `stoker.rng()` and of `numpy.random` to a sample.
Maker = Callable[[int, int, int], Sample]


def picture(index: int) -> np.ndarray:
    return np.frombuffer(np.random.default_rng(index).bytes(80 * 80 * 3), np.uint8).reshape(80, 80, 3)


def crop(index: int, own: int, shared: int, whole: np.ndarray | None = None) -> Sample:
    whole, top, left = picture(index) if whole is None else whole, own % 17, shared % 17
    return {"index": index, "data": whole[top : top + 64, left : left + 64], "name": f"{own:x}.jpg"}


def sentence(index: int, own: int, shared: int) -> Sample:
    return {"index": index, "data": np.arange(1 + own % 3000, dtype=np.int32) ^ shared, "name": str(index)}


def draws() -> tuple[int, int]:
    return int(stoker.rng().integers(1 << 30)), int(np.random.randint(1 << 30))


def draw(make: Maker, index: int) -> Sample:
    time.sleep(SAMPLE_SECONDS)
    return make(index, *draws())


class Indexed:
    def __init__(self, make: Maker) -> None:
        self.make = make

    def __len__(self) -> int:
        return LENGTH

    def __getitem__(self, index: int) -> Sample:
        return draw(self.make, index)


class Pictures:
    """The half of `crop` that is cached."""

    def __len__(self) -> int:
        return LENGTH

    def __getitem__(self, index: int) -> tuple[int, np.ndarray]:
        time.sleep(SAMPLE_SECONDS)
        return index, picture(index).copy()


def crop_and_spoil(cached: tuple[int, np.ndarray]) -> Sample:
    """It writes over its argument, which must not reach the cache."""
    index, whole = cached
    sample = crop(index, *draws(), whole.copy())
    whole[:] = 0
    return sample


def stream(number: int, count: int) -> Iterator[Sample]:
    return (draw(crop, index) for index in range(number, LENGTH, count))


def end_to_end(samples: list[Sample]) -> Sample:
    """A collate of the user's own."""
    return {
        "index": np.array([sample["index"] for sample in samples]),
        "data": np.concatenate([sample["data"] for sample in samples]),
        "name": "/".join(sample["name"] for sample in samples),
    }


def name_executor() -> None:
    """A `worker_init`, by which the soak tells executors from other processes."""
    Path("/proc/self/comm").write_text(EXECUTOR_NAME)
