"""Each mistake and each fault names its argument, or its source, file and record."""

import itertools
import math
import re

import corpora
import numpy as np
import pytest
from coordination import hang, wait_until
from file_server import FileServer
from oracle import flat, warnings_in
from sources import die

import stoker
from stoker import Pipeline, mix

TEN = Pipeline(range(10))
PAIR = {"a": TEN, "b": TEN}


def id_of(record):
    return record["id"]


def failing_at(number, fail=lambda: 1 / 0):
    return lambda record: fail() if record["id"] == number else record["id"]


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: Pipeline(iter([])), "source must have __len__"),
        (lambda: Pipeline("a.jsonl"), "stoker.read"),
        (lambda: TEN.map(3), "fn must be callable"),
        (lambda: TEN.map(abs, batch=0), "batch must be"),
        (lambda: TEN.map(abs, concurrency=1.5), "concurrency must be"),
        (lambda: TEN.pack(0), "length must be"),
        (lambda: TEN.pack(4, method="first_fit"), "method must be"),
        (lambda: TEN.pack(4, overlong=True), "overlong must be"),
        (lambda: TEN.pack(4, pad=None), "pad must be"),
        (lambda: TEN.bucket(math.nan), "budget must be"),
        (lambda: TEN.windows(per_round=0), "per_round must be"),
        (lambda: mix({}, {}), "sources must"),
        (lambda: mix({"a": 3}, {"a": 1}), r"sources\['a'\]"),
        (lambda: mix(PAIR, {"a": 1}), "lacks the source 'b'"),
        (lambda: mix(PAIR, {"a": 1, "b": 1, "c": 1}), "has 'c'"),
        (lambda: mix(PAIR, {"a": 1, "b": -1}), r"weights\['b'\]"),
        (lambda: mix(PAIR, {"a": 1, "b": math.nan}), r"weights\['b'\]"),
        (lambda: mix(PAIR, {"a": 1, "b": "1"}), r"weights\['b'\]"),
        (lambda: mix(PAIR, {"a": 0, "b": 0}), "all 0"),
        (lambda: mix(PAIR, [0.5, 0.5]), "weights must"),
        (lambda: mix(PAIR, [(5, {"a": 1, "b": 1})]), "start at 0"),
        (lambda: mix({"a": TEN, "b": TEN.bucket(4)}, {"a": 1, "b": 1}), "bucket"),
        (lambda: stoker.Loader(mix(PAIR, {"a": 1, "b": 1})), "needs steps"),
        (lambda: stoker.Loader(TEN.bucket(4), 2), "batch_size=None"),
        (lambda: stoker.Loader(TEN.filter(bool), sampler=[1]), "sampler"),
        (lambda: stoker.Cached(TEN.filter(bool)), "indexed source with maps"),
    ],
)
def test_a_wrong_argument_is_named(call, text):
    with pytest.raises((TypeError, ValueError), match=text):
        call()


@pytest.mark.parametrize(
    ("step", "sample", "text"),
    [
        (lambda p: p.pack(4), {"ids": [1], "text": "a"}, "has in 'text' a str"),
        (lambda p: p.pack(4), {"ids": [1], "mask": [1, 1]}, "needs one length"),
        (lambda p: p.pack(4), {"positions": [1]}, "makes itself"),
        (lambda p: p.pack(4), np.zeros((2, 2)), "1-D"),
        (lambda p: p.pack(4, pad=-1), np.uint16([1]), "does not fit"),
        (lambda p: p.pack(4, pad={"label": 0}), {"labels": [1]}, "lacks the field 'label'"),
        (lambda p: p.pack(4, method="best_fit"), [1] * 5, "overlong"),
        (lambda p: p.bucket(4), [1] * 5, "over bucket's budget"),
        (lambda p: p.bucket(4), {"audio": [1]}, "size function"),
        (lambda p: p.bucket(4), (np.zeros(9), 1), "a tuple, whose len"),
        (lambda p: p.bucket(4), np.zeros((1, 16_000)), "counts its channels"),
        (lambda p: p.flat_map(lambda text: text), "text", "return a str"),
        (lambda p: p.map(lambda samples: [], batch=2), 1, "returned 0"),
        (lambda p: p.map(lambda samples: {"a": 1}, batch=2).filter(bool), 1, "returned a dict"),
    ],
)
def test_a_sample_that_a_step_cannot_take_is_named(load, step, sample, text):
    pipeline = step(Pipeline([sample]))
    for items in pipeline, load(pipeline, None, workers=0):
        with pytest.raises(stoker.SampleError, match=f"sample 0 .*{text}"):
            next(iter(items))


@pytest.mark.everywhere
@pytest.mark.parametrize("stage", ["window", "item"])
@pytest.mark.parametrize("how", ["raises", "crashes", "hangs"])
@pytest.mark.long_after_first
def test_a_failure_names_the_source_the_file_and_the_record_at_its_turn(load, corpus, stage, how):
    fail = {"raises": lambda: 1 / 0, "crashes": die, "hangs": hang}[how]
    web = corpus().map(failing_at(42, fail))
    pipeline = mix({"web": web.filter(bool) if stage == "window" else web}, {"web": 1})
    loader, got = load(pipeline, 1, steps=100, sample_timeout=0.1 if how == "hangs" else None), []
    with pytest.raises(
        stoker.SampleError, match=r"line 18 of '.*0001.jsonl' in the source 'web' of loader"
    ) as caught:
        got.extend(int(batch[0]) for batch in loader)
    assert got == (list(range(1, 41)) if stage == "window" else list(range(42)))
    assert {"raises": "ZeroDivisionError", "crashes": "3 crashes", "hangs": "timed out"}[how] in str(
        caught.value
    )


def test_an_item_is_traced_to_its_record_through_a_window(load, corpus, workers):
    loader = load(corpus().filter(lambda record: record["id"] % 2).map(failing_at(31)), 4, workers=workers)
    with pytest.raises(stoker.SampleError, match=r"an item made from line 7 of '.*0001.jsonl'") as caught:
        flat(loader)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_failed_window_is_tried_again_by_the_next_call(load, corpus, journal, workers):
    def keep(record):
        return record["id"] != 10 or journal.count("mended") or 1 / 0

    batches = iter(load(corpus(1).filter(keep).map(id_of), 8, workers=workers))
    assert flat([next(batches)]) == list(range(8))
    with pytest.raises(stoker.SampleError):
        next(batches)
    journal.note("mended")
    assert flat(batches) == list(range(8, 25))


@pytest.mark.everywhere
@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("stage", ["window", "item"])
def test_a_bad_line_can_be_forgiven(load, corpus, tmp_path, caplog, on_error, stage):
    pipeline, file = corpus(2).map(id_of), tmp_path / "corpus/0001.jsonl"
    file.write_bytes(file.read_bytes().replace(b'{"id": 30', b'{"id" 30'))
    pipeline = pipeline.filter(lambda _: True) if stage == "window" else pipeline
    loader = load(pipeline, 4, on_error=on_error)
    instead = [31] if (on_error, stage) == ("replace", "item") else []
    assert flat(loader) == [*range(30), *instead, *range(31, 50)]
    assert (loader.stats()["replaced"], loader.stats()["skipped"]) == ((1, 0) if instead else (0, 1))
    assert re.search(r"line 6 of '.*0001.jsonl'.* cannot be read", caplog.text)
    with pytest.raises(stoker.SampleError, match="max_errors=0"):
        flat(load(pipeline, 4, on_error=on_error, max_errors=0))


def test_max_errors_ends_a_source_in_which_every_record_fails(load):
    pipeline = Pipeline(range(10**9)).filter(lambda _: 1 / 0).windows(records=8)
    with pytest.raises(stoker.SampleError, match="max_errors=20"):
        flat(load(pipeline, 4, on_error="skip", max_errors=20))


def test_bad_files_are_named(load, corpus, tmp_path, workers):
    with pytest.raises(stoker.SourceError, match=r"'nothing'.*none/\*\.parquet"):
        flat(
            load(
                mix({"nothing": stoker.read(tmp_path / "none/*.parquet")}, {"nothing": 1}),
                steps=1,
                workers=workers,
            )
        )
    corpus(extension="parquet")
    with pytest.raises(stoker.SampleError, match=r"0000.parquet.*'txet'"):
        flat(load(stoker.read(tmp_path / "corpus", columns=["txet"]), workers=workers))
    pipeline, file = corpus(name="cut", extension="jsonl.gz").map(id_of), tmp_path / "cut/0002.jsonl.gz"
    file.write_bytes(file.read_bytes()[:-20])
    for use in flat, len:
        with pytest.raises(stoker.SampleError, match=r"0002.jsonl.gz"):
            use(load(pipeline, 5, workers=workers, on_error="skip"))


def test_a_store_that_fails_now_and_then_or_forbids(load, corpus, tmp_path):
    corpora.shards(tmp_path, "parquet", 3, 20)
    with FileServer(tmp_path) as server:
        pipeline = stoker.read(server.url + "/000{0..2}.parquet").map(id_of)
        server.faults.extend([503, None, "reset"])
        assert flat(load(pipeline, 8)) == list(range(60))
        server.status = 403
        with pytest.raises(stoker.SourceError, match=r"0000.parquet"):
            flat(load(pipeline, 8))


def test_a_filter_that_passes_nothing_is_reported(load, corpus, caplog, workers):
    nothing = corpus().filter(lambda record: False)
    assert flat(load(nothing, 4, workers=workers)) == []
    assert "Does a filter pass nothing?" in caplog.text
    endless = mix({"code": nothing, "web": TEN}, {"code": 1, "web": 1})
    with pytest.raises(stoker.SampleError, match=r"the source 'code' .* gives no item in a whole pass"):
        flat(load(endless, 4, steps=math.inf, workers=workers))
    with pytest.raises(stoker.SourceError, match="'code' gives no item"):
        list(itertools.islice(endless, 4))


def test_a_long_search_for_an_item_is_reported_as_it_goes(load, caplog):
    loader = load(Pipeline(range(10**12)).filter(lambda _: False), 4)

    def warned():
        with pytest.raises(TimeoutError):
            loader.block_till_ready_async_prefetch(0.05)
        return any("50,000 records in a row" in text for text in warnings_in(caplog))

    wait_until(warned, "the warning")


@pytest.mark.parametrize("stage", ["window", "item"])
@pytest.mark.parametrize("concurrency", [None, 2])
def test_one_bad_record_in_a_list_is_named_and_spoils_no_other(load, corpus, stage, concurrency):
    pipeline = corpus(1).map(
        lambda records: list(map(failing_at(5), records)), batch=4, concurrency=concurrency
    )
    pipeline = pipeline.filter(lambda _: True) if stage == "window" else pipeline
    with pytest.raises(stoker.SampleError, match=r"line 6 of .* ZeroDivisionError"):
        flat(load(pipeline, 8, workers=0))
    assert flat(load(pipeline, 8, workers=0, on_error="skip", max_errors=1)) == [*range(5), *range(6, 25)]


@pytest.mark.parametrize("again", [lambda number: number % 2, lambda number: False])
def test_steps_that_give_other_items_the_second_time_are_an_error(load, again):
    seen = set()

    def keep(number):
        return again(number) if number in seen else seen.add(number) or not number % 2

    pipeline = Pipeline(range(64)).filter(keep).windows(records=8)
    with pytest.raises(stoker.SampleError, match="must give the same result each time"):
        flat(load(pipeline, 2, shuffle=True, memory=20_000, on_error="skip", workers=0))


def test_ranks_that_skip_by_themselves_and_a_jump_by_set_epoch_are_warned_of(load, corpus, caplog):
    loader = load(
        corpus().filter(failing_at(3)).map(id_of), 2, shard=(0, 2), steps=2, on_error="skip", workers=0
    )
    for epoch in 0, 1:
        loader.set_epoch(epoch)
        assert len(list(loader)) == 2
    assert "Unless that fails on all ranks" in caplog.text and "cannot jump" not in caplog.text
    loader.set_epoch(5)
    iter(loader)
    assert "set_epoch cannot jump" in caplog.text


def test_a_warning_about_the_files_reaches_the_trainer(load, corpus, tmp_path, caplog, workers):
    pipeline = corpus(1).map(id_of)
    (tmp_path / "corpus/more.jsonl.xz").touch()
    assert len(flat(load(pipeline, 8, workers=workers))) == 25
    assert "more.jsonl.xz' may hold data" in caplog.text


def test_a_filter_that_stops_passing_within_a_batch_is_reported(load, caplog):
    pipeline = Pipeline(range(60_000)).filter(lambda number: number % 59_999 == 0)
    assert flat(load(pipeline, 4, workers=0)) == [0, 59_999]
    assert "50,000 records in a row" in caplog.text


def test_one_long_file_and_a_renamed_source_are_warned_of(load, corpus, caplog):
    def state_of(name, pipeline, state=None):
        loader = load(mix({name: pipeline.map(id_of)}, {name: 1}), 4, shuffle=True, steps=9, workers=0)
        if state:
            loader.load_state_dict(state)
        next(iter(loader))
        return loader.state_dict()

    state = state_of("web", corpus())
    assert not warnings_in(caplog)
    state_of("Web", corpus(1, 100, name="long"), state)
    assert "a place for the source 'web'" in caplog.text and "only 1 place at once" in caplog.text
