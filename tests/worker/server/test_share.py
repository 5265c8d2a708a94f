"""share=True: equal loaders get batches that are computed once, and are none the worse for each other."""

import logging
import os
from collections import Counter

import numpy as np
import pytest
import sources
from coordination import hang
from oracle import assert_same, flat
from sources import Augmented, Indexed, Noting, die, dying_once, failing_at, row

import stoker


@pytest.fixture
def sweep(load, journal):
    """Loaders of one job. Under a sampler, no batch is made before `iter()` or beyond the epoch."""

    def build(count, source, batch_size=4, **options):
        options = {"key": journal.directory, "share": True} | options
        if "shuffle" not in options:
            options.setdefault("sampler", range(len(source)))
        return [load(source, batch_size, **options) for _ in range(count)]

    return build


def named(index):
    return {"row": row(index), "name": f"sample {index}"}


def large(index):
    return np.full(1 << 18, index, np.int32), str(index)


def ragged(index):
    return np.full(3000 * (index % 5), index)


@pytest.mark.parametrize("transport", ["embedded", "ipc"])
def test_in_lockstep_samples_are_computed_about_once(sweep, journal):
    loaders = sweep(4, Noting(400, journal, row))
    for loader in loaders:
        loader.block_till_ready_async_prefetch()
    for step, batches in enumerate(zip(*loaders, strict=True)):
        for batch in batches:
            assert (batch == np.arange(4 * step, 4 * step + 4)[:, None]).all()
            batch[:] = -1  # each has its own
    stats = [loader.stats() for loader in loaders]
    assert [each["share_hits"] + each["share_misses"] for each in stats] == [400] * 4
    assert stats[3]["share_hit_rate"] == stats[3]["share_hits"] / 400
    # Until the first result has shown the layout, loaders may cut their batches differently.
    assert journal.count("sample") == sum(each["share_misses"] for each in stats) < 500


@pytest.mark.everywhere
@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (named, {}),
        (large, {"prefetch": 4}),
        (ragged, {"collate": "pad"}),
        (row, {"collate": list, "prefetch": 1}),
    ],
    ids=["rows", "split rows", "whole batches", "loose samples"],
)
def test_the_bytes_are_those_of_a_loader_by_itself(sweep, load, fn, options):
    source = Augmented(27, fn)
    expected = list(load(source, 9, shuffle=True, workers=0, **options))
    loaders = sweep(3, source, 9, shuffle=True, **options)
    for loader in loaders:
        assert_same(list(loader), expected)
    assert loaders[1].stats()["share_hits"] + loaders[2].stats()["share_hits"]


@pytest.mark.parametrize(
    "other",
    [{"seed": 1}, {"batch_size": 8}, {"shard": (1, 2)}, {"sampler": range(15, -1, -1)}, {"share": False}],
    ids=str,
)
def test_a_loader_that_differs_gets_its_own_batches(sweep, load, other):
    source = Augmented(16)
    (first,), (second,) = sweep(1, source), sweep(1, source, **other)
    list(first)
    alone = load(source, **{"batch_size": 4, "sampler": range(16)} | other, workers=0)
    assert_same(list(second), list(alone))
    assert second.stats()["share_hits"] == 0


def test_equal_sources_need_no_key(load, journal):
    loaders = [load(Noting(40, journal), 4, sampler=range(40), share=True) for _ in range(2)]
    assert [flat(loader) for loader in loaders] == [list(range(40))] * 2
    assert loaders[1].stats()["share_hits"] > 20


def test_equal_sources_in_different_environments_share_nothing(load, monkeypatch):
    source, loaders = Indexed(1, lambda _: os.getenv("SPLIT")), []
    for split in ("train", "test"):
        monkeypatch.setenv("SPLIT", split)
        loaders.append(load(source, None, workers=1, share=True))
    assert [list(loader) for loader in loaders] == [["train"], ["test"]]


def test_a_module_s_variable_that_the_workers_lack_is_named_to_its_loader(load, monkeypatch, caplog):
    before = load(Indexed(1), workers=1, share=True, name="before")
    monkeypatch.setattr(sources, "SLOW", 5)
    after = load(Indexed(1), workers=1, share=True, name="after")
    assert flat(before) == flat(after) == [0]
    [warning] = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "'after'" in warning and "sources.SLOW differs" in warning


def test_one_that_falls_behind_what_is_kept_computes_for_itself(sweep, journal, monkeypatch):
    monkeypatch.setenv("STOKER_SHARE_MEMORY", str(16 * row(0).nbytes))
    ahead, behind = sweep(2, Noting(200, journal, row), prefetch=2)
    batches = iter(behind)
    first = next(batches)
    assert [batch[0, 0] for batch in ahead] == [batch[0, 0] for batch in (first, *batches)]
    assert max(Counter(journal.values("sample")).values()) == 2
    assert behind.stats()["share_misses"] > 160


@pytest.mark.parametrize("how", ["close", "seek"])
def test_the_one_in_whose_name_a_task_runs_may_leave(sweep, journal, how):
    def sample(index):
        journal.note("began")
        journal.wait("go")
        return row(index)

    first, second = sweep(2, Indexed(16, sample))
    first.block_till_ready_async_prefetch()
    iter(first)
    journal.wait("began", 2)
    batches = iter(second)
    first.close() if how == "close" else first.set_epoch(3) or iter(first)
    journal.note("go")
    assert [batch[0, 0] for batch in batches] == [0, 4, 8, 12]


def test_a_crash_is_recovered_from_by_all(sweep, journal):
    loaders = sweep(2, Indexed(40, dying_once(journal, 21)))
    assert [flat(each) for each in zip(*zip(*loaders, strict=True), strict=True)] == [list(range(40))] * 2


def test_a_sample_that_always_crashes_is_named_to_all(sweep):
    for batches in list(map(iter, sweep(2, Indexed(8, lambda index: die() if index == 6 else index)))):
        with pytest.raises(stoker.SampleError, match="3 crashes") as raised:
            list(batches)
        assert raised.value.index == 6


def test_an_error_is_not_passed_on(sweep, journal):
    def sample(index):
        return failing_at(9)(index) if index == 9 and journal.first_time("failure") else index

    first, second = sweep(2, Indexed(16, sample))
    with pytest.raises(stoker.SampleError, match="corrupt file 9"):
        list(first)
    assert flat(second) == list(range(16))


def test_each_counts_what_was_skipped(sweep):
    for loader in sweep(2, Indexed(40, failing_at(25, 38)), on_error="skip"):
        assert flat(loader) == [index for index in range(40) if index not in (25, 38)]
        assert loader.stats()["skipped"] == 2
    assert loader.stats()["share_hits"]


def test_a_wait_for_anothers_task_names_the_sample(sweep, journal, caplog, monkeypatch):
    monkeypatch.setattr("stoker.reading.feed.LONG_WAIT", 0.1)
    first, second = sweep(2, Indexed(1, lambda _: journal.note("began") or hang()), shuffle=False, steps=1)
    first.start_async_prefetch()
    journal.wait("began")
    with pytest.raises(TimeoutError):
        second.block_till_ready_async_prefetch(0.5)
    assert "for sample 0, which has been running" in caplog.text


def test_a_callback_ends_for_all(sweep):
    def sample(info):
        return next(iter(range(info.idx_in_epoch, 10)))

    assert [flat(each) for each in sweep(2, stoker.Callback(sample), shuffle=False)] == [list(range(10))] * 2


def test_it_goes_with_a_cache(sweep, load):
    source = stoker.Cached(Indexed(40, row), lambda sample: sample + stoker.rng().integers(99))
    alone, *loaders = load(source, 4, shuffle=True, workers=0), *sweep(2, source, shuffle=True)
    for _ in range(3):
        expected = list(alone)
        for loader in loaders:
            assert_same(list(loader), expected)
    assert loaders[0].stats()["cache_hits"] and loaders[1].stats()["share_hits"]


@pytest.mark.parametrize(
    ("count", "options", "text"),
    [
        (1, {"key": "k"}, "no other loader of this process"),
        (2, {"workers": 0}, "workers=0"),
        (2, {"start": "fork"}, "Give them one key"),
        (2, {"key": "k"}, None),
    ],
)
def test_a_loader_that_can_share_with_nobody_says_so(load, caplog, count, options, text):
    loaders = [load(range(4), 4, share=True, **options) for _ in range(count)]
    assert flat(loaders[0]) == flat(loaders[0]) == [0, 1, 2, 3]
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert [text in warning for warning in warnings] == [True] * bool(text)


def test_bad_arguments(load):
    with pytest.raises(ValueError, match="does not apply to a stream"):
        load(iter(()), share=True)
    with pytest.raises(TypeError, match="share must be True or False"):
        load(range(4), share="yes")
