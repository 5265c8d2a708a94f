"""The list of all ranks' states, which resumes streams on another world size."""

import json
import math
from collections import Counter
from itertools import islice

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracle import flat, lists

import stoker


class Numbered:
    """Item `n` of stream `s` in lap `l` is the number `l * 10_000 + s * 100 + n`."""

    def __init__(self, *lengths):
        self.lengths = lengths

    def set_epoch(self, lap):
        self.lap = lap

    def __call__(self, index, count):
        return self.items(self.lap, index)

    def items(self, lap, index):
        return range(first := lap * 10_000 + index * 100, first + self.lengths[index])


def streams(*lengths):
    return stoker.Streams(Numbered(*lengths), len(lengths))


def stage(load, source, world, size, batches, states=None, workers=0, **options):
    """What each rank of a run takes, and their states then."""
    taken, saved = [], []
    for rank in range(world):
        with load(source, size, shard=(rank, world), workers=workers, **options) as loader:
            if states:
                loader.load_state_dict(states[::-1])
            taken.append(flat(islice(loader, batches)))
            saved.append(json.loads(json.dumps(loader.state_dict())))
    return taken, saved


def check_laps(load, lengths, stages, workers=0):
    """Each stream gives its laps whole and in order, however it is handed from rank to rank."""
    source, states, seen = streams(*lengths), None, []
    for world, size, batches in stages:
        taken, states = stage(load, source, world, size, batches, states, workers, steps=math.inf)
        seen += [item for items in taken for item in items]
    for index in range(len(lengths)):
        own = [item for item in seen if item // 100 % 100 == index]
        assert own == [item for lap in range(len(own)) for item in source.fn.items(lap, index)][: len(own)]
    return seen


@pytest.mark.everywhere
def test_ranks_in_different_laps_hand_their_streams_over(load):
    seen = check_laps(load, (3, 23, 2, 9), [(2, 2, 8), (1, 3, 50)], workers=2)
    assert {item // 100 % 100 for item in seen if item // 10_000 == 3} == {0, 1, 2, 3}


def test_streams_that_still_wait_for_their_lap_are_handed_over_again(load):
    seen = check_laps(load, (7, 23, 2, 9, 0), [(4, 3, 5), (1, 2, 1), (1, 4, 2), (3, 5, 2), (2, 4, 60)])
    assert {item // 100 % 100 for item in seen if item // 10_000 == 6} == {0, 1, 2, 3}


def test_laps_in_which_all_streams_with_items_wait_are_no_error(load):
    source = streams(0, 2)
    states = [load(source, 2, shard=(rank, 2), steps=9, workers=0).state_dict() for rank in range(2)]
    states[1]["lap"] = 5
    assert stage(load, source, 1, 2, 1, states, steps=9)[0] == [[50_100, 50_101]]


@pytest.mark.long
@settings(
    max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(st.integers(1, 20), min_size=4, max_size=7),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 6), st.integers(0, 12)), min_size=2, max_size=5),
)
def test_any_run_of_world_sizes_gives_each_sample_once(load, lengths, stages):
    check_laps(load, lengths, stages)


@pytest.mark.parametrize("taken", [0, 2, 4, 6, 99])
@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 4)])
def test_an_epoch_is_finished_on_another_world_size_and_batch_size(load, before, after, taken):
    source = streams(11, 0, 4, 18, 3, 1)
    head, states = stage(load, source, before, 4, taken, even=False)
    tail, states = stage(load, source, after, 3, None, states, even=False)
    laps = 2 if taken == 99 else 1
    whole = [item for lap in range(laps) for index in range(6) for item in source.fn.items(lap, index)]
    if taken == 6 and before == 2:  # its ranks have 18 and 19 items, so both have ended
        whole += [item + 10_000 for item in whole]
    assert Counter(item for items in head + tail for item in items) == Counter(whole)


def test_on_the_same_world_size_each_rank_goes_on_as_it_would_have(load):
    source = streams(11, 5, 4, 18, 3)
    head, states = stage(load, source, 2, 4, 3, steps=20)
    tail, _ = stage(load, source, 2, 4, 7, states, steps=20)
    assert [a + b for a, b in zip(head, tail, strict=True)] == stage(load, source, 2, 4, 10, steps=20)[0]


def test_a_list_loads_before_a_factory_is_set_up(load):
    source = stoker.Factory(streams, (4, 4))
    _, states = stage(load, source, 2, 2, 1, even=False)
    assert stage(load, source, 1, 2, None, states, even=False)[0] == [[2, 3, 102, 103]]


@pytest.mark.parametrize("source", [range(40), stoker.Map(range(40), int)], ids=["indexed", "map"])
def test_a_list_resumes_other_sources_too(load, source):
    _, states = stage(load, source, 3, 2, 2)
    loader = load(source, 4, workers=0)
    loader.load_state_dict(tuple(states))
    assert lists(loader)[0] == [12, 13, 14, 15]


def test_a_rank_that_has_run_out_does_not_speak_for_the_others(load):
    ended, reading = (load(range(5), 2, shard=(rank, 2), even=False, workers=0) for rank in (1, 0))
    assert (lists(ended), lists(islice(reading, 1))) == ([[2, 3]], [[0, 1]])
    states = [reading.state_dict(), ended.state_dict()]
    for listed in states, states[::-1]:
        assert stage(load, range(5), 2, 2, None, listed, even=False)[0] == [[4], []]


def test_a_list_that_is_not_of_one_moment_says_what_is_wrong(load):
    source = streams(9, 9, 9)

    def states(world=3, batches=1, **options):
        return stage(load, source, world, 2, batches, steps=9, **options)[1]

    first, second, third = states()
    wrong = {
        "is empty": [],
        "lacks the state of rank 1 of 3": [third, first],
        "has 2 states of rank 2 of 3": [first, third, third],
        "different steps: one is at step 2 of epoch 0, and another at step 1": [
            first,
            second,
            states(3, 2)[2],
        ],
        "different runs: the seed": [first, second, states(seed=1)[2]],
        "different runs, of 2 and of 3 ranks": [first, states(2)[1]],
        "from another loader: its seed": states(seed=1),
        "what state_dict": [first, None],
        "damaged": [first | {"origin": first["origin"] | {"shard": [1]}}],
        "pass the list of all ranks' states": first,
    }
    loader = load(source, 2, steps=9, workers=0)
    for words, state in wrong.items():
        with pytest.raises(stoker.StateError, match=words):
            loader.load_state_dict(state)
