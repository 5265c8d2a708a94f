"""Promise 1: a batch is a function of source, seed, batch size, epoch and position."""

import json
import random
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest
from coordination import wait_until
from oracle import assert_same, flat
from sources import SLOW, Augmented, Indexed, dying_once, row

import stoker


def two_epochs(loader):
    return [list(loader), list(loader)]


def draws(batches):
    return {name: flat(batch["draws"][name] for batch in batches) for name in batches[0]["draws"]}


def noise(*_):
    return np.array([stoker.rng().random(), random.random(), np.random.random()])


def noisy_stream(*_):
    return (noise() for _ in range(11))


@pytest.mark.parametrize("batch_size", [5, 37])
@pytest.mark.parametrize(
    ("delay", "options"),
    [
        (0, {"workers": 1}),
        (0, {"workers": 3}),
        (0, {"start": "spawn"}),
        (0, {"prefetch": 1, "memory": 1}),
        (SLOW / 2, {"workers": 4}),
        (SLOW / 2, {"workers": 3, "start": "spawn"}),
    ],
    ids=str,
)
def test_workers_and_timing_change_nothing(load, batch_size, delay, options):
    expected = two_epochs(load(Augmented(83), batch_size, shuffle=True, seed=7, workers=0))
    loader = load(Augmented(83, delay=delay), batch_size, shuffle=True, seed=7, **options)
    assert_same(two_epochs(loader), expected)


@pytest.mark.parametrize("delay", [0, SLOW / 2])
@pytest.mark.everywhere
def test_the_transport_changes_nothing(load, delay):
    def run(delay, **options):
        source = Augmented(83, row, delay)
        return [
            two_epochs(load(source, size, shuffle=True, seed=7, shard=shard, **options))
            for size, shard in [(None, (0, 4)), (5, (1, 2)), (37, (0, 1))]
        ]

    assert_same(run(delay), run(0, workers=0))


@pytest.mark.everywhere
def test_batches_that_grow_and_change_their_layout_equal_an_inline_run(load):
    def sample(index):
        size = (0, 3, 5000, 3_000_001)[index // 4 % 4]
        pixels = stoker.rng().integers(256, size=size, dtype="u2" if index % 7 == 6 else "u1")
        return {"pixels": pixels, "name": "é" * index, "ratio": Fraction(index, 3)}

    source = Indexed(30, sample)
    assert_same(list(load(source, 2, memory=1 << 20)), list(load(source, 2, workers=0)))


@pytest.mark.parametrize("batch_size", [None, 4, 40])
def test_no_draw_repeats_across_samples_generators_epochs_or_seeds(load, batch_size):
    values = []
    for seed in (0, 1, 2**64 - 1):
        for epoch in two_epochs(load(Augmented(80), batch_size, seed=seed)):
            values += [np.ravel(column) for batch in epoch for column in batch["draws"].values()]
    values = np.concatenate(values)
    assert len(np.unique(values)) == len(values)


@pytest.mark.parametrize("delay", [0, SLOW / 2])
@pytest.mark.parametrize("batch_size", [4, 40])
@pytest.mark.long_after_first
def test_killed_executors_change_nothing(load, journal, batch_size, delay):
    loader = load(Augmented(100, dying_once(journal, 0, 46, 99), delay), batch_size)
    assert_same(two_epochs(loader), two_epochs(load(Augmented(100), batch_size, workers=0)))
    wait_until(lambda: loader.stats()["restarts"] >= 3, "the restarts")  # one may be in a later epoch
    assert loader.stats()["restarts"] == 3


@pytest.mark.parametrize("taken", [0, 1, 3])
def test_resuming_changes_nothing(load, taken):
    first = load(Augmented(90), 20, shuffle=True, seed=3)
    list(first)
    first.set_epoch(1)
    batches = list(islice(first, taken))
    second = load(Augmented(90), 20, shuffle=True, seed=3, workers=3)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    expected = two_epochs(load(Augmented(90), 20, shuffle=True, seed=3, workers=0))[1]
    assert_same(batches + list(second), expected)


def test_an_epoch_does_not_depend_on_those_before_it(load):
    loader = load(Augmented(30), 8, shuffle=True)
    loader.set_epoch(1)
    assert_same(list(loader), two_epochs(load(Augmented(30), 8, shuffle=True))[1])


@pytest.mark.parametrize(
    "source",
    [
        stoker.Callback(noise, length=30),
        stoker.Callback(lambda info: [noise(), noise()], batch=True, length=5),
        stoker.Map(range(30), noise),
        stoker.Streams(noisy_stream, 3),
        stoker.Factory(Indexed, (30, noise)),
        lambda: (yield from noisy_stream()),
    ],
    ids=["callback", "batch callback", "map", "streams", "factory", "generator"],
)
@pytest.mark.everywhere
def test_every_kind_of_source_is_seeded(load, source):
    expected = two_epochs(load(source, 4, workers=0))
    assert_same(two_epochs(load(source, 4, workers=3)), expected)
    values = np.concatenate(expected[0] + expected[1])
    assert len(np.unique(values)) == values.size


@pytest.mark.parametrize("delay", [0, SLOW])
@pytest.mark.everywhere
def test_a_custom_collate_is_seeded(load, delay):
    held = np.random.default_rng()

    def mix(samples):
        return np.array([*np.concatenate(samples), random.random(), np.random.random(), held.random()])

    expected = two_epochs(load(Indexed(24, noise), 6, collate=mix, workers=0))
    assert_same(two_epochs(load(Indexed(24, noise, delay), 6, collate=mix, workers=3)), expected)
    assert len(np.unique(expected)) == np.size(expected)


def test_rng_belongs_to_one_sample_however_much_its_neighbours_draw(load, workers):
    def greedy(index):
        first = stoker.rng().random()
        assert stoker.rng().random(index + 1)[0] != first
        return first

    modest = load(Indexed(128, lambda _: stoker.rng().random()), 64, workers=workers)
    assert flat(load(Indexed(128, greedy), 64, workers=workers)) == flat(modest)


def test_a_repeated_key_gets_fresh_draws(load):
    values = np.concatenate(list(load(Indexed(1, noise), 4, sampler=[0] * 12)))
    assert len(np.unique(values)) == 36


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (Indexed(8, noise), {}),
        (stoker.Callback(noise, length=4), {}),
        (stoker.Streams(noisy_stream, 2), {"even": False}),
    ],
    ids=["indexed", "callback", "streams"],
)
def test_ranks_draw_differently(load, source, options):
    values = np.concatenate([next(iter(load(source, 4, shard=(rank, 2), **options))) for rank in range(2)])
    assert len(np.unique(values)) == 24


@pytest.mark.everywhere
def test_set_up_and_worker_init_run_at_fixed_seeds(load):
    drawn = []

    def build():
        table = random.random(), np.random.random()
        return Indexed(8, lambda _: (*table, *drawn[-2:]), SLOW)

    def worker_init():
        drawn.extend([random.random(), np.random.random()])

    runs = []
    for workers in (1, 3, 0):
        random.seed(workers)
        np.random.seed(workers)
        runs.append(list(load(stoker.Factory(build), 4, worker_init=worker_init, workers=workers)))
    assert_same(runs[1], runs[0])
    assert_same(runs[2], runs[0])


def test_the_trainers_generators_are_left_as_they_were(load, workers):
    def trainer_draws(between):
        random.seed(1)
        np.random.seed(1)
        return [(random.gauss(0, 1), np.random.normal()) for _ in between()]

    expected = trainer_draws(lambda: range(3))
    assert trainer_draws(lambda: load(Augmented(12), 4, shuffle=True, workers=workers)) == expected


def test_another_interpreter_with_another_hash_seed_agrees(load, script):
    run = script(
        """
        import json
        with stoker.Loader(sources.Augmented(20), 20, shuffle=True, seed=5, workers=2) as loader:
            (batch,) = loader
        print(json.dumps({name: column.tolist() for name, column in batch["draws"].items()}))
        """,
        PYTHONHASHSEED="12345",
    )
    assert json.loads(run.output()) == draws(list(load(Augmented(20), 20, shuffle=True, seed=5)))
