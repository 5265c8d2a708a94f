"""Large samples stay on their worker until it has collated them."""

from itertools import islice

import numpy as np
import pytest
from coordination import PATIENCE
from sources import SLOW, Indexed

pytestmark = pytest.mark.of_the_transport

SWOLLEN = 8  # by then, sizes are known


def test_a_collated_batch_that_had_no_room_in_the_ring_is_made_again(pod, load, journal):
    def collate(samples):
        number = int(samples[0][0]) // 4
        journal.note(f"collated {number}")
        return np.full(3 << 20 if number == SWOLLEN else 20_000, number, np.uint8)

    source = Indexed(4 * (SWOLLEN + 6), lambda index: np.full(20_000, index, np.uint8), 2 * SLOW)
    loader = load(source, 4, collate=collate, memory=2 << 20, prefetch=6, cluster=pod.address)
    batches = iter(loader)
    taken = list(islice(batches, SWOLLEN - 1))
    loader.block_till_ready_async_prefetch(PATIENCE)  # so that the large result finds the ring in use
    taken += batches
    assert [np.unique(batch).tolist() for batch in taken] == [[number] for number in range(SWOLLEN + 6)]
    assert journal.count(f"collated {SWOLLEN}") > 1
