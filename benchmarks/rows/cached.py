"""JPEG decode with a random crop at batch 50, shuffled, with the decoded images in a `stoker.Cached`.

The first epoch is timed from the end of set-up, and includes filling the cache, so the rate without one is
shown too. Later epochs are the four that follow. "Half" is a cache with room for half of the decoded bytes.
The pool is four `tcp://` workers on loopback, each with room for 30%, and two ranks that take turns.
"""

import io
import time
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import sources, trainer
from benchmarks.contestants import STOKER, WORKERS
from benchmarks.pool import Pool, wait_for
from benchmarks.report import Figure, Target
from benchmarks.runner import Runner, Values

BATCH_SIZE, LATER_EPOCHS, CROP = 50, 4, 224
DECODED_BYTES = 500 * 375 * 3
PODS, POD_SHARE = 4, 0.3
UNCACHED, HALF, POOL = "no cache", "half", "pool"


class Decoded:
    def __init__(self, length: int) -> None:
        self.length, self.encoded = length, sources.Jpeg().items

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        with Image.open(io.BytesIO(self.encoded[index % len(self.encoded)])) as image:
            return np.asarray(image), index


class Cropped(Decoded):
    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return crop(super().__getitem__(index))


def crop(sample: tuple[np.ndarray, int]) -> tuple[np.ndarray, int]:
    image, label = sample
    top, left = (np.random.randint(side - CROP + 1) for side in image.shape[:2])
    return image[top : top + CROP, left : left + CROP], label


def measure(runner: Runner) -> list[Figure]:
    names, length = [STOKER, UNCACHED, HALF, POOL], 200 if runner.quick else 2000
    results = runner.compare(trial, names, once=[HALF, POOL], length=length)
    first, later = results[STOKER]["first"], results[STOKER]["later"]
    return [
        Figure("samples/s, later epochs", later, "first epoch", first, Target("ratio", ">=", 4)),
        Figure("samples/s, later epochs", later, UNCACHED, results[UNCACHED]["later"]),
        Figure("samples/s, first epoch", first, UNCACHED, results[UNCACHED]["first"]),
        Figure("% hits, room for half", results[HALF]["hits"], target=Target("value", ">=", 45)),
        Figure(
            f"% hits, {PODS} workers",
            results[POOL]["hits"],
            "room on one",
            100 * POD_SHARE,
            Target("value", ">=", 95),
        ),
    ]


def trial(contestant: str, length: int) -> Values:
    import stoker

    room = {HALF: 0.5, POOL: POD_SHARE}.get(contestant, 1.05)
    cached = stoker.Cached(Decoded(length), crop, memory=int(room * length * DECODED_BYTES))
    with Pool() as pool:
        if contestant == POOL:
            workers = [pool.start(1) for _ in range(PODS)]
            ranks = [
                pool.warm_loader(workers, cached, BATCH_SIZE, shuffle=True, shard=(n, 2)) for n in (0, 1)
            ]
        else:
            source = Cropped(length) if contestant == UNCACHED else cached
            ranks = [stoker.Loader(source, BATCH_SIZE, shuffle=True, workers=WORKERS)]
        return epochs([pool.enter_context(rank) for rank in ranks], length)


def epochs(loaders: list[Any], length: int) -> Values:
    def rate(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            for batches in zip(*loaders, strict=True):
                trainer.touch(batches[0])
        return count * length / (time.perf_counter() - started)

    def hits() -> int:
        return sum(loader.stats()["cache_hits"] for loader in loaders)

    wait_for("set-up", lambda: all(loader.stats()["setup_seconds"] for loader in loaders))
    first, before = rate(1), hits()
    later = rate(LATER_EPOCHS)
    return {"first": first, "later": later, "hits": 100 * (hits() - before) / (LATER_EPOCHS * length)}
