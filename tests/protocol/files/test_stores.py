import os
import sys
import threading
import traceback
import warnings

import numpy as np
import pyarrow.parquet as pq
import pytest
from coordination import PATIENCE, wait_until
from corpora import as_documents, blocks_of, described, documents, next_window, read, shards, windows, write

from stoker_protocol.files import connections, http, remote
from stoker_protocol.files.blocks import BlockReader, count
from stoker_protocol.files.description import BadFile
from stoker_protocol.files.listing import list_files

DOCUMENTS = documents(300)


def served(server, name, records=DOCUMENTS, **options):
    write(server.folder / name, records, **options)
    return f"{server.url}/{name}"


def noise(rows, *names):
    rng = np.random.default_rng(0)
    return [{name: rng.bytes(1000) for name in names} for _ in range(rows)]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather", "jsonl", "jsonl.zst", "tar", "tgz"])
def test_a_served_file_is_cut_as_a_local_one(server, kind):
    url, local = described(served(server, f"a.{kind}")), described(server.folder / f"a.{kind}")
    for block, same in zip(blocks_of(url, 30_000), blocks_of(local, 30_000), strict=True):
        cuts = [cut for cut, _ in windows(local, same, 70)]
        assert [cut for cut, _ in windows(url, block, 70)] == cuts
        if len(cuts) > 1:
            assert [cut for cut, _ in windows(url, block, 70, at=cuts[0].following)] == cuts[1:]


def test_parquet_costs_its_footer_and_its_selected_chunks(server, monkeypatch):
    monkeypatch.setattr(remote, "PIECE_BYTES", 64 << 10)
    records = noise(400, "a", "b", "c", "d")
    url = served(server, "a.parquet", records)
    files = described(url, columns=["a", "c"])
    assert count(files, *blocks_of(files)) == 400
    (footer,) = server.gets
    server.requests.clear()
    assert read(url, columns=["a", "c"]) == [{"a": each["a"], "c": each["c"]} for each in records]
    assert footer.stop - footer.start == 64 << 10
    metadata = pq.read_metadata(server.folder / "a.parquet")
    chunks = [metadata.row_group(group).column(column) for group in range(4) for column in (0, 2)]
    assert server.bytes_sent == sum(chunk.total_compressed_size for chunk in chunks)


@pytest.mark.parametrize("kind", ["parquet", "arrow", "jsonl", "tar"])
def test_a_small_shard_costs_one_request(server, monkeypatch, kind):
    monkeypatch.setattr(remote, "PIECE_BYTES", 1 << 20)
    monkeypatch.setattr(remote, "SMALL_FILE_BYTES", 256 << 10)
    assert as_documents(read(served(server, f"a.{kind}", DOCUMENTS[:30], group=10))) == DOCUMENTS[:30]
    assert len(server.gets) == 1


def test_a_tar_is_read_from_its_locator_and_ahead_of_its_reader(server):
    files = described(served(server, "a.tar", noise(100, "bin")))
    (block,) = blocks_of(files)
    local = described(server.folder / "a.tar")
    at = next(windows(local, *blocks_of(local), 50))[0].following
    with BlockReader(files, block, at):
        wait_until(lambda: len(server.gets) == 9, "eight pieces to be read ahead")
    assert min(request.start for request in server.gets) == at[0] - at[0] % remote.PIECE_BYTES


def test_readers_that_outnumber_the_budget_keep_within_it(server, monkeypatch, closing):
    monkeypatch.setattr(remote, "BUDGET_BYTES", 4 * remote.PIECE_BYTES)
    files = described(served(server, "a.jsonl"))
    (block,) = blocks_of(files)
    readers = [closing(BlockReader(files, block, ())) for _ in range(10)]
    for start in range(0, 300, 100):
        for reader in readers:
            assert as_documents(next_window(reader, files, block, 100)[1]) == DOCUMENTS[start : start + 100]
            assert sum(piece.stop - piece.start for piece in remote._budget._held) <= remote.BUDGET_BYTES


def test_sizes_are_asked_for_side_by_side(server):
    shards(server.folder, "jsonl", 12, 1)
    server.before_answer = threading.Barrier(12, timeout=PATIENCE).wait
    listed = list_files(described(server.url + "/{0000..0011}.jsonl"))
    assert [file.size for file in listed] == [path.stat().st_size for path in sorted(server.folder.iterdir())]
    assert not server.gets


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_passing_errors_are_tried_again(server, kind):
    server.faults.extend([500, "short", 429, None, "reset", 503, "short"])
    assert as_documents(read(served(server, f"a.{kind}"))) == DOCUMENTS
    assert not server.faults


def test_a_request_that_hangs_is_tried_again(server, monkeypatch):
    files = described(served(server, "a.jsonl", DOCUMENTS[:5]))
    (block,) = blocks_of(files)
    monkeypatch.setattr(connections, "TIMEOUT_SECONDS", 0.2)
    server.faults.append("hang")
    assert count(files, block) == 5


@pytest.mark.parametrize(
    ("status", "requests", "words"),
    [(403, 1, "access is forbidden"), (404, 1, "404"), (503, 8, "8 attempts.*503")],
)
def test_an_error_names_the_file_and_no_secret(server, status, requests, words):
    url = served(server, "a.parquet").replace("://", "://me:hunter2@") + "?signature=hunter2"
    files = described(url)
    (block,) = blocks_of(files)
    server.status = status
    with pytest.raises(BadFile, match=f"{server.url}/a.parquet'.*{words}") as caught:
        count(files, block)
    assert len(server.gets) == requests
    assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + repr(files)


def test_listing_explains_what_it_cannot_do(server, monkeypatch):
    with pytest.raises(BadFile, match=r"a\.tar' does not exist"):
        read(f"{server.url}/a.tar")
    with pytest.raises(BadFile, match="cannot be listed over HTTP"):
        read(f"{server.url}/*.tar")
    with pytest.raises(BadFile, match="scheme that fsspec does not know"):
        read("nonesuch://a.tar")
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(BadFile, match=r"needs the package gcsfs: run pip install 'stoker\[files\]'"):
        read("gs://corpus/a.tar", storage_options={"token": "anon", "endpoint_url": server.url})


def test_a_url_that_is_signed_for_get_alone_is_read(server):
    server.has_head = False
    urls = [served(server, "a.jsonl") + "?signature=1", served(server, "empty.jsonl", [])]
    assert as_documents(read(urls)) == DOCUMENTS


def test_a_server_without_ranges_gives_the_right_bytes_or_an_error(server, monkeypatch):
    server.has_ranges = False
    url = served(server, "a.jsonl")
    assert as_documents(read(url)) == DOCUMENTS
    monkeypatch.setattr(http, "MAX_BYTES_WITHOUT_RANGES", 10_000)
    with pytest.raises(BadFile, match="does not send the ranges"):
        read(url)


@pytest.mark.parametrize("name", ["a.tar", "a.parquet", "a.arrow"])
def test_an_object_that_changes_under_its_reader_is_refused(server, name):
    files = described(served(server, name, noise(300, "bin"), group=20))
    (block,) = blocks_of(files)
    with BlockReader(files, block, ()) as reader:
        os.utime(server.folder / name, (1, 1))
        with pytest.raises(BadFile, match=f"^'{server.url}/{name}' has changed"):
            next_window(reader, files, block)


def test_a_fork_reads_after_its_parent_has_and_leaves_it_able_to(server):
    url = served(server, "a.parquet")
    assert as_documents(read(url)) == DOCUMENTS
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            os._exit(as_documents(read(url)) != DOCUMENTS)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert as_documents(read(url)) == DOCUMENTS


def test_any_store_of_fsspec_is_listed_read_and_watched(tmp_path, quick_stores):
    import fsspec

    memory = fsspec.filesystem("memory")
    root = f"memory://{tmp_path.name}"
    for name, path in zip(["a/0", "a/1", "b/2"], shards(tmp_path, "jsonl", 3, 100), strict=True):
        memory.pipe(f"{root}/{name}.jsonl", path.read_bytes())
    memory.pipe({f"{root}/_temporary/x.jsonl": b"{}", f"{root}/.trash/1.jsonl": b"{}"})
    try:
        for paths in (
            root,
            root + "/[ab]",
            root + "/**/[0-9].jsonl",
            [root + "/a/{0..1}.jsonl", root + "/b/"],
        ):
            assert as_documents(read(paths)) == DOCUMENTS
        files = described(root)
        block = next(blocks_of(files))
        assert block.file.path == f"{root}/a/0.jsonl"
        memory.pipe(block.file.path, memory.cat(block.file.path).upper())
        with pytest.raises(BadFile, match="has changed"):
            count(files, block)
    finally:
        connections.disconnect()
        memory.rm(root, recursive=True)
