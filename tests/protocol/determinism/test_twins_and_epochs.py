"""Generators that start equal, and epochs that the user keeps or sets."""

import json
import multiprocessing
import random
import time
from pathlib import Path

import numpy as np
import pytest
from oracle import flat, warnings_in
from sources import EpochAware, Indexed

import stoker

KINDS = {"random": random.Random, "numpy": np.random.default_rng, "legacy": np.random.RandomState}


class Drawing(Indexed):
    def __init__(self, kind, *seeds):
        super().__init__(20)
        self.generators = [KINDS[kind](seed) for seed in seeds]

    def __getitem__(self, index):
        return np.array([generator.random() for generator in self.generators])


@pytest.mark.everywhere
@pytest.mark.parametrize("kind", KINDS)
def test_twins_stay_in_step_and_all_others_draw_as_before(load, workers, kind):
    apart, (first, other, twin) = (
        np.concatenate(list(load(Drawing(kind, *seeds), 5, workers=workers))).T
        for seeds in ((1, 2, 3), (5, 6, 5))
    )
    assert len(set(apart.flat)) == 60
    assert first.tolist() == twin.tolist() == apart[0].tolist()
    assert other.tolist() == apart[1].tolist()


def test_generators_that_set_epoch_seeds_alike_are_twins(load):
    class Reseeding(Drawing):
        def set_epoch(self, epoch):
            for generator in self.generators:
                generator.seed(epoch)

    loader = load(Reseeding("random", 1, 2), 5)
    image, mask = np.concatenate([*loader, *loader]).T
    assert image.tolist() == mask.tolist() and len(set(image)) == 40


class Twins:
    def __init__(self):
        self.image, self.mask = random.Random(5), random.Random(5)

    def __iter__(self):
        for _ in range(8):
            yield np.array([self.image.randrange(1000), self.mask.randrange(1000)])


def test_a_stream_that_was_saved_with_its_twins_out_of_step_ends_its_epoch_so(load):
    saved = json.loads((Path(__file__).parents[2] / "frozen/records/twins_of_release_0.1.json").read_text())
    loader = load(Twins(), 2)
    loader.load_state_dict(saved["state"])
    assert flat(loader) == saved["rest"]
    assert all(image == mask for image, mask in flat(loader))


@pytest.mark.long
def test_inline_keeps_the_seed_of_a_torch_that_is_imported_late(script):
    run = script("""
        batches = iter(stoker.Loader(range(9), workers=0))
        next(batches)
        import torch
        before = torch.manual_seed(5).get_state()
        next(batches), next(batches)
        print(torch.get_rng_state().equal(before))
    """)
    assert run.output() == "True"


FORK = multiprocessing.get_context("fork")


class InSharedMemory(Indexed):
    """Sample 0 is slow, so that the other executor gets to the next epoch meanwhile."""

    def __init__(self, holder):
        super().__init__(4)
        self.epoch, self.transform = holder, lambda: holder.value

    def __getitem__(self, index):
        time.sleep(0.05 * (index == 0))
        return self.transform()


class WithSetEpoch(InSharedMemory):
    def set_epoch(self, epoch):
        self.epoch.value = epoch


@pytest.fixture(scope="module", autouse=True)
def arena():
    """`multiprocessing` keeps its shared memory open."""
    return FORK.RawValue("i")


@pytest.mark.parametrize("make", [FORK.Value, FORK.RawValue], ids=["Value", "RawValue"])
class TestAnEpochInSharedMemory:
    def test_that_set_epoch_writes(self, load, make, caplog):
        loader = load(WithSetEpoch(make("i")))
        assert [flat(loader) for _ in range(3)] == [4 * [epoch] for epoch in range(3)]
        assert not warnings_in(caplog)

    def test_with_steps_across_passes(self, load, make):
        loader = load(WithSetEpoch(make("i")), steps=6)
        assert flat(loader) + flat(loader) == sorted(4 * [0, 1, 2])

    @pytest.mark.parametrize(("steps", "sampler"), [(None, None), (3, None), (3, range(4))])
    @pytest.mark.long_after_first
    def test_that_the_trainer_writes(self, load, make, steps, sampler):
        source = InSharedMemory(make("i"))
        loader = load(source, steps=steps, sampler=sampler)
        loader.block_till_ready_async_prefetch()
        for epoch in 7, 8, 9:
            source.epoch.value = epoch
            assert flat(loader) == (steps or 4) * [epoch]


def test_streams_that_cannot_stop_at_an_epochs_end_are_warned_of(load, caplog):
    epoch = FORK.Value("i")
    loader = load(stoker.Streams(lambda *_: (epoch.value for _ in range(99)), 1), steps=2)
    list(loader), list(loader)
    assert "read ahead across the end of an epoch" in caplog.text


def test_a_counter_that_set_epoch_only_resets_stays_shared(load):
    class Counting(Indexed):
        def set_epoch(self, epoch):
            self.bad_this_epoch.value = 0

        def __getitem__(self, index):
            self.bad_this_epoch.value += 1

    source = Counting(8)
    source.bad_this_epoch = FORK.Value("i")
    list(load(source, workers=1))
    assert source.bad_this_epoch.value == 8


@pytest.mark.parametrize("called", [False, True])
def test_a_set_epoch_that_keeps_something_else_than_the_epoch(load, caplog, called):
    class Annealed(Indexed):
        def set_epoch(self, epoch):
            self.progress = epoch / self.total_epochs

    source = Annealed(1)
    source.total_epochs, source.progress = 90, 0.0
    loader = load(source)
    if called:
        source.set_epoch(7)
    list(loader), list(loader)
    assert len(warnings_in(caplog)) == called


def test_other_sources_are_still_made_an_epoch_ahead(load, journal):
    class Noting(EpochAware):
        def set_epoch(self, epoch):
            journal.note(f"epoch {epoch}")

    list(load(Noting(2)))
    journal.wait("epoch 1")


@pytest.mark.parametrize(("offset", "warned"), [(None, False), (0, False), (10, True)])
def test_the_users_own_set_epoch_is_warned_of_where_it_cannot_count(load, workers, caplog, offset, warned):
    source = EpochAware(1)
    loader = load(source, workers=workers)
    for epoch in range(3):
        if offset is not None:
            source.set_epoch(epoch + offset)
        assert flat(loader) == [100 * epoch]
    assert ["loader.set_epoch(n)" in text for text in warnings_in(caplog)] == [True] * warned
