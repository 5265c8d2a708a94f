"""Sources that several tests share. Spawned workers import this module, so it imports no framework."""

import os
import random
import signal
import time

import numpy as np

import stoker

SLOW = 0.01  # seconds a sample: enough for batches to be split over executors
MODULE_GENERATOR = np.random.default_rng()


class Indexed:
    """Sample `i` is `fn(i)`, by default `i` itself."""

    def __init__(self, length, fn=int, delay=0.0):
        self.length, self.fn, self.delay = length, fn, delay

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.delay:
            time.sleep(self.delay)
        return self.fn(index)


class Noting(Indexed):
    """Notes each index under "sample"."""

    def __init__(self, length, journal, fn=int):
        super().__init__(length, fn)
        self.journal = journal

    def __getitem__(self, index):
        self.journal.note("sample", index)
        return super().__getitem__(index)


class EpochAware(Indexed):
    """Sample `i` is `100 * epoch + i`."""

    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return 100 * self.epoch + super().__getitem__(index)


class Watched(Indexed):
    """Notes each time it is pickled. Samples are the ids of the executor and of its parent."""

    def __init__(self, length, journal):
        super().__init__(length, lineage)
        self.journal = journal

    def __getstate__(self):
        self.journal.note("pickled")
        return self.__dict__


class SetUpWhenUnpickled(Indexed):
    """Does its set-up in `__setstate__`, as DALI's users do. Sample `i` is `i * i`."""

    def __init__(self, length, journal):
        super().__init__(length)
        self.journal, self.table = journal, None

    def __setstate__(self, state):
        self.__dict__.update(state)
        self.journal.note("set-up")
        self.table = np.arange(self.length) ** 2

    def __getitem__(self, index):
        return self.table[index]

    def __call__(self, info):
        return self[info.idx_in_epoch]


class Jitter:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __call__(self):
        return self.generator.random()


def closure_over_generator():
    generator = random.Random()
    return lambda: generator.random()


class Augmented(Indexed):
    """Draws from each kind of generator that Stoker seeds, but torch's. None has a seed of its own."""

    def __init__(self, length, fn=int, delay=0.0):
        super().__init__(length, fn, delay)
        self.python = random.Random()
        self.generator = np.random.default_rng()
        self.legacy = np.random.RandomState()
        self.philox = np.random.Generator(np.random.Philox())
        self.transforms = {"train": [Jitter(), Jitter()]}
        self.closure = closure_over_generator()

    def __getitem__(self, index):
        # The normal and 32-bit draws leave a spare value behind, which seeding has to clear.
        draws = {
            "stoker.rng": stoker.rng().random(),
            "random": random.random(),
            "random.gauss": random.gauss(0, 1),
            "numpy.random": np.random.random(),
            "numpy.random.normal": np.random.normal(),
            "Random": self.python.random(),
            "Random.gauss": self.python.gauss(0, 1),
            "Generator": self.generator.random(),
            "Generator.integers": int(self.generator.integers(2**32, dtype=np.uint32)),
            "RandomState.normal": self.legacy.normal(),
            "Philox": self.philox.random(),
            "first transform": self.transforms["train"][0](),
            "second transform": self.transforms["train"][1](),
            "closure": self.closure(),
            "global": MODULE_GENERATOR.random(),
        }
        return {"index": super().__getitem__(index), "draws": draws}


def pid(_):
    return os.getpid()


def lineage(_):
    return os.getpid(), os.getppid()


def row(index):
    """A sample of 16 KiB that tells its index in every element."""
    return np.full(4096, index, np.int32)


def worker_label(*_):
    """The label of the `workers.Worker` that this runs under, or 0."""
    return int(os.environ.get("WORKER_LABEL", 0))


def traced(index):
    """16 KiB that depend on the index and on two generators, and the label of the worker that made them."""
    return row(index) + stoker.rng().integers(1000, size=4096, dtype="i4") * random.randrange(
        9
    ), worker_label()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def dying_once(journal, *indices):
    """A sample function that kills its executor the first time it sees each of `indices`."""

    def sample(index):
        if index in indices and journal.first_time(f"death-{index}"):
            die()
        return index

    return sample


def failing_at(*indices):
    def decode_sample(index):
        if index in indices:
            raise ValueError(f"corrupt file {index}")
        return index

    return decode_sample


def set_up(journal, length=8):
    journal.note("set-up")
    return Indexed(length, lineage)


def numbered_stream(index, count, length=6):
    return iter(range(100 * index, 100 * index + length))
