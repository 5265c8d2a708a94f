"""Collates other than plain stacking, and samples that do not fit together."""

import os

import numpy as np
import oracle
import pytest
from oracle import assert_same, batches_of, chunks
from sources import SLOW, Indexed

import stoker

PACES = pytest.mark.parametrize(
    ("workers", "delay"), [(0, 0), (2, 0), (3, SLOW / 2)], ids=["inline", "whole batches", "split batches"]
)


def ragged(index):
    image = np.full((1 + index % 3, index % 5), index + 1, "f4" if index % 11 else "f8")
    return {"image": image, "label": index, "name": f"file {index}"}


def pad(leaves):
    if np.ndim(leaves[0]) == 0:
        return oracle.stack(leaves)
    shapes = np.array([leaf.shape for leaf in leaves], np.int64)
    widths = [[(0, gap) for gap in shapes.max(0) - shape] for shape in shapes]
    return stoker.Padded(np.stack(list(map(np.pad, leaves, widths))), shapes)


@PACES
@pytest.mark.parametrize("sample", [ragged, lambda i: np.full(3, i)], ids=["ragged", "equal"])
@pytest.mark.everywhere
def test_pad(load, workers, delay, sample):
    loader = load(Indexed(50, sample, delay), 4, collate="pad", workers=workers)
    assert_same(list(loader), batches_of(Indexed(50, sample), 4, pad))


@pytest.mark.everywhere
def test_padding_is_zero_in_a_slot_that_is_used_again(load):
    source = Indexed(400, lambda i: np.ones(5000 - 1000 * (i * i % 5), np.uint8))
    for batch, expected in zip(
        load(source, 4, collate="pad", prefetch=2), batches_of(source, 4, pad), strict=True
    ):
        assert_same(batch, expected)
        batch.data[:] = 255


@PACES
def test_list(load, workers, delay):
    loader = load(Indexed(50, ragged, delay), 4, collate="list", workers=workers)
    assert_same(list(loader), batches_of(Indexed(50, ragged), 4, list))


@PACES
@pytest.mark.everywhere
def test_concat(load, workers, delay):
    def crops(index):
        return [{"crop": np.full(3, index), "number": number} for number in range(index % 3)]

    expected = [oracle.collate([crop for i in keys for crop in crops(i)]) for keys in chunks(range(50), 4)]
    assert_same(list(load(Indexed(50, crops, delay), 4, collate="concat", workers=workers)), expected)


def test_concat_refuses_a_sample_that_is_no_list(load):
    with pytest.raises(stoker.SampleError, match="concat") as caught:
        list(load(Indexed(4, lambda i: [i] if i != 2 else i), 4, collate="concat"))
    assert caught.value.index == 2


@PACES
@pytest.mark.everywhere
def test_a_function_gets_the_samples_in_order_and_returns_the_batch(load, workers, delay):
    def join(samples):
        assert type(samples) is list
        return {
            "samples": samples,
            "pixels": np.concatenate([each["image"].ravel() for each in samples]),
            "n": 7,
        }

    expected = [join([ragged(i) for i in keys]) for keys in chunks(range(50), 20)]
    assert_same(list(load(Indexed(50, ragged, delay), 20, collate=join, workers=workers)), expected)


def test_a_function_runs_on_a_worker_and_may_write_to_its_samples(load, start):
    def add_in_place(samples):
        for sample in samples:
            sample += 1
        return np.stack(samples), os.getpid()

    batches = list(load(Indexed(12, lambda i: np.full(2, i), SLOW), 4, collate=add_in_place, start=start))
    assert [rows[:, 0].tolist() for rows, _ in batches] == chunks(range(1, 13), 4)
    assert os.getpid() not in {pid for _, pid in batches}


@pytest.mark.everywhere
def test_a_collate_is_told_the_epoch(load, workers):
    class Schedule:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __call__(self, samples):
            return self.epoch

    loader = load(Indexed(4), 2, collate=Schedule(), workers=workers)
    assert [list(loader) for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]


@PACES
@pytest.mark.parametrize("odd_shape", [(3, 2), (1, 3), (3,), ()], ids=str)
def test_unequal_shapes_name_both_samples_and_the_other_collates(load, workers, delay, odd_shape):
    source = Indexed(2000, lambda i: {"image": np.zeros(odd_shape if i == 1021 else (2, 3))}, delay)
    batches = iter(load(source, 2, sampler=range(1000, 1024), workers=workers, prefetch=2))
    assert [next(batches)["image"].shape for _ in range(10)] == [(2, 2, 3)] * 10
    with pytest.raises(stoker.SampleError) as caught:
        next(batches)
    for word in ("1020", "1021", "image", "(2, 3)", str(odd_shape), "pad", "list"):
        assert word in str(caught.value)


@pytest.mark.parametrize(
    ("collate", "usual", "odd"),
    [
        ("stack", {"a": 1}, {"b": 1}),
        ("stack", {"a": 1}, {"a": 1, "b": 1}),
        ("stack", (1, 2), (1, 2, 3)),
        ("list", {"a": 1}, [1]),
        ("pad", np.zeros(2), np.zeros((2, 2))),
    ],
    ids=["other key", "extra key", "longer tuple", "other container", "other rank"],
)
def test_samples_that_differ_in_nesting_are_both_named(load, collate, usual, odd):
    source = Indexed(2000, lambda i: odd if i == 1021 else usual)
    with pytest.raises(stoker.SampleError, match=r"(?s)(?=.*1020)(?=.*1021)"):
        list(load(source, 2, sampler=range(1000, 1024), collate=collate, prefetch=2))
