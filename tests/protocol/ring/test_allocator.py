"""The ring's bookkeeping."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from stoker_protocol.ring.allocator import Allocator
from stoker_protocol.ring.memfd import PAGE, region_of


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from("aaflt"), st.integers(1, 40 << 20)), max_size=80))
def test_slots_never_overlap_and_free_memory_stays_within_the_limit(events):
    ring, used, lent = Allocator(64 << 20), [], []
    for event, number in events:
        if event == "a":
            used.append(ring.allocate(number))
            assert used[-1].size >= number
        elif event == "f" and used:
            ring.free(used.pop(number % len(used)))
        elif event == "l" and used:
            lent.append(used.pop(number % len(used)))
            ring.lend(lent[-1])
        elif event == "t" and lent:
            ring.take_back(lent.pop(number % len(lent)).offset)
        end = PAGE
        for slot in sorted(used + lent + ring.shed, key=lambda slot: slot.offset):
            assert slot.offset >= end and slot.offset % PAGE == 0
            end = slot.offset + slot.size
            assert end <= sum(region_of(slot.offset))
        ring.shed.clear()
        assert ring.used == sum(slot.size for slot in used)
        assert ring.warm <= max(0, ring.limit - ring.used) or not used


def test_steady_use_settles_on_the_same_slots():
    ring = Allocator(1 << 30)
    offsets = set()
    for round_ in range(1000):
        slot = ring.allocate(1_000_000 + 100 * round_)
        offsets.add(slot.offset)
        ring.lend(slot)
        ring.take_back(slot.offset)
    assert len(offsets) <= 2 and not ring.shed


def test_slots_of_ever_new_sizes_stay_within_the_room():
    ring, used, sizes = Allocator(512 << 20, room=2 << 30), [], random.Random(0)
    for _ in range(3000):
        size = sizes.randrange(1, 128 << 20)
        while ring.used + size > ring.limit:
            ring.free(used.pop(0))
        used.append(ring.allocate(size))
        end = PAGE
        for slot in sorted(used + ring._warm, key=lambda slot: slot.offset):
            assert slot.offset >= end
            end = slot.offset + slot.size
            assert end <= min(sum(region_of(slot.offset)), ring.end)
        assert ring.end <= 2 << 30
