"""What holds for every format."""

import itertools
import mmap
import os

import corpora
import pytest
from corpora import as_documents, as_lists, blocks_of, described, documents, next_window, read, windows, write

from stoker_protocol.files.blocks import BlockReader, count
from stoker_protocol.files.description import BadFile
from stoker_protocol.files.records import records_of

KINDS = [
    "parquet",
    "arrow",
    "feather",
    "arrow.gz",
    "jsonl",
    "jsonl.gz",
    "JSONL.ZST",
    "tar",
    "tgz",
    "tar.zstd",
]
DOCUMENTS = documents(60)


every_kind = pytest.mark.parametrize("path", KINDS, indirect=True)


@pytest.fixture(params=["parquet", "arrow", "jsonl", "tar"])
def path(request, tmp_path):
    return write(tmp_path / f"a.{request.param}", DOCUMENTS, group=13)


@every_kind
def test_blocks_of_any_size_have_each_record_once(path):
    files = described(path)
    for size in (211, 1500, 2**40):
        assert as_documents(read(path, size)) == DOCUMENTS
        assert sum(count(files, block) for block in blocks_of(files, size)) == len(DOCUMENTS)


@every_kind
def test_a_reader_opened_at_a_locator_cuts_as_one_that_read_up_to_it(path):
    files = described(path)
    limits = [(13, 2**30), (20, 2**30), (9, 700), (5, 1)]
    for block, (records, size) in itertools.product(blocks_of(files, 5000), limits):
        at = ()
        for cut, window in windows(files, block, records, size):
            with BlockReader(files, block, at) as reader:
                again, same = next_window(reader, files, block, records, size)
            assert again == cut
            assert as_lists(list(same)) == as_lists(list(window))
            assert [same.where(n) for n in range(len(same))] == [window.where(n) for n in range(cut.count)]
            assert 0 < cut.count <= (records if size > 1 else 1) or (at, cut.following) == ((), None)
            assert 0 <= cut.digest < 2**63
            at = cut.following


def test_the_digest_follows_the_content_and_not_the_path(path):
    def digests(records, name):
        files = described(write(path.with_name(name + path.name), records, group=13))
        return [cut.digest for cut, _ in windows(files, *blocks_of(files), 20)]

    edited = [
        each | {"tokens": [*each["tokens"][:-1], 99]} if each["id"] == 30 else each for each in DOCUMENTS
    ]
    first = digests(DOCUMENTS, "first")
    assert digests(DOCUMENTS, "second") == first
    assert [a == b for a, b in zip(digests(edited, "third"), first, strict=True)] == [True, False, True]


def test_records_outlive_the_mapping_of_their_window(path):
    files = described(path)
    (block,) = blocks_of(files)
    with open(os.memfd_create("window"), "wb") as out, BlockReader(files, block, ()) as reader:
        reader.write_window(out, 100, 2**30)
        with mmap.mmap(out.fileno(), 0, prot=mmap.PROT_READ) as mapping:
            records = list(records_of(memoryview(mapping), files, block))
    assert as_documents(records) == DOCUMENTS
    assert "__key__" in records[0] or records[0]["tokens"].flags.writeable


def test_columns_are_selected_and_a_missing_one_is_named(path):
    assert [list(each) for each in as_documents(read(path, columns=["text", "id"]))] == [["text", "id"]] * 60
    with pytest.raises(BadFile, match="has no column 'txt': it has 'id', 'text', 'tokens'"):
        read(path, columns=["txt"])


def test_a_file_that_changes_is_refused(path):
    files = described(path)
    (block,) = blocks_of(files)
    with BlockReader(files, block, ()) as reader:
        next_window(reader, files, block, 5)
        os.utime(path, (1, 1))
        with pytest.raises(BadFile, match=f"{path.name}' has changed"):
            next_window(reader, files, block, 5)
    with pytest.raises(BadFile, match="has changed"):
        count(files, block)
    path.unlink()
    with pytest.raises(BadFile, match="No such file"):
        count(files, block)


@every_kind
def test_a_cut_off_file_is_refused(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 3])
    with pytest.raises(BadFile, match="not JSON" if path.suffix == ".jsonl" else path.name):
        read(path)


@pytest.mark.parametrize("kind", ["jsonl.gz", "jsonl.zst", "tar.gz", "tar.zst"])
def test_joined_files_are_read_to_the_end(tmp_path, kind):
    joined = tmp_path / f"all.{kind}"
    joined.write_bytes(b"".join(path.read_bytes() for path in corpora.shards(tmp_path, kind, 3, 20)))
    assert as_documents(read(joined)) == DOCUMENTS


@pytest.mark.parametrize("kind", ["jsonl", "tar"])
def test_a_compressed_file_with_a_plain_name_is_told_so(tmp_path, kind):
    path = write(tmp_path / f"a.{kind}.gz", DOCUMENTS).rename(tmp_path / f"a.{kind}")
    with pytest.raises(BadFile, match=r"is compressed, so its name must end in \.gz"):
        read(path)
