"""Each step, through a loader and by plain iteration."""

import asyncio
import itertools
import math
import random
import threading
from collections import Counter

import numpy as np
import pytest
from corpora import as_lists
from oracle import assert_same, flat
from sources import EpochAware, Indexed

import stoker
from stoker import Pipeline, mix
from stoker_protocol.steps.row_packing import python_row_of


def id_of(record):
    return record["id"]


def lognormal(count):
    return [
        np.full(size, at + 1)
        for at, size in enumerate(
            np.random.default_rng(0).lognormal(5.5, 0.8, count).clip(1, 4096).astype(int)
        )
    ]


def test_an_indexed_source_with_maps_is_an_indexed_source(load, workers):
    def draw(index):
        return index, stoker.rng().integers(1 << 30), stoker.rng().integers(1 << 30)

    pipeline = Pipeline(Indexed(50, lambda index: (index, stoker.rng().integers(1 << 30)))).map(
        lambda pair: (*pair, stoker.rng().integers(1 << 30))
    )
    loader = load(pipeline, 8, shuffle=True, workers=workers)
    assert (len(pipeline), len(loader), pipeline[3][0]) == (50, 7, 3)
    assert_same(list(loader), list(load(Indexed(50, draw), 8, shuffle=True, workers=0)))
    assert loader.stats()["sources"]["source"]["items"] == 50
    assert flat(load(Pipeline(range(9)).map(lambda index: -index), 2, sampler=[4, 2, 8])) == [-4, -2, -8]


def test_it_can_be_cached_built_by_a_factory_and_told_its_epoch(load, journal):
    def note(index):
        journal.note("made")
        return index

    cached = load(stoker.Cached(Pipeline(stoker.Factory(range, (12,))).map(note, batch=2)), 4, prefetch=1)
    assert (flat(cached), flat(cached), journal.count("made")) == (list(range(12)), list(range(12)), 12)
    plain = load(EpochAware(4), 4)
    epochs = [flat(plain), flat(plain)]
    for pipeline in Pipeline(EpochAware(4)), Pipeline(EpochAware(4)).filter(lambda _: True):
        loader = load(pipeline, 4)
        assert_same([flat(loader), flat(loader)], epochs)


@pytest.mark.everywhere
def test_a_factory_may_build_a_pipeline(load, corpus):
    pipeline = corpus().map(id_of)
    assert flat(load(stoker.Factory(lambda: pipeline), 7)) == list(range(100))
    assert flat(load(Pipeline(stoker.Factory("builtins:range", (9,))).filter(lambda n: n % 2), 3)) == [
        1,
        3,
        5,
        7,
    ]


@pytest.mark.everywhere
@pytest.mark.parametrize("kind", ["files", "indexed"])
def test_random_draws_follow_neither_batch_size_nor_world_size(load, corpus, kind):
    held = np.random.default_rng()

    def draw(sample):
        return np.append(sample, [np.random.random(), random.random(), stoker.rng().random(), held.random()])

    def own_draw(sample):
        return np.append(sample, stoker.rng().random())

    start = (
        Pipeline(range(48))
        if kind == "indexed"
        else corpus(2, 24).map(id_of).map(draw).filter(lambda _: True)
    )
    pipeline = start.map(draw).map(own_draw, concurrency=3).map(draw)
    whole = np.concatenate(list(load(pipeline, 48, shuffle=True, workers=0)))
    ranks = [load(pipeline, 3, shuffle=True, shard=(rank, 2)) for rank in range(2)]
    assert_same(np.concatenate([batch for step in zip(*ranks, strict=True) for batch in step]), whole)
    assert len(np.unique(whole[:, 1:])) == whole[:, 1:].size
    assert not np.isin(np.concatenate(list(ranks[0]))[:, 1:], whole).any()


@pytest.mark.parametrize("last", ["pack", "bucket", "filter", "batch"])
def test_a_step_may_reuse_its_buffer(last):
    buffer = np.zeros(2, int)

    def fill(index):
        buffer[:] = index
        return buffer

    def twice(index):
        return map(fill, (2 * index, 2 * index + 1))

    for start in Pipeline(range(4)).map(fill), Pipeline(range(2)).flat_map(twice):
        steps = {
            "pack": start.pack(8).map(lambda row: row["tokens"]),
            "bucket": start.bucket(8),
            "filter": start.filter(len),
            "batch": start.map(list, batch=4).filter(len),
        }
        assert np.ravel(list(steps[last])).tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.everywhere
@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize("kind", ["threads", "async"])
def test_concurrent_calls_span_batches_up_to_their_limit(load, windowed, kind):
    inside = Counter()

    def enter():
        inside["now"] += 1
        inside["most"] = max(inside["most"], inside["now"])

    def leave(index):
        inside["now"] -= 1
        return index, inside["most"]

    def on_a_thread(index):
        enter()
        threading.Event().wait(0.01)
        return leave(index)

    async def as_a_task(index):
        enter()
        await asyncio.sleep(0.01)
        return leave(index)

    start = Pipeline(range(200)).filter(lambda _: True) if windowed else Pipeline(range(200))
    batches = list(
        load(start.map(on_a_thread if kind == "threads" else as_a_task, concurrency=12), 2, workers=1)
    )
    assert flat(indices for indices, _ in batches) == list(range(200))
    assert 2 < max(flat(most for _, most in batches)) <= 12


@pytest.mark.everywhere
def test_a_batch_map_gets_the_same_lists_however_the_work_is_spread(load, corpus):
    def whole(records):
        return [(record["id"], sum(map(id_of, records)), len(records)) for record in records]

    pipeline = corpus().map(whole, batch=4)
    batches = list(load(pipeline, 10, shuffle=True))
    assert_same(batches, list(load(pipeline, 10, shuffle=True, workers=0)))
    assert batches[0][2].tolist() == [4] * 8 + [2] * 2


def test_a_row_has_its_fields_positions_and_segments():
    samples = [
        {"ids": [1, 2, 3], "labels": np.int16([4, 5, 6])},
        {"ids": [], "labels": []},
        {"ids": (7, 8, 9), "labels": np.int16([1, 2, 3])},
    ]
    rows = list(Pipeline(samples).pack(4, pad={"labels": -100}))
    assert as_lists(rows) == [
        {"ids": [1, 2, 3, 7], "labels": [4, 5, 6, 1], "positions": [0, 1, 2, 0], "segments": [1, 1, 1, 2]},
        {
            "ids": [8, 9, 0, 0],
            "labels": [2, 3, -100, -100],
            "positions": [0, 1, 0, 0],
            "segments": [1, 1, 0, 0],
        },
    ]
    assert [values.dtype.name for values in rows[0].values()] == ["int64", "int16", "int32", "int32"]


@pytest.mark.parametrize(
    ("overlong", "tokens", "counts"),
    [
        ("split", 14, {"split": 1}),
        ("truncate", 9, {"truncated": 1, "truncated_tokens": 5}),
        ("drop", 5, {"dropped": 1, "dropped_tokens": 9}),
    ],
)
def test_every_token_is_delivered_or_counted(load, overlong, tokens, counts):
    pipeline = (
        Pipeline([[1] * 2, [2] * 9, [3] * 3, [4]])
        .filter(lambda t: len(t) > 1)
        .pack(4, method="best_fit", overlong=overlong)
    )
    loader = load(pipeline, 2, workers=0)
    segments = np.concatenate([batch["segments"] for batch in loader])
    stats = loader.stats()["sources"]["source"]
    assert list(stats.pop("step_seconds")) == ["0 read", "1 filter(<lambda>)", "2 pack(4)"]
    counts |= {
        "items": len(segments),
        "records": 4,
        "filtered": 1,
        "passes": 1,
        "tokens": tokens,
        "padding": (segments == 0).sum(),
    }
    assert {name: count for name, count in stats.items() if count} == counts
    assert (segments > 0).sum() == tokens


def test_best_fit_fills_rows_and_buckets_have_little_padding(load):
    samples = lognormal(2048)
    rows = list(Pipeline(samples).pack(4096, method="best_fit"))
    assert np.mean([row["segments"] > 0 for row in rows]) > 0.99
    pieces = [
        row["tokens"][row["segments"] == at + 1].tolist()
        for row in rows
        for at in range(row["segments"].max())
    ]
    assert sorted(pieces) == as_lists(samples)
    loader = load(Pipeline(samples).bucket(8192), None, collate="pad", shuffle=True)
    batches = list(loader)
    assert max(data.size for data, _ in batches) <= 8192
    assert sorted(flat(data[:, 0] for data, _ in batches)) == list(range(1, 2049))
    padding = sum((data == 0).sum() for data, _ in batches)
    assert (
        padding
        == loader.stats()["sources"]["source"]["padding"]
        < 0.08 * sum(data.size for data, _ in batches)
    )
    assert loader.stats()["samples"] == 2048


def test_buckets_take_any_size_and_any_collate(load, workers):
    clips = Pipeline([{"seconds": seconds} for seconds in (1.5, 4.0, 1.0, 5.0)]).bucket(
        10, size=lambda clip: clip["seconds"]
    )
    assert [batch["seconds"].tolist() for batch in load(clips, None, workers=workers)] == [
        [1.5, 1.0],
        [4.0, 5.0],
    ]
    assert list(load(clips, None, collate=len, workers=workers)) == [2, 2]


def test_a_mix_follows_its_schedule_and_counts_delivered_items(load):
    sources = {"a": Pipeline([[1] * 40] * 3), "b": Pipeline([[2] * 2] * 10), "unused": Pipeline([])}
    schedule = [(0, {"a": 3, "b": 1, "unused": 0}), (40, {"a": 0.1, "b": 0.9, "unused": 0})]
    loader = load(mix(sources, schedule).pack(4), 10, steps=8)
    firsts = flat(batch["tokens"][:, 0] for batch in loader)
    assert (Counter(firsts[:40]), Counter(firsts[40:])) == ({1: 30, 2: 10}, {1: 4, 2: 36})
    stats = loader.stats()["sources"]
    assert [(each["items"], each["passes"]) for each in stats.values()] == [(34, 1), (46, 9), (0, 0)]


def test_a_mix_of_mixes_multiplies_their_weights():
    inner = mix({"x": ["x"], "y": ["y"]}, {"x": 1, "y": 3})
    items = itertools.islice(mix({"inner": inner, "z": ["z"]}, {"inner": 2, "z": 3}), 100)
    assert Counter(items) == {"x": 10, "y": 30, "z": 60}


@pytest.mark.everywhere
def test_len_counts_the_files_once_and_ranks_get_equal_shares(load, corpus):
    pipeline = corpus(3, 7, extension="jsonl.gz").map(id_of)
    ranks = [load(pipeline, 5, shard=(rank, 2)) for rank in range(2)]
    assert [len(each) for each in ranks] == [3, 3]
    assert [flat(each)[10:] for each in ranks] == [[20], [20]]
    assert [each.stats()["repeated"] for each in ranks] == [0, 1]
    assert len(dropping := load(pipeline, 5, drop_last=True)) == len(list(dropping)) == 4
    assert flat(load(pipeline, 5, steps=6))[20:] == [20, *range(5)]
    with pytest.raises(TypeError, match="has no len"):
        len(load(pipeline.filter(bool), 5))
    with pytest.raises(TypeError, match="has no len"):
        len(load(pipeline, 5, steps=math.inf))


@pytest.mark.parametrize("dtype", ["u1", "<i2", ">i4", "f8", "?"])
def test_compiled_rows_are_pythons_and_stay_within_their_fields(dtype):
    compiled = pytest.importorskip("stoker_protocol._packed_rows").row_of
    fields = (("ids", np.arange(40).astype(dtype), np.ones(1, dtype).tobytes()),)
    pieces = np.array([0, 3, 31, 9, 5, 1, 38, 3])
    for first, stop, length in (0, 3, 13), (0, 3, 20), (1, 2, 9), (2, 2, 1):
        assert_same(
            compiled(fields, pieces, first, stop, length), python_row_of(fields, pieces, first, stop, length)
        )
    for first, stop, length in (0, 3, 12), (3, 4, 9), (0, 5, 99), (-1, 1, 9):
        with pytest.raises(ValueError, match="piece"):
            compiled(fields, pieces, first, stop, length)
