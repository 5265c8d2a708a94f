"""Indexed sources, `Callback`, `Map` and `Factory`."""

import os
import threading

import numpy as np
import pandas as pd
import pytest
from oracle import assert_same, chunks, flat, lists
from sources import SLOW, Indexed, numbered_stream

import stoker


def until(end):
    def callback(info):
        if info.idx_in_epoch >= end:
            raise StopIteration
        return info.idx_in_epoch

    return callback


@pytest.mark.parametrize(
    "kind", [list, tuple, np.array, lambda keys: keys, lambda keys: dict(enumerate(keys))]
)
def test_plain_containers_are_indexed_sources(load, kind):
    loader = load(kind(range(5, 15)), 4, shuffle=True)
    assert len(loader) == 3
    assert sorted(flat(loader)) == list(range(5, 15))


def test_indices_are_python_ints(load):
    assert all(flat(load(Indexed(40, lambda i: type(i) is int), 8, shuffle=True)))


def test_a_source_over_a_data_frame(load):
    frame = pd.DataFrame({"path": [f"{i}.jpg" for i in range(6)], "label": range(6)})
    batches = list(load(Indexed(6, lambda i: frame.iloc[i].to_dict()), 3))
    assert_same(batches[1], {"path": ["3.jpg", "4.jpg", "5.jpg"], "label": np.array([3, 4, 5])})


@pytest.mark.parametrize("collate", ["stack", "list"])
def test_getitems_gets_each_batch_whole(load, workers, collate):
    class Table(Indexed):
        def __getitems__(self, keys):
            return [(self[key], keys[0], len(keys)) for key in keys]

    batches = load(Table(45, delay=SLOW / 5), 20, workers=workers, collate=collate)
    expected = [[keys, [keys[0]] * len(keys), [len(keys)] * len(keys)] for keys in chunks(range(45), 20)]
    assert [np.array(batch).tolist() for batch in batches] == expected


def test_a_collate_function_gets_the_result_of_getitems_as_it_is(load):
    class Columns(Indexed):
        def __getitems__(self, keys):
            return {"column": np.array(keys)}

    assert lists(load(Columns(6), 4, collate=lambda table: table["column"])) == chunks(range(6), 4)


def test_a_callback_gets_dalis_sample_info(load, workers):
    def callback(info):
        assert isinstance(info, stoker.SampleInfo)
        return np.array([info.idx_in_epoch, info.idx_in_batch, info.iteration, info.epoch_idx])

    loader = load(stoker.Callback(callback, length=50), 20, workers=workers)
    assert len(loader) == 3
    for epoch in range(2):
        assert lists(loader) == chunks([[i, i % 20, i // 20, epoch] for i in range(50)], 20)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("end", [0, 8, 10])
def test_stop_iteration_ends_a_callbacks_epoch(load, workers, end, drop_last):
    loader = load(stoker.Callback(until(end)), 4, drop_last=drop_last, workers=workers)
    expected = chunks(range(end - end % 4 * drop_last), 4)
    assert [lists(loader), lists(loader)] == [expected, expected]
    with pytest.raises(TypeError):
        len(loader)


def test_the_first_stop_iteration_counts_though_it_comes_last(load, journal):
    def callback(info):
        if info.idx_in_epoch == 2:
            journal.wait("later stop")
            raise StopIteration
        if info.idx_in_epoch == 5:
            journal.note("later stop")
            raise StopIteration
        if info.idx_in_epoch > 5:
            raise IndexError("past the end")
        return info.idx_in_epoch

    assert lists(load(stoker.Callback(callback), 4, workers=4)) == [[0, 1]]


def test_a_callbacks_epochs_may_differ_in_length(load):
    loader = load(stoker.Callback(lambda info: until((9, 2, 13)[info.epoch_idx % 3])(info)), 4)
    assert [flat(loader) for _ in range(3)] == [list(range(9)), list(range(2)), list(range(13))]


@pytest.mark.parametrize(
    ("returned", "delivered"),
    [
        (lambda n: [np.full(2, n), np.full(2, 9)], lambda n: np.array([[n, n], [9, 9]])),
        (lambda n: ([n, 9], ["a", "b"]), lambda n: (np.array([n, 9]), ["a", "b"])),
        (lambda n: np.full((5, 2), n), lambda n: np.full((5, 2), n)),
        (lambda n: {"rows": [n, 9]}, lambda n: {"rows": [n, 9]}),
    ],
    ids=["list", "tuple of lists", "array", "dict"],
)
def test_a_batch_callback(load, workers, returned, delivered):
    def callback(info):
        assert isinstance(info, stoker.BatchInfo)
        if info.iteration >= 3:
            raise StopIteration
        return returned(10 * info.epoch_idx + info.iteration)

    loader = load(stoker.Callback(callback, batch=True), 2, workers=workers)
    assert_same(list(loader) + list(loader), [delivered(n) for n in (0, 1, 2, 10, 11, 12)])


def test_the_length_of_a_batch_callback_counts_batches(load):
    loader = load(stoker.Callback(lambda info: [info.iteration] * 4, batch=True, length=3), 4)
    assert len(loader) == 3
    assert lists(loader) == [[0] * 4, [1] * 4, [2] * 4]


@pytest.mark.parametrize(
    "keys", [list("abcde"), "abcde", lambda: (yield from "abcde")], ids=["list", "str", "function"]
)
def test_map_runs_fn_on_each_key_in_each_epoch(load, workers, keys):
    loader = load(stoker.Map(keys, str.upper), 2, workers=workers)
    assert [list(loader), list(loader)] == [chunks("ABCDE", 2)] * 2


def test_map_reads_keys_in_the_trainer_and_runs_fn_on_the_executors(load, start):
    lock = threading.Lock()  # the keys stay here, so they need not pickle

    def keys():
        with lock:
            yield from [os.getpid()] * 4

    ((readers, runners),) = load(stoker.Map(keys, lambda key: (key, os.getpid())), 4, start=start)
    assert set(readers) == {os.getpid()}
    assert os.getpid() not in runners


def test_map_copies_a_list_and_knows_its_length(load):
    keys = [1, 2, 3]
    loader = load(stoker.Map(keys, int), 2)
    keys[:] = [9]
    assert (len(loader), lists(loader)) == (2, [[1, 2], [3]])


def test_an_iterator_of_keys_lasts_one_epoch_and_loses_none_to_a_throwaway_iter(load):
    loader = load(stoker.Map(iter(range(9)), int), 2)
    iter(loader)
    assert flat(loader) == list(range(9))
    with pytest.raises(stoker.SourceError, match="iterator"):
        list(loader)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (lambda: Indexed(6), chunks(range(6), 4)),
        (lambda: stoker.Callback(until(6)), chunks(range(6), 4)),
        (lambda: stoker.Map(range(6), int), chunks(range(6), 4)),
        (lambda: stoker.Map(lambda: (yield from range(6)), int), chunks(range(6), 4)),
        (lambda: lambda: (yield from range(6)), chunks(range(6), 4)),
        (lambda: stoker.Streams(numbered_stream, 2), [[0, 1, 2, 3], [100, 101, 102, 103], [4, 5, 104, 105]]),
    ],
    ids=["indexed", "callback", "map", "map of a generator", "generator function", "streams"],
)
def test_a_factory_may_build_any_source(load, workers, target, expected):
    loader = load(stoker.Factory(target), 4, workers=workers)
    assert [lists(loader), lists(loader)] == [expected, expected]


def test_a_factory_by_name_with_arguments(load, start):
    loader = load(stoker.Factory("sources:Indexed", (5,), {"fn": str}), 2, start=start)
    assert len(loader) == 3
    assert list(loader) == chunks("01234", 2)


def test_a_factorys_source_is_shuffled_like_any_other(load):
    assert flat(load(stoker.Factory(Indexed, (30,)), 4, shuffle=True)) == flat(
        load(Indexed(30), 4, shuffle=True)
    )


def test_a_map_that_is_to_be_shuffled_is_told_what_can_be(load):
    with pytest.raises(ValueError, match=r"stoker\.Pipeline\(keys\)\.map\(fn\)"):
        load(stoker.Cached(stoker.Map(range(30), int)), 4, shuffle=True)
    shuffled = flat(load(stoker.Cached(stoker.Pipeline(range(30)).map(int)), 4, shuffle=True))
    assert shuffled != sorted(shuffled) == list(range(30))


def test_shuffling_a_factorys_stream_is_refused_once_that_is_known(load):
    with pytest.raises((stoker.SourceError, ValueError), match="shuffle"):
        list(load(stoker.Factory(lambda: stoker.Streams(numbered_stream, 2)), shuffle=True))
