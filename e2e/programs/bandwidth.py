"""bandwidth.py POD...: once each of those pods has served, checks large batches for a while, and reports."""

import json
import logging
import socket
import sys
import time

import numpy as np

import stoker

BATCH, WORDS, SECONDS = 16, 1 << 15, 3


class Numbers:
    """All the numbers from 0 up, 256 KiB of them in each sample."""

    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        return np.arange(index * WORDS, (index + 1) * WORDS), socket.gethostname()


def checked(loader):
    for step, (numbers, pods) in enumerate(loader):
        assert np.array_equal(numbers.ravel(), step * BATCH * WORDS + first_batch), f"batch {step} is wrong"
        yield numbers.nbytes, set(map(str, pods))


logging.basicConfig(level=logging.INFO)
first_batch = np.arange(BATCH * WORDS)
started = time.perf_counter()
with stoker.Loader(Numbers(), BATCH) as loader:
    batches = checked(loader)
    _, pods = next(batches)
    first = time.perf_counter() - started
    while not pods >= set(sys.argv[1:]):
        assert time.perf_counter() - started < 120, f"only {pods} serve"
        pods |= next(batches)[1]
    size, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < SECONDS:
        size += next(batches)[0]
print(json.dumps({"first": first, "rate": size / seconds / 1e6, "pods": sorted(pods)}))
