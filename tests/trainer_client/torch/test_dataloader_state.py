"""A resumed `stoker.torch.DataLoader` gives what an uninterrupted one does, augmentations included."""

import itertools
import json
import os
import random
from pathlib import Path

import pytest
import torch
from torch.utils import data
from torch_datasets import Made, NoisyStream, Split, assert_same, noisy

import stoker

SAVED = Path(__file__).parents[2] / "frozen/records/torch_version_1.json"


class Shuffling(data.Sampler):
    def __iter__(self):
        return iter(random.sample(range(10), 10))


def with_generator(seed, **options):
    return Made(10, noisy), {"shuffle": True, "generator": torch.Generator().manual_seed(seed), **options}


def stream(seed, **options):
    return NoisyStream(10), {"generator": torch.Generator().manual_seed(seed), **options}


def through_json(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize(
    ("make", "before", "after", "taken"),
    [
        *((with_generator, {}, {}, taken) for taken in (0, 1, 4, 5, 6)),
        (with_generator, {"num_workers": 2}, {}, 6),
        (with_generator, *2 * [{"num_workers": 2, "persistent_workers": True}], 5),
        (with_generator, *2 * [{"num_workers": 2, "persistent_workers": True}], 7),
        (stream, {}, {}, 2),
        (stream, {}, {}, 5),
        (stream, *2 * [{"num_workers": 2}], 3),
        (stream, *2 * [{"num_workers": 2, "persistent_workers": True}], 8),
    ],
)
def test_with_a_generator_all_later_epochs_follow(ours, make, before, after, taken):
    def forever(loader):
        return itertools.chain.from_iterable(itertools.repeat(loader))

    dataset, options = make(1, **before)
    first = ours(dataset, 2, **options)
    batches = forever(first)
    for _ in range(taken):
        next(batches)
    saved, expected = through_json(first), list(itertools.islice(batches, 8))
    dataset, options = make(2, **after)
    resumed = ours(dataset, 2, **options)
    resumed.load_state_dict(saved)
    iter(resumed)  # as Lightning does
    assert through_json(resumed) == saved
    assert_same(list(itertools.islice(forever(resumed), 8)), expected)


@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": Shuffling()}], ids=["torch", "random"])
def test_global_generators_are_replayed_and_left_alone(ours, workers, options):
    first = ours(Made(10, noisy), 2, num_workers=workers, **options)
    batches = iter(first)
    torch.rand(3)
    next(batches)
    saved, expected = through_json(first), list(batches)
    resumed = ours(Made(10, noisy), 2, num_workers=workers, **options)
    resumed.load_state_dict(saved)
    before = torch.get_rng_state().tolist(), random.getstate()
    assert_same(list(resumed), expected)
    assert (torch.get_rng_state().tolist(), random.getstate()) == before
    assert len(list(resumed)) == 5


class Buckets:
    def __iter__(self):
        for bucket in range(3):
            keys = random.sample(range(100 * bucket, 100 * bucket + 100), 100)
            yield from ([key] for key in keys)


@pytest.mark.parametrize("others_draw", [False, True])
def test_a_sampler_that_shuffles_as_it_goes(ours, others_draw):
    first, resumed = (ours(Made(300), batch_sampler=Buckets()) for _ in range(2))
    seen = []
    for batch in itertools.islice(first, 150):
        seen.append(int(batch))
        if others_draw:
            random.random()
    resumed.load_state_dict(first.state_dict())
    if others_draw:
        with pytest.raises(stoker.StateError, match="generator of its own"):
            list(resumed)
    else:
        assert sorted(seen + list(map(int, resumed))) == list(range(300))


def test_a_peek_does_not_take_the_loops_place(ours):
    loader, resumed = (ours(Made(10), shuffle=True) for _ in range(2))
    batches = iter(loader)
    for _ in range(3):
        next(batches)
        next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(batches))


def test_a_samplers_epoch_is_restored(ours):
    first, resumed = (ours(Made(20), 2, sampler=data.DistributedSampler(Made(20), 2, 0)) for _ in range(2))
    first.sampler.set_epoch(7)
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    assert_same(list(resumed), list(batches))


class Unrepeatable(Split):
    def __iter__(self):
        return (os.urandom(4) for _ in range(10))


@pytest.mark.parametrize(
    "make",
    [lambda: (Unrepeatable(10), None), lambda: (Made(99), random.SystemRandom().sample(range(99), 99))],
    ids=["stream", "sampler"],
)
def test_an_order_that_does_not_repeat_is_refused(ours, make):
    first, resumed = (ours(dataset, 4, sampler=sampler) for dataset, sampler in (make(), make()))
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    with pytest.raises(stoker.StateError, match="samples would be lost"):
        next(iter(resumed))


def test_foreign_and_damaged_states_are_refused(ours, load):
    loader = ours(Made(10), 2, shuffle=True)
    next(iter(loader))
    saved = loader.state_dict()
    with pytest.raises(stoker.StateError, match="its batches is 5, not 4"):
        ours(Made(10), 3).load_state_dict(saved)
    with pytest.raises(stoker.StateError, match="one rank's state, not a list"):
        loader.load_state_dict([saved])
    damaged = saved | {"generators": {"loader.generator": "AAAA"}}
    for bad in None, {}, saved | {"version": 2}, damaged, load(range(3), workers=0).state_dict():
        with pytest.raises(stoker.StateError):
            loader.load_state_dict(bad)
    assert loader.state_dict() == saved


def test_format_version_1_still_loads(ours):
    sample = json.loads(SAVED.read_text())
    loader = ours(Made(10, lambda index: (index, stoker.rng().integers(100))), 2, shuffle=True)
    loader.load_state_dict(sample["state"])
    assert [torch.stack(batch).tolist() for batch in loader] == sample["rest of the epoch"]
