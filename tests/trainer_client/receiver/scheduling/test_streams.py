"""Iterables and `Streams`: a fixed interleaving, and reopening by replay or from a state."""

import json
import math
import os
import time
from functools import partial
from itertools import islice

import numpy as np
import pytest
from oracle import assert_same, chunks, flat, lists
from sources import SLOW, dying_once, failing_at, numbered_stream

import stoker

LENGTHS = (11, 0, 4, 18, 3)


def uneven(index, count):
    assert count == len(LENGTHS)
    return numbered_stream(index, count, LENGTHS[index])


class Cursor:
    """A stream with a state of its own, which notes each item that it reads."""

    def __init__(self, journal, index, count, sample=int):
        self.journal, self.sample = journal, sample
        self.position, self.end = 100 * index, 100 * index + 20

    def __iter__(self):
        return self

    def __next__(self):
        if self.position == self.end:
            raise StopIteration
        self.journal.note("read", self.position)
        self.position += 1
        return self.sample(self.position - 1)

    def state_dict(self):
        return {"position": self.position, "extras": (b"\xff", np.arange(3, dtype="u2"), None)}

    def load_state_dict(self, state):
        assert_same(state["extras"], self.state_dict()["extras"])
        self.position = state["position"]


def rotation(streams, length, batch_size):
    """The batches of equal streams whose length is a multiple of the batch size."""
    each = [chunks(numbered_stream(index, None, length), batch_size) for index in streams]
    return [batch for turn in zip(*each, strict=True) for batch in turn]


def resumed(load, source, taken, batch_size=4, **options):
    """The first batches of one loader, and a second loader that goes on from its state."""
    with load(source, batch_size, **options) as first:
        head = lists(islice(first, taken))
        state = json.loads(json.dumps(first.state_dict()))
    second = load(source, batch_size, workers=3, **options)
    second.load_state_dict(state)
    return head, second


class Iterable:
    def __iter__(self):
        return iter(range(10))


@pytest.mark.parametrize("source", [Iterable(), lambda: (yield from range(10))], ids=["iterable", "function"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_an_iterable_is_read_anew_in_each_epoch(load, workers, source, drop_last):
    loader = load(source, 4, workers=workers, drop_last=drop_last)
    assert [lists(loader), lists(loader)] == [chunks(range(8 if drop_last else 10), 4)] * 2
    with pytest.raises(TypeError):
        len(loader)


def test_a_generator_object_is_one_stream(load):
    assert lists(load((i for i in range(10)), 4)) == chunks(range(10), 4)


def test_one_stream_stays_on_one_executor(load, start):
    pids = set(flat(load(lambda: (yield from (os.getpid() for _ in range(50))), 2, start=start)))
    assert len(pids) == 1
    assert os.getpid() not in pids


def test_an_iterable_is_told_the_epoch(load, workers):
    class Shards:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return (self.epoch for _ in range(5))

    loader = load(Shards(), 2, workers=workers)
    assert [flat(loader) for _ in range(3)] == [[0] * 5, [1] * 5, [2] * 5]


def test_a_stream_that_is_the_bottleneck_warns_and_names_map(load, caplog):
    def slow():
        for index in range(1000):
            time.sleep(SLOW)
            yield index

    assert any("Map" in caplog.text for _ in load(slow, 2))


@pytest.mark.parametrize("workers", [0, 1, 2, 5])
def test_streams_give_a_batch_each_in_rotation(load, workers):
    assert lists(load(stoker.Streams(numbered_stream, 3), 2, workers=workers)) == rotation(range(3), 6, 2)


def test_without_a_batch_size_streams_give_an_item_each(load):
    assert list(load(stoker.Streams(numbered_stream, 2), None)) == flat(rotation(range(2), 6, 1))


@pytest.mark.parametrize("batch_size", [4, 5])
def test_short_ends_are_joined_into_full_batches(load, batch_size):
    source = stoker.Streams(uneven, len(LENGTHS))
    batches = lists(load(source, batch_size, workers=0))
    assert [len(batch) for batch in batches] == [
        len(keys) for keys in chunks(range(sum(LENGTHS)), batch_size)
    ]
    for index in range(len(LENGTHS)):
        assert [item for item in flat(batches) if item // 100 == index] == list(uneven(index, len(LENGTHS)))
    for workers in (1, 3):
        assert lists(load(source, batch_size, workers=workers)) == batches
    assert lists(load(source, batch_size, drop_last=True)) == batches[: sum(LENGTHS) // batch_size]


def test_joined_ends_go_through_a_custom_collate(load):
    source = stoker.Streams(uneven, len(LENGTHS))
    assert list(load(source, 4, collate=sum)) == [sum(batch) for batch in lists(load(source, 4))]


def test_streams_run_side_by_side(load, journal):
    def stream(index, count):
        journal.meet("open", count)
        yield os.getpid()

    assert len(set(load(stoker.Streams(stream, 3), None, workers=3))) == 3


def test_a_stream_may_reuse_its_buffer(load):
    def stream(index, count):
        buffer = np.zeros(1, int)
        for buffer[0] in uneven(index, count):
            yield buffer

    expected = lists(load(stoker.Streams(uneven, len(LENGTHS)), 4))
    assert [batch[:, 0].tolist() for batch in load(stoker.Streams(stream, len(LENGTHS)), 4)] == expected


@pytest.mark.everywhere
def test_a_lost_stream_is_replayed_with_the_same_draws(load, journal):
    def streams(sample):
        def stream(index, count):
            for item in numbered_stream(index, count, 30):
                yield sample(item), np.random.random(), stoker.rng().random()

        return stoker.Streams(stream, 3)

    loader = load(streams(dying_once(journal, 13, 129)), 4)
    assert_same(list(loader), list(load(streams(int), 4, workers=0)))
    assert loader.stats()["restarts"] == 2


@pytest.mark.parametrize("difference", ["other items", "ends early"])
def test_a_replay_that_differs_is_an_error(load, journal, difference):
    def stream():
        if journal.first_time("opened"):
            yield from map(dying_once(journal, 21), range(40))
        elif difference == "other items":
            yield from [0, -1, *range(2, 40)]
        else:
            yield 0

    with pytest.raises(stoker.SampleError, match="replay"):
        list(load(stream, 4, prefetch=1))


@pytest.mark.everywhere
def test_a_lost_stream_is_restored_from_its_state_without_a_replay(load, journal):
    source = stoker.Streams(partial(Cursor, journal, sample=dying_once(journal, 114)), 2, resume="state")
    assert lists(load(source, 4, prefetch=1, steps=10))[:9] == rotation(range(2), 20, 4)[:9]
    assert journal.values("read").count(114) == 2
    assert journal.values("read").count(104) == 1


@pytest.mark.parametrize("taken", [1, 3, 5, 7, 8])
def test_a_state_resumes_uneven_streams_by_replay(load, taken):
    source = stoker.Streams(uneven, len(LENGTHS))
    head, second = resumed(load, source, taken)
    assert head + lists(second) == lists(load(source, 4, workers=0))


def test_a_state_resumes_streams_at_another_batch_size(load):
    source = stoker.Streams(uneven, len(LENGTHS))
    first, second = load(source, 4), load(source, 3)
    head = flat(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert sorted(head + flat(second)) == sorted(flat(load(source, 4, workers=0)))


@pytest.mark.everywhere
def test_a_state_resumes_streams_from_their_own_states(load, journal):
    head, second = resumed(load, stoker.Streams(partial(Cursor, journal), 2, resume="state"), 3, prefetch=1)
    earlier = journal.count("read")
    tail = lists(islice(second, 4))
    assert head + tail == rotation(range(2), 20, 4)[:7]
    assert not set(journal.values("read")[earlier:]) & set(flat(head))


def test_a_state_notices_that_the_stream_has_changed(load, journal):
    def stream():
        yield from range(journal.count("edit"), 40)

    first = load(stream, 4)
    next(iter(first))
    journal.note("edit")
    second = load(stream, 4)
    second.load_state_dict(first.state_dict())
    with pytest.raises(stoker.SampleError, match="replay"):
        list(second)


def test_resuming_from_state_needs_a_stream_that_has_one(load):
    with pytest.raises(stoker.StokerError, match="state_dict"):
        list(load(stoker.Streams(numbered_stream, 2, resume="state"), 2))


@pytest.mark.everywhere
def test_a_stream_that_raised_cannot_go_on(load, workers):
    batches = iter(load(lambda: (yield from map(failing_at(5), range(20))), 2, workers=workers))
    assert lists(islice(batches, 2)) == [[0, 1], [2, 3]]
    for _ in range(2):
        with pytest.raises(stoker.SampleError, match="corrupt file 5"):
            next(batches)


def test_a_stream_that_raised_does_not_move_the_start_of_a_later_loader(load, workers):
    with pytest.raises(stoker.SampleError):
        list(load(lambda: (yield from map(failing_at(5), range(10))), 2, workers=workers))
    assert flat(load(Iterable(), 2, workers=workers)) == list(range(10))


def test_a_stream_that_always_crashes_at_one_item_names_it(load):
    with pytest.raises(stoker.SampleError) as caught:
        list(load(lambda: (yield from (os._exit(1) if i == 9 else i for i in range(20))), 4))
    assert caught.value.index == 9


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_owns_every_second_stream(load, rank):
    source = stoker.Streams(numbered_stream, 5)
    expected = rotation(range(rank, 5, 2), 6, 3)
    assert lists(load(source, 3, shard=(rank, 2), even=False)) == expected
    assert lists(load(source, 3, shard=(rank, 2), steps=8)) == (expected * 2)[:8]


def test_the_state_of_streams_belongs_to_one_rank(load):
    first, second = (load(stoker.Streams(numbered_stream, 4), 2, shard=(r, 2), even=False) for r in range(2))
    next(iter(first))
    with pytest.raises(stoker.StateError):
        second.load_state_dict(first.state_dict())


def test_an_empty_stream_cannot_fill_steps_and_says_so(load, workers):
    with pytest.raises(stoker.StokerError):
        next(iter(load(lambda: (yield from ()), steps=math.inf, workers=workers)))
