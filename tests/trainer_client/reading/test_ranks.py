"""All ranks together take the global order exactly, and a state resumes at any world size."""

from itertools import islice, zip_longest

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import chunks, flat, lists
from sources import Indexed

import stoker

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
lengths, sizes = st.integers(1, 60), st.integers(1, 5)


def ranks(length, batch_size, world_size, **options):
    return [
        stoker.Loader(
            Indexed(length), batch_size, shard=(rank, world_size), shuffle=True, workers=0, **options
        )
        for rank in range(world_size)
    ]


def global_order(length):
    return flat(*ranks(length, 1, 1))


def in_step_order(batches_by_rank):
    return [key for step in zip_longest(*batches_by_rank, fillvalue=[]) for batch in step for key in batch]


@quick
@given(lengths, sizes, sizes)
def test_uneven_ranks_take_each_sample_exactly_once(length, batch_size, world_size):
    loaders = ranks(length, batch_size, world_size, even=False)
    taken = [lists(loader) for loader in loaders]
    assert in_step_order(taken) == global_order(length)
    assert [len(loader) for loader in loaders] == [len(batches) for batches in taken]
    counts = [len(flat(batches)) for batches in taken]
    assert max(counts) - min(counts) <= 1
    assert all(batch for batches in taken for batch in batches)


@quick
@given(lengths, sizes, sizes)
def test_even_ranks_repeat_a_sample_only_to_keep_from_going_empty(length, batch_size, world_size):
    loaders = ranks(length, batch_size, world_size)
    taken = [lists(loader) for loader in loaders]
    steps = -(-length // (batch_size * world_size))
    assert {len(each) for each in loaders + taken} == {steps}
    left = length - (steps - 1) * batch_size * world_size
    repeats = max(0, world_size - left)
    assert in_step_order(taken)[:length] == global_order(length)
    assert len(in_step_order(taken)) == length + repeats
    assert sum(loader.stats()["repeated"] for loader in loaders) == repeats


@quick
@given(lengths, sizes, sizes)
def test_drop_last_drops_a_step_that_is_not_full_on_every_rank(length, batch_size, world_size):
    taken = [lists(loader) for loader in ranks(length, batch_size, world_size, drop_last=True)]
    assert in_step_order(taken) == global_order(length)[: length - length % (batch_size * world_size)]


@quick
@given(st.integers(1, 3), sizes, sizes, sizes, sizes, st.integers(1, 30))
def test_a_state_resumes_at_any_world_size_and_batch_size(steps, batch, world, new_batch, new_world, left):
    length = steps * batch * world + left
    before = ranks(length, batch, world, even=False)
    head = in_step_order([lists(islice(loader, steps)) for loader in before])
    after = ranks(length, new_batch, new_world, even=False)
    for loader in after:
        loader.load_state_dict(before[-1].state_dict())
    assert head + in_step_order([lists(loader) for loader in after]) == global_order(length)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (Indexed(15), {}),
        (Indexed(15), {"sampler": range(15)}),
        (stoker.Map(lambda: (yield from range(15)), int), {}),
        (stoker.Factory(Indexed, (15,)), {}),
    ],
    ids=["indexed", "sampler", "map", "factory"],
)
def test_a_rank_takes_a_run_of_each_step(load, source, options):
    taken = [lists(load(source, 4, shard=(rank, 3), **options)) for rank in range(3)]
    assert taken == [[[0, 1, 2, 3], [12]], [[4, 5, 6, 7], [13]], [[8, 9, 10, 11], [14]]]


def test_a_batch_samplers_batches_are_dealt_in_rotation(load):
    batches = chunks(range(10), 2)
    for even, counts in [(False, [3, 2]), (True, [3, 3])]:
        taken = [lists(load(Indexed(10), batch_sampler=batches, shard=(r, 2), even=even)) for r in range(2)]
        assert [len(each) for each in taken] == counts
        assert [taken[0], taken[1][:2]] == [batches[0::2], batches[1::2]]


def test_a_callback_is_not_sharded_again(load):
    source = stoker.Callback(lambda info: info.idx_in_epoch, length=6)
    assert lists(load(source, 4, shard=(1, 2))) == chunks(range(6), 4)


def test_auto_without_ranks_takes_everything(load):
    assert flat(load(Indexed(6), 2, shard="auto")) == list(range(6))


class TestUnderALauncher:
    @pytest.fixture(autouse=True)
    def second_of_two_ranks(self, monkeypatch):
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")

    def test_auto_reads_the_environment(self, load):
        assert lists(load(Indexed(8), 2, shard="auto")) == [[2, 3], [6, 7]]

    def test_leaving_shard_out_is_an_error(self, load):
        with pytest.raises((TypeError, ValueError), match="shard"):
            load(Indexed(8), 2)

    @pytest.mark.parametrize(
        ("source", "options"),
        [
            (Indexed(4), {"shard": (0, 1)}),
            (Indexed(4), {"sampler": range(4)}),
            (Indexed(4), {"batch_sampler": [[0, 1], [2, 3]]}),
            (stoker.Callback(lambda info: info.idx_in_epoch, length=4), {}),
        ],
        ids=["one shard", "sampler", "batch_sampler", "callback"],
    )
    def test_what_shards_for_itself_is_left_alone(self, load, source, options):
        assert flat(load(source, workers=0, **options)) == [0, 1, 2, 3]
