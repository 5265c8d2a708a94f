"""The closed form of a mix."""

import random
from collections import Counter

import pipeline_order
import pytest

from stoker_protocol.determinism.mixing import Mixture


@pytest.mark.parametrize("count", [1, 2, 7, 300])
@pytest.mark.parametrize("start", [0, 10**15])
def test_any_stretch_is_as_defined_and_close_to_its_weights(count, start):
    chance = random.Random(count)
    weights = (5, *(chance.choice([0, 1, 50, 10**6]) for _ in range(count - 1)))
    mixture = Mixture([(0, weights)])
    sources = mixture.sources(start, start + 200)
    assert sources == [
        pipeline_order.source_at(at, list(enumerate(weights))) for at in range(start, start + 200)
    ]
    assert mixture.counts(start, start + 200) == Counter(sources)
    counts = mixture.counts(0, start + 200)
    assert all(
        abs(counts.get(at, 0) * sum(weights) - (start + 200) * weight) < 2 * sum(weights)
        for at, weight in enumerate(weights)
    )


def test_a_stretch_may_span_the_stages_of_a_schedule():
    mixture = Mixture([(0, (1, 0)), (3, (0, 1)), (4, (1, 1))])
    assert mixture.sources(1, 8) == [0, 0, 1, 0, 1, 0, 1]
    assert mixture.counts(1, 8) == {0: 4, 1: 3}
