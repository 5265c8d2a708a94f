"""stoker.Cached: the first half runs once, `then` runs each time, and no byte depends on which was which."""

import dataclasses
import logging
import os
import random
from pathlib import PurePosixPath

import numpy as np
import pytest
from oracle import assert_same, flat
from sources import Augmented, EpochAware, Indexed, Noting, SetUpWhenUnpickled, dying_once, failing_at, row

import stoker

NO_ROOM = 1


class Flip:
    """Changes its sample in place, and draws from each kind of generator."""

    epoch = -1

    def __init__(self):
        self.generator = np.random.default_rng()

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __call__(self, sample):
        sample["index"] += self.epoch
        sample["fresh"] = stoker.rng().random(), random.random(), np.random.random(), self.generator.random()
        return sample


def epochs(loader, count):
    return [list(loader) for _ in range(count)]


def hits_and_misses(loader):
    stats = loader.stats()
    return stats["cache_hits"], stats["cache_misses"]


def one_epoch_at_a_time(load, source, length, **options):
    """A sampler is not read ahead, so no sample is asked for while its first making still runs."""
    return load(source, 4, sampler=range(length), **options)


@pytest.mark.parametrize(("transport", "workers"), [("embedded", 0), ("embedded", 2), ("ipc", 2)])
def test_the_first_half_runs_once_and_then_each_time(load, journal, workers):
    def then(sample):
        journal.note("then")
        return sample + 1

    source = stoker.Cached(Noting(24, journal, row), then)
    loader = one_epoch_at_a_time(load, source, 24, workers=workers)
    assert loader.stats()["cache_hit_rate"] is None
    for _ in range(4):
        assert [batch[:, 0].tolist() for batch in loader] == np.arange(1, 25).reshape(6, 4).tolist()
    assert (journal.count("sample"), journal.count("then")) == (24, 96)
    assert hits_and_misses(loader) == (72, 24) and loader.stats()["cache_hit_rate"] == 0.75


@pytest.mark.everywhere
@pytest.mark.parametrize("collate", ["stack", "list"])
def test_no_byte_depends_on_hits_or_on_workers(load, collate):
    def run(memory, workers):
        source = stoker.Cached(Augmented(40, row), Flip(), memory=memory)
        loader = load(source, 20, shuffle=True, seed=3, collate=collate, workers=workers)
        return epochs(loader, 3), hits_and_misses(loader)[0]

    expected, hits = run(NO_ROOM, 0)
    assert hits == 0
    for memory in (300_000, 2e6):
        batches, hits = run(memory, 2)
        assert_same(batches, expected)
        assert hits or memory == 300_000


def test_the_first_half_follows_the_key_alone_and_then_follows_seed_and_epoch(load):
    def draws(seed):
        loader = load(stoker.Cached(Augmented(6), Flip(), memory=NO_ROOM), None, seed=seed, workers=0)
        return [sample for epoch in epochs(loader, 2) for sample in epoch]

    samples = draws(0) + draws(1)
    assert [sample["index"] for sample in samples] == [*range(6), *range(1, 7)] * 2
    assert all(sample["draws"] == samples[number % 6]["draws"] for number, sample in enumerate(samples))
    assert len({value for sample in samples[:6] for value in sample["draws"].values()}) == 6 * 15
    assert len({value for sample in samples for value in sample["fresh"]}) == 24 * 4


def test_the_seeds_are_frozen(load):
    def draw(before):
        return [*([] if isinstance(before, int | str | tuple) else before), *digits()]

    def digits():
        return int(stoker.rng().integers(1000)), random.randrange(1000), np.random.randint(1000)

    source = stoker.Cached(stoker.Map([7, "cat.jpg", (7, "a")], draw), draw)
    assert list(load(source, None, seed=5, workers=0)) == [
        [269, 777, 388, 500, 33, 880],
        [489, 75, 601, 455, 174, 753],
        [200, 964, 657, 377, 822, 960],
    ]


def test_a_miss_has_the_types_of_a_hit(load):
    def describe(sample):
        return repr([(type(part), part.flags.writeable, part.strides) for part in sample])

    frozen = np.frombuffer(bytes(8), np.uint8)
    source = stoker.Cached(Indexed(1, lambda _: [frozen, np.arange(12)[::3]]), describe)
    loader = load(source, None, workers=0)
    assert list(loader) == list(loader) == [repr([(np.ndarray, True, (1,)), (np.ndarray, True, (8,))])]
    assert hits_and_misses(loader) == (1, 1)


@pytest.mark.parametrize("size", [100, 5 << 20])
def test_then_may_change_its_sample(load, workers, size):
    def then(volume):
        volume[::4096] += 1
        return volume[0], volume[-1], volume.ctypes.data % 64

    loader = load(
        stoker.Cached(Indexed(2, lambda i: np.full(size, i, np.uint8)), then), None, workers=workers
    )
    assert epochs(loader, 3) == [[(1, 0, 0), (2, 1, 0)]] * 3
    assert loader.stats()["cache_hits"]


def test_with_room_for_half_a_fixed_half_is_kept(load, journal):
    source = stoker.Cached(Noting(100, journal, row), memory=50 * row(0).nbytes)
    loader = load(source, 10, sampler=random.Random(0).sample(range(100), 100))
    epochs(loader, 3)
    second, third = np.split(np.array(journal.values("sample")[100:]), 2)
    assert sorted(second) == sorted(third)
    assert 50 <= len(second) <= 52


def test_executors_share_the_cache_however_they_start(load, journal, start):
    loader = one_epoch_at_a_time(load, stoker.Cached(Noting(40, journal)), 40, start=start)
    assert [flat(epoch) for epoch in epochs(loader, 3)] == [list(range(40))] * 3
    assert journal.count("sample") == 40


def test_executors_that_set_up_for_themselves_share_it_too(load, journal, caplog):
    def build():
        import socket

        source = Noting(40, journal)
        source.socket = socket.socket()
        return source

    loader = one_epoch_at_a_time(load, stoker.Cached(stoker.Factory(build)), 40)
    epochs(loader, 3)
    assert "runs again in each executor" in caplog.text
    assert journal.count("sample") == 40


@pytest.mark.parametrize("inside", [True, False])
def test_a_factory_goes_inside_or_around_it(load, journal, workers, inside):
    def build():
        return Noting(8, journal) if inside else stoker.Cached(Noting(8, journal), np.negative)

    source = stoker.Cached(stoker.Factory(build), np.negative) if inside else stoker.Factory(build)
    loader = one_epoch_at_a_time(load, source, 8, workers=workers)
    assert [flat(epoch) for epoch in epochs(loader, 2)] == [list(range(0, -8, -1))] * 2
    assert journal.count("sample") == 8


def test_set_up_in_setstate_runs(load, journal):
    assert flat(load(stoker.Cached(SetUpWhenUnpickled(4, journal)), 2)) == [0, 1, 4, 9]


def test_refresh_empties_it(load, tmp_path, workers):
    (tmp_path / "value").write_text("1")
    source = stoker.Cached(Indexed(4, lambda _: int((tmp_path / "value").read_text())))
    loader = one_epoch_at_a_time(load, source, 4, workers=workers)
    assert flat(loader) == [1] * 4
    (tmp_path / "value").write_text("2")
    assert flat(loader) == [1] * 4
    loader.refresh()
    assert flat(loader) == [2] * 4


@pytest.mark.everywhere
def test_under_one_key_another_then_is_another_job(load):
    for then, expected in (np.negative, [0, -1, -2]), (np.square, [0, 1, 4]):
        assert flat(load(stoker.Cached(Indexed(3), then), 3, key="three")) == expected


def test_it_outlives_an_executor(load, journal):
    loader = one_epoch_at_a_time(load, stoker.Cached(Noting(16, journal), dying_once(journal, 9)), 16)
    assert [flat(epoch) for epoch in epochs(loader, 2)] == [list(range(16))] * 2
    assert loader.stats()["restarts"] == 1
    assert journal.count("sample") == 16


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_errors_are_not_cached(load, journal, on_error):
    def sample(index):
        if index == 2 and journal.first_time("failure"):
            raise OSError("the share is away")
        return index

    loader = one_epoch_at_a_time(load, stoker.Cached(Indexed(4, sample)), 4, on_error=on_error)
    assert flat(loader) == {"skip": [0, 1, 3], "replace": [0, 1, 3, 3]}[on_error]
    assert flat(loader) == [0, 1, 2, 3]


def test_a_replacement_does_not_repeat_the_draw_that_failed(load):
    def crop(index):
        if (draw := random.random()) < 0.3:
            raise ValueError("the crop is empty")
        return index, draw

    def batches(**caching):
        loader = load(stoker.Cached(Indexed(20), crop, **caching), 20, workers=0, on_error="replace")
        return epochs(loader, 2), loader.stats()["replaced"]

    (kept, replaced), (made, _) = batches(), batches(memory=NO_ROOM)
    assert replaced
    assert_same(kept, made)


@pytest.mark.parametrize("half", [0, 1])
def test_an_error_in_either_half_names_its_sample(load, half):
    halves = [int, int]
    halves[half] = failing_at(5)
    with pytest.raises(stoker.SampleError, match="corrupt file 5") as raised:
        list(load(stoker.Cached(Indexed(8, halves[0]), halves[1]), 4, shuffle=True))
    assert raised.value.index == 5


@dataclasses.dataclass
class Tile:
    path: PurePosixPath
    corner: np.ndarray


def test_keys_are_told_apart_by_type_and_value(load):
    word = "".join(["ca", "t"])
    tiles = [Tile(PurePosixPath("a"), np.array([0, x])) for x in (1, 2)]
    keys = [1, "1", b"1", 1.0, True, np.int64(1), (1,), [1], {"1": 1}, slice(1), *tiles, (word, word)]
    keys += [np.zeros(1, [field]) for field in (("a", "i4"), ("b", "i4"), ("a", "f4"))]
    equal = [("cat", word), Tile(PurePosixPath("a"), np.array([0, 1]))]
    loader = load(stoker.Cached(stoker.Map(keys + equal, repr)), None, workers=0)
    assert list(loader) == list(map(repr, keys + equal))
    assert hits_and_misses(loader) == (len(equal), len(keys))


def test_what_cannot_be_cached_is_named(load):
    with pytest.raises(stoker.SampleError, match="cannot be cached under a Flip"):
        list(load(stoker.Cached(stoker.Map([Flip()], id)), workers=0))
    with pytest.raises(stoker.SampleError, match=r"sample 0 .* cannot be cached, as pickling it raised"):
        list(load(stoker.Cached(Indexed(1, lambda _: (x for x in ())), list), workers=0))


def test_the_inner_set_epoch_is_not_called_and_the_user_is_told(load, caplog):
    assert [flat(epoch) for epoch in epochs(load(stoker.Cached(EpochAware(2)), 2), 2)] == [[-100, -99]] * 2
    assert [record.levelno for record in caplog.records if "set_epoch" in record.message] == [logging.WARNING]


@pytest.mark.parametrize("memory", [None, NO_ROOM])
def test_nor_is_it_called_when_then_is_a_method_of_the_source(load, caplog, memory):
    class Augmenting(EpochAware):
        def augment(self, sample):
            return -sample

    source = Augmenting(2)
    loader = load(stoker.Cached(source, source.augment, memory=memory), 2)
    assert [flat(epoch) for epoch in epochs(loader, 2)] == [[100, 99]] * 2
    assert "set_epoch is not called" in caplog.text


def test_getitems_is_passed_by(load):
    class InBatches(Indexed):
        def __getitems__(self, keys):
            raise AssertionError

    assert flat(load(stoker.Cached(InBatches(6)), 4)) == list(range(6))


def test_more_memory_than_there_is_gets_a_warning(load, caplog):
    assert flat(load(stoker.Cached(Indexed(2), memory=1 << 60), 2)) == [0, 1]
    assert "its cache is limited to" in caplog.text


@pytest.mark.parametrize("kind", ["indexed", "map", "factory", "loader"])
def test_a_profile_times_both_halves(load, journal, kind):
    inner = {"map": stoker.Map(range(16), row), "factory": stoker.Factory(Indexed, (16, row))}
    source = stoker.Cached(inner.get(kind, Indexed(16, row)), lambda _: journal.note("then") or np.zeros(3))
    report = stoker.profile(load(source, 4, workers=0) if kind == "loader" else source, 4, workers=1)
    assert report.error is None, report
    assert journal.count("then") >= 16


def test_a_state_resumes_on_an_empty_cache(load):
    first, second = (load(stoker.Cached(Augmented(12), Flip()), 4, shuffle=True) for _ in range(2))
    list(first)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(batches))


@pytest.mark.parametrize(
    ("source", "options", "error", "text"),
    [
        (stoker.Callback(id), {}, TypeError, "a Callback has none"),
        (iter(()), {}, TypeError, "a stream has none"),
        (stoker.Streams(range, 2), {}, TypeError, "a stream has none"),
        (stoker.Cached([1]), {}, TypeError, "Cached already"),
        (os.getpid, {}, TypeError, "must have __len__"),
        ([1], {"then": 3}, TypeError, "then must be callable"),
        ([1], {"memory": "2GB"}, TypeError, "memory must be an integer"),
        ([1], {"memory": 0}, ValueError, "memory must be at least 1"),
    ],
)
def test_bad_arguments(source, options, error, text):
    with pytest.raises(error, match=text):
        stoker.Cached(source, **options)


def test_a_factory_that_makes_a_stream_is_refused(load):
    with pytest.raises(stoker.SourceError, match="a stream has none"):
        list(load(stoker.Cached(stoker.Factory(iter, ([1],)))))


def test_inside_a_wrapper_it_says_where_it_belongs(load):
    cached = stoker.Cached([1, 2])
    with pytest.raises(stoker.SampleError, match="wrapper inside it"):
        list(load(Indexed(len(cached), cached.__getitem__), workers=0))
