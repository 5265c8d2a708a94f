"""How tasks are cut and addressed so that their work is found again."""

from collections import Counter

from stoker.receiver.messages import Cursor
from stoker.receiver.scheduling.batch import Batch
from stoker.receiver.scheduling.homes import Homes
from stoker_protocol.determinism.buckets import BUCKETS, buckets_of, packed_buckets
from stoker_protocol.determinism.cache_keys import name_of_key
from stoker_protocol.determinism.sample_keys import keys_of
from stoker_protocol.messages.orders import Keys, Recipe, Span
from stoker_protocol.messages.tasks import Done, Fault, Kind, Layout, SourceInfo, Task

RECIPE = Recipe(7, True, 6, 0, "raise", False)


def scattered(number, first, *rows):
    order = Span(0, 0, 6)
    return Task(number, 0, 0, RECIPE, order, first, first + len(rows), None, None, None, None, rows=rows)


def homes_of_all(names):
    homes = Homes()
    homes.set(names)
    return list(map(homes.of_bucket, range(BUCKETS)))


def test_homes_are_even_and_a_lost_worker_moves_only_its_own():
    names = [f"worker tcp://127.0.0.{number}:5000" for number in range(1, 9)]
    before, after = homes_of_all(names), homes_of_all(reversed(names[1:]))
    assert all(0.9 < count * 8 / BUCKETS < 1.1 for count in Counter(before).values())
    assert {old for old, new in zip(before, after, strict=True) if old != new} == {names[0]}


def test_an_index_has_one_home_under_a_shuffle_and_under_a_sampler():
    span = Span(2, 5000, 40)
    keys = keys_of(span, RECIPE, SourceInfo(Kind.INDEXED, "", 9000), 0, 40)
    sampled = Keys(0, 0, 40, b"", packed_buckets(map(name_of_key, keys)))
    assert buckets_of(span, RECIPE, 9000) == buckets_of(sampled, RECIPE, 9000)


def test_a_scattered_batch_waits_only_for_rows_below_its_lowest_fault():
    batch = Batch(0, Span(0, 0, 6), Cursor())
    batch.tasks = [scattered(0, 0, 0, 4), scattered(1, 2, 1, 2), scattered(2, 4, 3, 5)]
    batch.results[0] = Done(0, fault=Fault("", row=4))
    assert batch.deciding() is None
    batch.results[1] = Done(1, fault=Fault("", row=2))
    assert batch.deciding()[-1][1].fault.row == 2


def test_neighbouring_rows_are_one_stretch():
    stretches = scattered(0, 1, 0, 3, 4).stretches(Layout(b"", 108, (100, 0, 8)))
    assert list(stretches) == [(0, 0, 100), (100, 300, 200), (320, 640, 8), (328, 664, 16)]
