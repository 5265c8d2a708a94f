"""The compiled seeding leaves each generator as its own `seed` does."""

import random

import numpy as np
import pytest

from stoker_worker.executor import seeding, twister_states
from stoker_worker.executor.seeding import Seeder

pytestmark = pytest.mark.skipif(seeding.Segments is None, reason="Stoker was installed without a C compiler")


def draws(held):
    """A second normal draw is kept for the next call, and must not outlast a seeding."""
    python, numpy = [random, held["python"]], [np.random, held["legacy"], held["other"], held["modern"]]
    return [(each.gauss(0, 1), each.getrandbits(32 * 700)) for each in python] + [
        (each.standard_normal(), each.random(700).tolist()) for each in numpy
    ]


@pytest.mark.parametrize("count", [1, 5, 16])
def test_each_segment_draws_as_after_a_plain_seeding(count):
    held = {
        "python": random.Random(),
        "legacy": np.random.RandomState(),
        "other": np.random.RandomState(np.random.PCG64()),
        "modern": np.random.default_rng(),
    }
    seeder, seeds = Seeder({"source": held}), [random.Random(n).getrandbits(64) for n in range(count)]
    with seeder.preserved():
        keys = seeder.segments(range(2 * count), list(range(0, 2 * count, 2)), seeds)
        found = [(key, draws(held)) for key in keys]
        expected = []
        for number, seed in enumerate(seeds):
            seeder.seed(seed)
            expected += [(2 * number, draws(held)), (2 * number + 1, draws(held))]
    assert found == expected
    assert sum(len(entry) > 3 for entry in seeder._plan) == 4  # both globals, and the two like them


@pytest.mark.parametrize("seed", [0, 1, 2**32 - 1, 2**32, 2**64 - 1])
def test_python_takes_a_seed_of_one_word_or_of_two(seed):
    generator = random.Random()
    entry = (None, 0, 0, *twister_states.place_of(generator))
    undone = seed * pow(seeding._ODD, -1, 2**64) % 2**64
    assert list(seeding.Segments((entry,), ["key"], [0], [undone])) == ["key"]
    assert generator.getstate() == random.Random(seed).getstate()


def test_a_bit_generator_that_is_replaced_is_seeded_in_its_place():
    seeder, original = Seeder({}), np.random.get_bit_generator()
    with seeder.preserved():
        keys = seeder.segments(range(2), [0, 1], [5, 6])
        next(keys)
        np.random.set_bit_generator(np.random.MT19937())
        try:
            next(keys)
            found = np.random.random()
        finally:
            np.random.set_bit_generator(original)
        seeder.seed(6)
        assert found == np.random.random()
