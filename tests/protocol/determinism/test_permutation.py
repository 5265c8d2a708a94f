"""The shuffle is a permutation, looks random, and never changes."""

from collections import Counter

import numpy as np
import pytest

from stoker_protocol.determinism import buckets
from stoker_protocol.determinism.permutation import shuffled


@pytest.mark.parametrize("length", [1, 2, 3, 100, 4096, 4097, 10_000, 65_537])
def test_it_is_a_permutation_that_can_be_entered_anywhere(length):
    order = shuffled(length, 7, 3, 0, length)
    assert sorted(order) == list(range(length))
    assert shuffled(length, 7, 3, length // 3, length // 2) == order[length // 3 : length // 2]


def test_it_takes_any_length_in_constant_memory():
    length = 2**62
    indices = shuffled(length, 0, 0, length - 5000, length)
    assert len(set(indices)) == 5000 and length / 2 < max(indices) < length


def test_small_orders_are_equally_likely():
    counts = Counter(tuple(shuffled(4, 0, lap, 0, 4)) for lap in range(2400))
    assert len(counts) == 24
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 50  # chi-squared, 23 degrees


def test_neighbours_and_epochs_are_unrelated():
    first, second = (np.array(shuffled(50_000, 1, lap, 0, 50_000)) for lap in range(2))
    for left, right in ((first, np.arange(50_000)), (first, second), (first[1:], first[:-1])):
        assert abs(np.corrcoef(left, right)[0, 1]) < 0.02
    # A class-sorted dataset of 10 classes: batches of 100 must vary as random draws do.
    counts = np.array([np.bincount(batch // 5000, minlength=10) for batch in first.reshape(-1, 100)])
    assert 8.3 < counts.var() < 9.7


@pytest.mark.parametrize("length", [1, 7, 4096, 4097, 1_281_167, 2**62])
def test_the_receiver_follows_the_shuffle_without_numpy(length):
    for start in (0, max(0, length - 50)):
        place = length, 2**64 - 1, 3, start, min(length, start + 50)
        assert buckets.shuffled(*place) == shuffled(*place)
