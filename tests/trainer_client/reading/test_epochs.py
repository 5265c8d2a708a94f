"""Epochs, passes and `steps`."""

import math
from itertools import islice

import pytest
from oracle import chunks, flat, lists
from sources import EpochAware, Indexed

import stoker


def passes(count, length=5, batch_size=2):
    """The batches of `EpochAware(length)`, pass after pass."""
    return [batch for n in range(count) for batch in chunks(range(100 * n, 100 * n + length), batch_size)]


def test_each_iter_is_the_next_epoch_and_the_source_is_told(load, workers):
    loader = load(EpochAware(5), 2, workers=workers, prefetch=8)
    assert loader.epoch == 0
    seen = [(loader.epoch, batch.tolist()) for _ in range(3) for batch in loader]
    assert seen == [(batch[0] // 100, batch) for batch in passes(3)]


def test_an_iterator_that_yielded_nothing_uses_up_no_epoch(load, workers):
    loader = load(EpochAware(5), 2, workers=workers)
    for expected in chunks(passes(2), 3):
        iter(loader)
        iter(loader)
        assert lists(loader) == expected


def test_iter_ends_the_last_iterator_and_begins_a_whole_epoch(load, workers):
    loader = load(EpochAware(5), 2, workers=workers)
    old = iter(loader)
    next(old)
    new = iter(loader)
    assert list(old) == []
    assert lists(new) == passes(2)[3:]


def test_an_exhausted_iterator_stays_exhausted(load):
    batches = iter(load(Indexed(3), 2))
    assert iter(batches) is batches
    assert [flat(batches), flat(batches)] == [[0, 1, 2], []]


def test_a_trainer_that_takes_exactly_len_batches_moves_on(load):
    loader = load(EpochAware(5), 2)
    assert [batch for _ in range(3) for batch in lists(islice(loader, len(loader)))] == passes(3)


def test_set_epoch_jumps_anywhere_and_voids_what_was_prefetched(load, workers):
    loader = load(EpochAware(5), 2, workers=workers, prefetch=6)
    for epoch in (7, 7, 2, 3, 0):
        loader.block_till_ready_async_prefetch()
        loader.set_epoch(epoch)
        assert loader.epoch == epoch
        assert flat(loader) == list(range(100 * epoch, 100 * epoch + 5))
    assert flat(loader)[0] == 100


def test_many_abandoned_epochs_leave_no_stale_batch(load):
    loader = load(EpochAware(90, delay=0.0005), 3, workers=3)
    assert [next(iter(loader))[0] for _ in range(40)] == list(range(0, 4000, 100))


@pytest.mark.parametrize("steps", [2, 3, 7])
def test_with_steps_an_epoch_goes_on_where_the_last_stopped(load, workers, steps):
    loader = load(EpochAware(5), 2, steps=steps, workers=workers)
    assert len(loader) == steps
    assert [lists(loader) for _ in range(3)] == chunks(passes(steps), steps)


def test_steps_with_drop_last_give_only_full_batches(load):
    assert lists(load(EpochAware(5), 2, steps=6, drop_last=True)) == passes(3, length=4)


def test_with_steps_the_shuffle_follows_the_pass(load):
    plain, stepped = load(Indexed(20), 4, shuffle=True), load(Indexed(20), 4, shuffle=True, steps=2)
    assert [key for _ in range(5) for key in flat(stepped)] == flat(plain) + flat(plain)


def test_infinite_steps_have_no_end_and_no_length(load, workers):
    loader = load(EpochAware(5), 2, steps=math.inf, workers=workers)
    assert lists(islice(loader, 60)) == passes(20)
    with pytest.raises(TypeError):
        len(loader)


def test_with_steps_set_epoch_jumps_by_batches_where_the_length_is_known(load):
    loader = load(EpochAware(5), 2, steps=4)
    loader.set_epoch(2)
    assert lists(loader) == passes(4)[8:12]


def test_with_steps_set_epoch_jumps_to_a_pass_where_the_length_is_not(load):
    def callback(info):
        if info.idx_in_epoch >= 5:
            raise StopIteration
        return 100 * info.epoch_idx + info.idx_in_epoch

    loader = load(stoker.Callback(callback), 2, steps=4)
    assert lists(loader) + lists(loader) == passes(3)[:8]
    loader.set_epoch(5)
    assert lists(loader) == passes(7)[15:19]


@pytest.mark.parametrize(
    ("length", "options"), [(0, {}), (3, {"drop_last": True})], ids=["empty", "too short"]
)
def test_steps_over_a_source_with_no_batch_are_an_error_and_not_a_hang(load, length, options):
    with pytest.raises((stoker.StokerError, ValueError)):
        next(iter(load(Indexed(length), 4, steps=5, **options)))
