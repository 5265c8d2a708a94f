"""Datasets for the differential tests, and a strict comparison of what two loaders give."""

import collections
import math
import random

import numpy as np
import torch
from torch.utils import data

Point = collections.namedtuple("Point", "x name")


def assert_same(ours, theirs, path="batches"):
    assert type(ours) is type(theirs), f"{path} is {type(ours)}, not {type(theirs)}"
    if isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), path
        assert ours.tolist() == theirs.tolist(), path
    elif isinstance(theirs, np.ndarray):
        assert ours.dtype == theirs.dtype and ours.tolist() == theirs.tolist(), path
    elif isinstance(theirs, collections.abc.Mapping):
        assert list(ours) == list(theirs), path
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{path}[{key!r}]")
    elif isinstance(theirs, list | tuple | collections.deque):
        assert len(ours) == len(theirs), path
        for place, (our, their) in enumerate(zip(ours, theirs, strict=True)):
            assert_same(our, their, f"{path}[{place}]")
    else:
        assert ours == theirs, path


class Made(data.Dataset):
    def __init__(self, length, make=int):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def noisy(index):
    return index, torch.rand(()), np.random.random(), random.random()


class Split(data.IterableDataset):
    """Each worker takes a stretch, which it finds out for itself or is given by `give_stretch`."""

    def __init__(self, length, asks=True):
        self.start, self.end, self.asks = 0, length, asks

    def stretch(self, info):
        each = math.ceil((self.end - self.start) / info.num_workers)
        return self.start + info.id * each, min(self.start + (info.id + 1) * each, self.end)

    def __iter__(self):
        info = data.get_worker_info()
        for number in range(*self.stretch(info) if info and self.asks else (self.start, self.end)):
            now = data.get_worker_info()
            yield number, -1 if now is None else now.id


def give_stretch(worker_id):
    info = data.get_worker_info()
    info.dataset.start, info.dataset.end = info.dataset.stretch(info)


class ShuffledAlike(data.IterableDataset):
    """Every worker goes through the same random order, drawn as it goes, and takes its turns."""

    def __init__(self, held):
        self.generator = random.Random(5) if held else None

    def __iter__(self):
        if self.generator is None:
            random.seed(5)
        info, left = data.get_worker_info(), list(range(40))
        for turn in range(40):
            number = left.pop((self.generator or random).randrange(len(left)))
            if info is None or turn % info.num_workers == info.id:
                yield number


class NoisyStream(Split):
    def __iter__(self):
        return (noisy(number) for number, _ in super().__iter__())


def epochs(cls, make_dataset, count=2, between=lambda loader, epoch: None, **options):
    """With the global generator's next draw, which shows that both have drawn as often."""
    torch.manual_seed(3)
    made = {name: value() if name in ("generator", "sampler") else value for name, value in options.items()}
    loader = cls(make_dataset(), **made)
    seen = []
    for epoch in range(count):
        between(loader, epoch)
        batches = iter(loader)
        seen += [torch.rand(1), list(batches)]
    return seen, torch.rand(1)
