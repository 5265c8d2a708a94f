"""What the readers import, start and allocate, each in a fresh interpreter."""

import gzip
import subprocess
import sys
import tarfile
from pathlib import Path

import corpora
import pyarrow as pa
import pytest
from corpora import documents, write

from stoker_protocol.files import tables
from stoker_protocol.files.description import BadFile


def run(code, *paths):
    start = f"import sys; sys.path.append({str(Path(corpora.__file__).parent)!r}); from corpora import *\n"
    done = subprocess.run([sys.executable, "-c", start + code, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_only_what_is_needed_is_imported_and_preload_starts_no_thread(tmp_path):
    times = pa.table({"at": pa.array([1], pa.timestamp("ns")), "tokens": [[1]]})
    paths = [write(tmp_path / name, documents(3)) for name in ("a.jsonl.zst", "a.tar")]
    paths += [write(tmp_path / name, times) for name in ("a.parquet", "a.arrow")]
    code = """
import threading
from stoker_protocol.files.blocks import preload
preload(described(sys.argv[1:3]))
read(sys.argv[1:3])
assert not {"pyarrow", "fsspec"} & set(sys.modules)
preload(described([*sys.argv[3:], "http://127.0.0.1/a.tar"]))
assert "aiohttp" in sys.modules and threading.active_count() == 1
before = set(sys.modules)
assert [record["at"] for record in read(sys.argv[3:])] == [np.datetime64(1, "ns")] * 2
assert set(sys.modules) == before and "pandas" not in before, set(sys.modules) - before
"""
    run(code, *paths)


@pytest.mark.long
def test_a_huge_record_is_refused_before_it_fills_memory(tmp_path):
    (tmp_path / "bomb.jsonl.gz").write_bytes(gzip.compress(b"x" * (16 << 20)) * 256)
    with open(tmp_path / "endless.jsonl", "wb") as file:
        file.truncate(4 << 30)
    header = tarfile.TarInfo("a.bin")
    header.size = 1 << 40
    (tmp_path / "gnu.tar").write_bytes(header.tobuf(tarfile.GNU_FORMAT))
    (tmp_path / "pax.tar").write_bytes(header.tobuf(tarfile.PAX_FORMAT))
    code = """
import resource
from stoker_protocol.files.description import BadFile
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (350 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for path in sys.argv[1:]:
    try:
        read(path)
    except BadFile as error:
        print(error)
"""
    assert run(code, *tmp_path.iterdir()).count("is larger than the 256 MiB that a record may have") == 4


def test_a_huge_row_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_RECORD_BYTES", 1000)
    with pytest.raises(BadFile, match=r"row 1 of .* is larger than"):
        corpora.read(write(tmp_path / "a.parquet", [{"text": "x" * 1000}, {"text": "x" * 1001}]))
