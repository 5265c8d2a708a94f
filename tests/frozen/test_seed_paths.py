"""Each generator that a job holds draws what it drew in release 0.1. Its seed follows its path in the job."""

import functools
import random

import numpy as np
import pytest

import stoker


class Holder:
    """Each call draws from a generator of its own."""

    def __init__(self):
        self.own = random.Random()

    def __call__(self, *before):
        return self.own.getrandbits(20) + sum(np.ravel([each for each in before if type(each) is not tuple]))


class Nested:
    shared = random.Random()

    def __init__(self):
        self.parts = [{"first": Holder()}, (Holder(),)]

    def __len__(self):
        return 2

    def __getitem__(self, _):
        return self.parts[0]["first"]() + self.parts[1][0]() + self.shared.getrandbits(20)


def closure():
    inner = Holder()
    return lambda key: inner(key)


def of_globals(_):
    return random.getrandbits(20) + int(np.random.random_sample() * 1e6)


def stream(holder, index, count):
    yield from (holder(), holder())


JOBS = {
    "attributes, items and a class": lambda: (Nested(), {}),
    "a closure": lambda: (stoker.Map([0, 1], closure()), {}),
    "the globals": lambda: (stoker.Map([0, 1], of_globals), {}),
    "stoker.rng": lambda: (stoker.Map([0, 1], lambda _: stoker.rng().bit_generator.random_raw() >> 44), {}),
    "a stream": lambda: (stoker.Streams(functools.partial(stream, Holder()), 1), {}),
    "a collate": lambda: (range(2), {"collate": Holder()}),
    "both halves of a Cached": lambda: (stoker.Cached(Nested(), Holder()), {}),
}
DRAWS = {
    "attributes, items and a class": [2009831, 1153215, 720003, 2175480],
    "a closure": [924083, 52632, 984189, 746280],
    "the globals": [831639, 324991, 906207, 947760],
    "stoker.rng": [776666, 916999, 738699, 1014300],
    "a stream": [978642, 206913, 544646, 59619],
    "a collate": [492070, 200874],
    "both halves of a Cached": [343383, 1955782, 978520, 1646771],
}


def draws(name, workers):
    source, options = JOBS[name]()
    with stoker.Loader(source, 2, seed=7, workers=workers, **options) as loader:
        return [int(draw) for _ in range(2) for batch in loader for draw in np.ravel(batch)]


@pytest.mark.parametrize("name", JOBS)
def test_the_draws_are_as_released(name, workers):
    assert draws(name, workers) == DRAWS[name]
