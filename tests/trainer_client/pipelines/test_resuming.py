"""What a pipeline's state resumes, and what it refuses."""

import itertools
import json
import math
import os
import shutil
from pathlib import Path

import pytest
from oracle import flat

import stoker
from stoker import Pipeline, mix

SAVED = Path(__file__).parents[2] / "frozen/records/pipeline_state_0.2.json"
FILES_AND_TIMES = slice(7, 9)  # in a source's entry


def id_of(record):
    return record["id"]


def state_after(loader, batches):
    items = flat(itertools.islice(loader, batches))
    return items, json.loads(json.dumps(loader.state_dict()))


def resumed(load, pipeline, state, batches, size=4, **options):
    loader = load(pipeline, size, shuffle=True, steps=math.inf, workers=0, **options)
    loader.load_state_dict(state)
    return state_after(loader, batches)


def test_resuming_makes_only_the_round_that_it_stands_in(load, corpus, journal):
    pipeline = corpus(40, 24).filter(lambda record: journal.note("record") or True).map(id_of)
    first = load(pipeline, 4, shuffle=True, steps=math.inf, workers=0)
    _, state = state_after(first, 200)
    expected, before = resumed(load, pipeline, state, 1)[0], journal.count("record")
    assert resumed(load, pipeline, state, 2, size=2)[0] == expected
    assert journal.count("record") - before == 3 * 8
    assert len(json.dumps(state["sources"])) < 500


def test_each_source_keeps_its_place_under_other_weights_and_company(load, corpus):
    sources = {
        "a": corpus().map(id_of),
        "b": Pipeline(range(100, 150)),
        "c": Pipeline(range(200, 230)).filter(bool),
    }

    def mix_of(**weights):
        return mix({name: sources[name] for name in weights}, weights)

    got, state = state_after(load(mix_of(a=1, b=1), 4, shuffle=True, steps=math.inf), 5)
    for weights in {"a": 1, "b": 4, "c": 2}, {"c": 1}, {"b": 1, "a": 9}:
        more, state = resumed(load, mix_of(**weights), state, 10)
        got += more
    for number, name in enumerate(sources):
        own = [item for item in got if item // 100 == number]
        assert own == flat(load(mix_of(**{name: 1}), len(own), shuffle=True, steps=1, workers=0))


@pytest.mark.parametrize(
    "change",
    [
        lambda p: p.windows(records=9),
        lambda p: p.windows(per_round=2),
        lambda p: p.windows(bytes=999),
        lambda p: p.filter(bool),
    ],
)
def test_other_settings_are_refused_at_once(load, corpus, change):
    pipeline = corpus().map(id_of)
    _, state = state_after(load(pipeline, 4, workers=0), 3)
    with pytest.raises(
        stoker.StateError, match=r"had windows\(records=8, bytes=16777216, per_round=3\), and now"
    ):
        load(change(pipeline), 4, workers=0).load_state_dict(state)


def edit(file):
    file.write_bytes(file.read_bytes().replace(b"document", b"Document"))
    os.utime(file, (1, 1))


CHANGES = {
    "new": lambda folder: shutil.copy(folder / "0000.jsonl", folder / "more.jsonl"),
    "gone": lambda folder: (folder / "0003.jsonl").unlink(),
    "longer": lambda folder: (folder / "0003.jsonl").write_bytes(
        (folder / "0003.jsonl").read_bytes() + b"{}"
    ),
    "one edited": lambda folder: edit(folder / "0003.jsonl"),
    "all edited": lambda folder: list(map(edit, folder.iterdir())),
}


@pytest.mark.everywhere
@pytest.mark.parametrize("change", CHANGES)
def test_files_that_have_changed_are_refused_also_by_a_warm_job(load, corpus, tmp_path, change):
    pipeline = corpus().map(id_of)
    _, state = state_after(load(pipeline, 4), 3)
    CHANGES[change](tmp_path / "corpus")
    loader = load(pipeline, 4)
    loader.load_state_dict(state)
    batches = iter(loader)
    for _ in range(2):
        with pytest.raises(stoker.StateError, match="have changed since the state was saved"):
            next(batches)
    assert loader.state_dict() == state


def test_a_copy_of_the_files_resumes_with_a_warning(load, corpus, tmp_path, caplog):
    _, state = state_after(load(corpus().map(id_of), 4, workers=0), 3)
    shutil.copytree(tmp_path / "corpus", tmp_path / "copy", copy_function=shutil.copy)
    for file in (tmp_path / "copy").iterdir():
        os.utime(file, (1, 1))
    loader = load(stoker.read(tmp_path / "copy").windows(records=8, per_round=3).map(id_of), 4, workers=0)
    loader.load_state_dict(state)
    assert flat(loader) == list(range(12, 100))
    assert "taken to be copies" in caplog.text


def test_a_changed_filter_resumes_with_a_warning(load, corpus, caplog):
    ids = corpus().map(id_of)
    _, state = state_after(load(ids.filter(lambda _: True), 4, workers=0), 3)
    loader = load(ids.filter(lambda number: number != 15), 4, workers=0)
    loader.load_state_dict(state)
    assert flat(loader) == [12, 13, 14, *range(16, 100)]
    assert "now give 7 items where they gave 8" in caplog.text


def test_a_state_without_its_sources_is_refused(load, corpus):
    loader = load(corpus().map(id_of), 4, workers=0)
    assert loader.state_dict()["sources"] == []
    loader.load_state_dict(state_after(loader, 3)[1] | {"sources": []})
    with pytest.raises(stoker.StateError, match="damaged"):
        flat(loader)


def frozen_pipeline(corpus):
    def tokens(record):
        return record["tokens"] + stoker.rng().integers(1000)

    sources = {
        kind: corpus(name=kind, extension=kind).map(tokens) for kind in ("jsonl", "jsonl.gz", "parquet")
    }
    sources["tar"] = corpus(name="tar", extension="tar").map(lambda record: json.loads(record["tokens"]))
    sources["indexed"] = Pipeline([[number] * number for number in range(30)])
    return (
        mix(sources, dict(zip(sources, (0.3, 0.1, 0.2, 0.25, 0.15), strict=True)))
        .pack(64)
        .map(lambda row: row["tokens"].sum())
    )


def test_a_saved_sample_resumes_to_the_same_items(load, corpus):
    """Its `files` are left to this run, since a file's size depends on the library that wrote it."""
    saved, pipeline = json.loads(SAVED.read_text()), frozen_pipeline(corpus)
    _, fresh = state_after(load(pipeline, 4, shuffle=True, steps=math.inf, workers=0), 10)
    for old, new in zip(saved["state"]["sources"], fresh["sources"], strict=True):
        old[FILES_AND_TIMES] = new[FILES_AND_TIMES]
    assert fresh == saved["state"]
    assert resumed(load, pipeline, saved["state"], 10)[0] == saved["next"]
