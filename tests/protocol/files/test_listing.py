import os
from pathlib import Path

import pytest
from corpora import described

from stoker_protocol.files.description import DEFAULT_CACHE_BYTES, BadFile, shown
from stoker_protocol.files.listing import list_files

NAMES = """
a/08.tar a/09.tar a/10.TAR a/10.tar a/_SUCCESS a/.11.tar a/notes.txt a/deep/1.jsonl.gz a/_temporary/1.tar
b[1]/x.pq b[1]/{1..2}.pq b1/y.pq c/part-0 c/part-1 c/_SUCCESS
hf/dataset_dict.json hf/train/state.json hf/train/dataset_info.json
hf/train/data-0.arrow hf/train/cache-1.arrow
""".split()  # noqa: SIM905


@pytest.fixture
def listed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in NAMES:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    return lambda paths, **more: " ".join(
        os.path.relpath(file.path) for file in list_files(described(paths, **more))
    )


def test_entries_keep_their_order_and_their_matches_are_sorted(listed):
    os.symlink("..", "a/deep/circle")
    assert listed("a") == "a/08.tar a/09.tar a/10.TAR a/10.tar a/deep/1.jsonl.gz"
    os.unlink("a/deep/circle")
    assert listed("a", format="jsonl") == listed("**/*.gz") == listed("a/d*") == "a/deep/1.jsonl.gz"
    assert listed("a/**") == listed("a")
    assert listed(["a/1*", Path("b1"), "a/{08..09}.tar"]) == "a/10.TAR a/10.tar b1/y.pq a/08.tar a/09.tar"
    assert listed("a/{10,08}.tar") == "a/08.tar a/10.tar"
    assert listed("c", format="jsonl") == listed("c/*", format="jsonl") == "c/part-0 c/part-1"
    assert listed("hf") == listed("hf/train/*") == "hf/train/data-0.arrow"


def test_a_name_that_exists_is_no_pattern(listed):
    assert listed("b[1]/x.pq") == listed("b[1]/x*") == "b[1]/x.pq"
    assert listed("b[1]/{1..2}.pq") == "b[1]/{1..2}.pq"


def test_what_gives_no_file_is_named(listed):
    os.mkfifo("pipe.tar")
    os.symlink("nowhere", "b1/z.pq")
    for paths, words in {
        "a/*.parquet": r"no file matches '.*a/\*\.parquet'",
        "a/{08..11}.tar": r"a/11\.tar' does not exist",
        "a/{0..99999999999}.tar": "more than 1,000,000 names",
        "c": "has no file of a known format",
        "c/part-0": "does not tell its format: pass format=",
        "pipe.tar": "is a pipe",
        "b1": r"z\.pq' is a link to a file that does not exist",
    }.items():
        with pytest.raises(BadFile, match=words):
            listed(paths)


def test_formats_follow_from_names(tmp_path):
    expected = {
        "a.gz.PARQUET": ("parquet", True),
        "b.arrow": ("arrow", False),
        "c.feather": ("arrow", True),
        "d.ndjson": ("jsonl", True),
        "e.json.zstd": ("jsonl", False),
        "f.tgz": ("tar", False),
    }
    for name in expected:
        (tmp_path / name).touch()
    assert [(file.format, file.splittable) for file in list_files(described(tmp_path))] == list(
        expected.values()
    )


def test_arguments_are_made_absolute_and_secrets_are_not_shown(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    files = described(
        ["~/a", "b", "file:///c", "S3://d/e"], storage_options={"secret": "hunter2"}, cache="~/f"
    )
    assert files.paths == ("/home/me/a", os.path.abspath("b"), "/c", "s3://d/e")
    assert (files.cache, files.cache_bytes) == ("/home/me/f", DEFAULT_CACHE_BYTES)
    assert described("a", cache=("f", 5e9)).cache_bytes == 5_000_000_000
    assert "hunter2" not in repr(files)
    assert shown("sftp://me:hunter2@host/a?.tar") == "sftp://me@host/a?.tar"
    assert shown("https://token@host/a.tar?hunter2") == "https://host/a.tar"
    assert shown("abfs://box@account/a.tar?sig=hunter2") == "abfs://box@account/a.tar"


def test_a_wrong_argument_is_named():
    for name, values in {
        "paths": [3, "", [], ["a", None], {"a", "b"}, b"a"],
        "format": ["csv"],
        "columns": ["text", [], ["a", "a"], [1]],
        "storage_options": ["anon", {1: 2}],
        "cache": [True, ("a", 0), ("a", "1GB"), "s3://a"],
    }.items():
        for value in values:
            with pytest.raises((TypeError, ValueError), match=f"^{name}"):
                described(**{"paths": "a", name: value})


def test_a_folder_that_would_give_other_records_than_it_seems_to_is_told_of(listed):
    for name in (
        "d/a.jsonl",
        "d/b.jsonl.bz2",
        "d/stats.json",
        "hf/test/dataset_info.json",
        "hf/test/data-0.arrow",
    ):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    with pytest.warns(UserWarning, match=r"b\.jsonl\.bz2' and 1 more may hold data"):
        assert listed("d") == "d/a.jsonl"
    with pytest.warns(UserWarning, match=r"a\.jsonl' 2 times"):
        listed(["d/a*", "d/*.jsonl"])
    with pytest.raises(BadFile, match=r"has the splits \['test', 'train'\]"):
        listed("hf")
    for total in 1, 2:
        Path(f"hf/test/data-00000-of-0000{total}.arrow").touch()
    with pytest.raises(BadFile, match="shards of several saves"):
        listed("hf/test")
