"""Samplers run in the trainer, and never before `iter()`."""

import os
from itertools import islice

import numpy as np
import pytest
from oracle import chunks, flat, lists
from sources import Indexed


class Rotating:
    """Keys 0 to 9, starting at the epoch's number."""

    def __init__(self):
        self.epoch, self.iterated_in = 0, []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 10

    def __iter__(self):
        self.iterated_in.append(os.getpid())
        return iter(np.roll(range(10), -self.epoch).tolist())


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_sampler_sets_the_order(load, workers, drop_last):
    keys = [7, 7, 0, 3, 9, 1, 2]
    loader = load(Indexed(10), 3, sampler=keys, drop_last=drop_last, workers=workers)
    expected = chunks(keys[:6] if drop_last else keys, 3)
    assert (len(loader), lists(loader), lists(loader)) == (len(expected), expected, expected)


def test_a_batch_sampler_sets_the_batches(load, workers):
    batches = [[4], [0, 1, 2], list(range(40)), [3, 3], list(range(17)), [9]]
    loader = load(Indexed(40), batch_sampler=batches, workers=workers)
    assert (len(loader), lists(loader), lists(loader)) == (6, batches, batches)


def test_keys_may_be_anything_and_the_source_needs_no_length(load, start):
    class Describe:
        def __getitem__(self, key):
            return repr(key)

    keys = ["a.jpg", ("clip", 3), 2**70, -1, 1.5, None, b"id", np.int16(4), slice(1, 2), [1, 2], True]
    assert list(load(Describe(), 4, sampler=keys, start=start)) == chunks(map(repr, keys), 4)


def test_without_a_batch_size_a_key_may_select_many_rows(load):
    assert lists(load(np.arange(10), None, sampler=[[1, 3], [5, 7, 9]])) == [[1, 3], [5, 7, 9]]


def test_a_sampler_without_a_length_gives_the_loader_none(load):
    loader = load(Indexed(10), 2, sampler=iter(range(5)))
    with pytest.raises(TypeError):
        len(loader)
    assert flat(loader) == list(range(5))


def test_a_sampler_is_untouched_until_iter_in_every_epoch(load):
    sampler = Rotating()
    loader = load(Indexed(10), 2, sampler=sampler, prefetch=20)
    for epoch in range(3):
        loader.start_async_prefetch()
        loader.block_till_ready_async_prefetch()
        assert len(loader) == 5
        loader.state_dict()
        assert sampler.iterated_in == [os.getpid()] * epoch
        sampler.set_epoch(epoch + 4)
        assert flat(loader) == np.roll(range(10), -epoch - 4).tolist()


def test_set_epoch_is_passed_on_to_the_sampler(load):
    loader = load(Indexed(10), 2, sampler=Rotating())
    loader.set_epoch(3)
    assert next(iter(loader)).tolist() == [3, 4]


def test_a_samplers_exception_comes_after_the_batches_before_it(load, workers):
    def keys():
        yield from range(4)
        raise LookupError("no more weights")

    batches = iter(load(Indexed(10), 2, sampler=keys(), workers=workers))
    assert lists(islice(batches, 2)) == [[0, 1], [2, 3]]
    with pytest.raises(Exception, match="no more weights"):
        next(batches)


def test_steps_run_a_sampler_again(load):
    loader = load(Indexed(10), 2, sampler=[5, 6, 7], steps=3)
    assert [lists(loader), lists(loader)] == [[[5, 6], [7], [5, 6]], [[7], [5, 6], [7]]]
