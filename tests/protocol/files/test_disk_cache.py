import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from corpora import as_documents, documents, read, write

from stoker_protocol.files import disk_cache
from stoker_protocol.files.disk_cache import DiskCache
from stoker_protocol.messages.windows import File

DOCUMENTS = documents(400)
FILE = File("s3://corpus/a.tar", "tar", 10**9, "1", False)


def usage(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def fill(cache, pieces, file=FILE, first=0):
    for start in range(first * 100, (first + pieces) * 100, 100):
        cache.put(file, start, bytes(100))


def held(cache, pieces, file=FILE):
    return [n for n in range(pieces) if cache.get(file, n * 100, n * 100 + 100)]


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_second_pass_downloads_only_a_truncated_piece(server, tmp_path, kind):
    write(server.folder / f"a.{kind}", DOCUMENTS * 5)
    arguments = {"paths": f"{server.url}/a.{kind}", "cache": tmp_path / "cache"}
    read(**arguments)
    piece = min(tmp_path.rglob("*.piece"), key=lambda path: int(path.name.split("-")[2]))
    size = piece.stat().st_size
    os.truncate(piece, 10)
    server.requests.clear()
    for _ in range(2):
        assert as_documents(read(**arguments)) == DOCUMENTS * 5
    assert server.bytes_sent == size


def test_a_small_cache_keeps_what_came_first(tmp_path):
    cache = DiskCache(str(tmp_path), "a" * 32, 30_050)
    fill(cache, 400)
    assert held(cache, 400) == list(range(300))


def test_writers_that_know_nothing_of_each_other_keep_to_the_limit(tmp_path):
    caches = [DiskCache(str(tmp_path), "a" * 32, 20_000) for _ in range(6)]
    for n, cache in enumerate(caches):  # each sees nearly all the room
        fill(cache, 2, first=n * 100)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: fill(caches[n], 60, first=n * 100 + 2), range(6)))
    assert 18_000 <= usage(tmp_path) <= 20_000


def test_a_new_version_takes_the_room_of_the_old(tmp_path):
    cache = DiskCache(str(tmp_path), "a" * 32, 1000)
    fill(cache, 12)
    newer = File(FILE.path, "tar", FILE.size, "2", False)
    assert held(cache, 12, newer) == []
    fill(cache, 12, newer)
    assert (held(cache, 12), held(cache, 12, newer)) == ([], list(range(10)))


def test_another_source_makes_way_once_it_is_unused_and_strangers_stay(tmp_path):
    old = DiskCache(str(tmp_path), "a" * 32, 1000)
    fill(old, 10)
    (folder,) = tmp_path.iterdir()
    strangers = [tmp_path / "notes.piece", folder / "notes.piece"]
    for path in strangers:
        path.write_bytes(bytes(5000))
    fill(new := DiskCache(str(tmp_path), "b" * 32, 1000), 4)
    assert held(new, 4) == []
    for path in [*folder.iterdir(), folder]:
        written = int(path.name.split("-")[2]) if path.name.count("-") == 3 else 0
        os.utime(path, (written, written))
    fill(new := DiskCache(str(tmp_path), "b" * 32, 1000), 4)
    assert (held(new, 4), held(old, 10)) == ([0, 1, 2, 3], [4, 5, 6, 7, 8, 9])
    assert all(path.exists() for path in strangers)


def test_the_claim_of_a_dead_process_lapses(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_SHARES", 2)
    fill(DiskCache(str(tmp_path), "a" * 32, 1000), 2)
    (claim,) = tmp_path.rglob("*.claim")
    os.utime(claim, (1, 1))
    fill(cache := DiskCache(str(tmp_path), "a" * 32, 1000), 8, first=2)
    assert held(cache, 10) == list(range(10))


def test_an_unwritable_cache_costs_one_warning(server, tmp_path):
    path = write(server.folder / "a.jsonl", DOCUMENTS)
    with pytest.warns(UserWarning, match="cannot write to the cache") as caught:
        assert as_documents(read(f"{server.url}/a.jsonl", cache=path / "cache")) == DOCUMENTS
    assert len(caught) == 1


def test_a_write_that_fails_midway_leaves_nothing(tmp_path):
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
        try:
            fill(DiskCache(str(tmp_path), "a" * 32, 1000), 3)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
