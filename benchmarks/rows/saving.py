"""A stream with a shuffle buffer of 10,000 documents, under `resume="state"` and under `resume="replay"`.

Each document has 200 tokens, and the stream's state holds the buffer. The time is for a whole number of
saves.
"""

import random
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

import stoker
from benchmarks.contestants import STOKER
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner, Values

REPLAY, EVERY_BATCH = 'resume="replay"', "save_every=1"
BATCH_SIZE = 8


class Buffered:
    def __init__(self, documents: int) -> None:
        self.buffer = [_document(number) for number in range(documents)]
        self.read = documents

    def __iter__(self) -> Iterator[Any]:
        while True:
            at = random.randrange(len(self.buffer))
            document, self.buffer[at] = self.buffer[at], _document(self.read)
            self.read += 1
            yield np.array(document)

    def state_dict(self) -> dict[str, Any]:
        return {"buffer": self.buffer, "read": self.read}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer, self.read = state["buffer"], state["read"]


def _document(number: int) -> list[int]:
    return list(range(number, number + 200))


def measure(runner: Runner) -> list[Figure]:
    documents, save_every = (100, 10) if runner.quick else (10_000, 1000)
    results = runner.compare(trial, [STOKER, REPLAY, EVERY_BATCH], documents=documents, save_every=save_every)
    return [
        versus(results, "ms", REPLAY, Target("value", "<=", 1), label="ms a batch, save_every=1000"),
        Figure(f"ms a batch, {EVERY_BATCH}", results[EVERY_BATCH]["ms"]),
    ]


def trial(contestant: str, documents: int, save_every: int) -> Values:
    every = 1 if contestant == EVERY_BATCH else save_every
    options: dict[str, Any] = {} if contestant == REPLAY else {"resume": "state", "save_every": every}
    source = stoker.Streams(lambda *_: Buffered(documents), 1, **options)
    count = max(10, 3 * every)
    with stoker.Loader(source, BATCH_SIZE, workers=1) as loader:
        batches = iter(loader)
        next(batches)
        started = time.perf_counter()
        for _ in islice(batches, count):
            pass
        return {"ms": (time.perf_counter() - started) / count * 1e3}
