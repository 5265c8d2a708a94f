"""`state_dict` and `load_state_dict`."""

import json
from itertools import islice

import pytest
from oracle import flat, lists
from sources import EpochAware, Indexed

import stoker


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


def stopping_callback(info):
    if info.idx_in_epoch >= 14:
        raise StopIteration
    return 100 * info.epoch_idx + info.idx_in_epoch


LOADERS = {  # each has four batches in an epoch
    "shuffled": (EpochAware(14), {"batch_size": 4, "shuffle": True}),
    "steps": (EpochAware(10), {"batch_size": 4, "shuffle": True, "steps": 4}),
    "sampler": (EpochAware(14), {"batch_size": 4, "sampler": range(13, -1, -1)}),
    "batch_sampler": (EpochAware(14), {"batch_sampler": [[1], [2, 3, 4], [5, 6], [0]]}),
    "callback": (stoker.Callback(stopping_callback), {"batch_size": 4}),
    "batch callback": (
        stoker.Callback(lambda info: [info.epoch_idx, info.iteration], batch=True, length=4),
        {},
    ),
    "map": (stoker.Map(lambda: (yield from range(14)), int), {"batch_size": 4}),
    "factory": (stoker.Factory(EpochAware, (14,)), {"batch_size": 4, "shuffle": True}),
    "stream": (lambda: (yield from range(14)), {"batch_size": 4}),
    "stream with steps": (lambda: (yield from range(10)), {"batch_size": 4, "steps": 4}),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.long_after_first
def test_a_state_from_any_point_goes_on_from_there(load, kind):
    source, options = LOADERS[kind]
    original = load(source, **options)
    states, batches = {0: original.state_dict()}, []
    for _ in range(3):
        for batch in original:
            batches.append(batch.tolist())
            if len(batches) % 4:
                states[len(batches)] = original.state_dict()
        states[len(batches)] = original.state_dict()
    assert len(batches) == 12

    restored = load(source, workers=1, **options)
    for taken in (5, 0, 3, 4, 7, 1):
        restored.load_state_dict(through_json(states[taken]))
        end = taken // 4 * 4 + 4
        assert [lists(restored), lists(restored)] == [batches[taken:end], batches[end : end + 4]], taken


def test_a_state_saved_at_the_last_batch_goes_on_with_the_next_epoch(load):
    first, second = load(EpochAware(4), 2), load(EpochAware(4), 2)
    list(islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert flat(second) == [100, 101, 102, 103]


def test_a_state_counts_what_was_taken_and_stays_small(load):
    first, second = (load(Indexed(10**6), 100, prefetch=8) for _ in range(2))
    first.block_till_ready_async_prefetch()
    second.block_till_ready_async_prefetch()
    list(islice(first, 50))
    assert len(json.dumps(first.state_dict())) < 1000
    second.load_state_dict(first.state_dict())
    assert second.state_dict() == first.state_dict()
    assert next(iter(second))[0] == 5000


def test_skipped_samples_do_not_shift_the_position(load):
    source = Indexed(12, lambda i: i if i % 4 else 1 // 0)
    first, second = (load(source, 4, on_error="skip") for _ in range(2))
    list(islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert lists(second) == [[9, 10, 11]]


@pytest.mark.parametrize(("epoch", "expected"), [(3, [302, 303]), (4, [400, 401, 402, 403])])
def test_set_epoch_keeps_a_restored_position_only_in_its_own_epoch(load, epoch, expected):
    first, second = load(EpochAware(4), 2), load(EpochAware(4), 2)
    first.set_epoch(3)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert second.epoch == 3
    second.set_epoch(epoch)
    iter(second)
    assert flat(second) == expected


@pytest.mark.parametrize(
    ("source", "options", "word"),
    [
        (Indexed(10), {"seed": 1}, "seed"),
        (Indexed(10), {"shuffle": False}, "shuffle"),
        (Indexed(10), {"key": "v2"}, "key"),
        (Indexed(11), {}, "length"),
        (EpochAware(10), {}, "EpochAware"),
        (stoker.Map(range(10), int), {"shuffle": False}, "."),
    ],
    ids=["seed", "shuffle", "key", "length", "class", "kind"],
)
def test_a_state_from_another_loader_is_refused(load, source, options, word):
    state = load(Indexed(10), 2, shuffle=True, key="v1", workers=0).state_dict()
    other = load(source, 2, workers=0, **{"shuffle": True, "key": "v1", **options})
    with pytest.raises(stoker.StateError, match=word):
        other.load_state_dict(state)


def test_a_malformed_state_is_refused_and_changes_nothing(load):
    loader = load(Indexed(10), 2, workers=0)
    batches = iter(loader)
    next(batches)
    good = loader.state_dict()
    damaged = [None, [], "state", {}, {"epoch": 1}, {**good, "version": 10**6}]
    damaged += [{**good, name: [["junk"]]} for name in good]
    damaged += [{**good, name: -1} for name, value in good.items() if type(value) is int]
    for state in damaged:
        with pytest.raises(stoker.StateError):
            loader.load_state_dict(state)
            pytest.fail(f"{state} was accepted")
    assert flat(batches) == list(range(2, 10))
