"""`stoker.shuffled`, and what `stoker.split` does without its libraries."""

import subprocess
import sys
from itertools import islice

import pytest
from oracle import flat

import stoker

SHARDS = [f"{number:02}.tar" for number in range(12)]


def whole_order(index, count):
    listed = SHARDS[index:] + SHARDS[:index]  # as each machine's folder may list them
    yield from (int(shard[:2]) for shard in stoker.shuffled(listed))


def orders(load, **options):
    """For each of two epochs, those that this rank's streams have seen."""
    loader = load(stoker.Streams(whole_order, 4), 12, even=False, **options)
    return [{tuple(batch.tolist()) for batch in loader} for _ in range(2)]


@pytest.mark.everywhere
def test_all_streams_of_all_ranks_agree_on_a_new_order_in_each_pass(load):
    (first,), (second,) = expected = orders(load, workers=0)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(12))
    assert orders(load, shard=(0, 2)) == orders(load, shard=(1, 2)) == expected
    assert orders(load, workers=0, seed=1)[0] != {first}


def test_a_call_deep_in_a_stream_gives_that_order_too_and_is_replayed(load):
    def stream():
        for _ in range(3):
            yield from stoker.shuffled(range(12))

    first, second = load(stream, 5, workers=0), load(stream, 5, workers=0)
    head = flat(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert head + flat(second) == head[:12] * 3


def test_outside_a_stream_it_warns():
    with pytest.warns(UserWarning, match="outside a loader's stream"):
        assert sorted(stoker.shuffled(SHARDS)) == SHARDS


@pytest.mark.parametrize("shards", ["data/*.tar", 12, {1, 2}])
def test_what_has_no_order_of_shards_is_refused(shards):
    with pytest.raises(TypeError, match="list"):
        stoker.shuffled(shards)


def test_split_names_the_cure_for_other_sources():
    with pytest.raises(TypeError, match="needs no split"):
        stoker.split([1, 2], 2)


@pytest.mark.long
def test_split_is_there_without_importing_its_libraries():
    code = "import stoker, sys; stoker.split; assert not {'datasets', 'webdataset'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
