"""Files that other libraries wrote, and the clouds' own clients against stand-ins on loopback."""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import corpora
import pytest
from corpora import as_documents, documents, read, shards
from file_server import OFFLINE, FileServer, Handler, s3_options

from stoker_protocol.files.description import BadFile

pytestmark = [pytest.mark.long, pytest.mark.timeout(120)]

DOCUMENTS = documents(300)


@pytest.fixture(autouse=True)
def libraries():
    pytest.importorskip("moto", reason="the extra `libraries` is not installed")


def run(code, folder):
    """In an interpreter of its own, since these libraries leave threads and descriptors behind."""
    env = os.environ | OFFLINE | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / ".hf")}
    env["PYTHONPATH"] = str(Path(corpora.__file__).parent)
    command = [sys.executable, "-c", f"from corpora import *\n{code}"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def test_what_datasets_polars_and_webdataset_write_is_read(tmp_path):
    code = """
import datasets, polars, webdataset
polars.DataFrame({"kind": ["a", None, "b"]}, {"kind": polars.Categorical}).write_ipc("kinds.arrow")
data = datasets.Dataset.from_list(documents(300))
data.to_parquet("a.parquet", batch_size=70)
data.to_json("a.json")
data.to_json("a.jsonl.gz", compression="gzip")
datasets.DatasetDict(train=data).save_to_disk("saved", num_shards={"train": 3})
datasets.load_from_disk("saved")["train"].map(lambda row: row)
with webdataset.TarWriter("a.tar.gz") as writer:
    for n in range(3):
        writer.write({"__key__": f"n01/{n}", "cls": n, "seg.txt": "é"})
"""
    run(code, tmp_path)
    for name in ("a.parquet", "a.json", "a.jsonl.gz", "saved"):
        assert as_documents(read(tmp_path / name, 5000)) == DOCUMENTS
    assert read(tmp_path / "kinds.arrow") == [{"kind": kind} for kind in ("a", None, "b")]
    expected = [{"__key__": f"n01/{n}", "cls": b"%d" % n, "seg.txt": "é".encode()} for n in range(3)]
    assert read(tmp_path / "a.tar.gz") == expected


def test_s3_is_listed_and_read_also_in_a_fork(tmp_path):
    shards(tmp_path / "web", "parquet", 3, 100)
    shards(tmp_path / "many", "tar", 100, 3)
    (tmp_path / "web" / "_SUCCESS").touch()
    code = """
import os, pathlib, fsspec, pytest
from file_server import s3_bucket
from stoker_protocol.files.blocks import count
from stoker_protocol.files.description import BadFile

with s3_bucket(pathlib.Path()) as (options, client):
    def is_whole(paths):
        return as_documents(read(f"s3://corpus/{paths}", storage_options=options)) == documents(300)

    client.put_object(Bucket="corpus", Key="web/", Body=b"")
    assert fsspec.filesystem("s3", **options).cat("corpus/web/0000.parquet")
    patterns = "web/*.parquet", "**/*.parquet", "web/{0000..0002}.parquet", "many/{0000..0099}.tar"
    for paths in ("web", "web/", *patterns):
        assert is_whole(paths), paths
    if not (child := os.fork()):
        os._exit(not is_whole("web"))
    assert os.waitpid(child, 0)[1] == 0 and is_whole("web")
    for paths, words in {"corpus/*.pq": "no file matches", "nonesuch/a.tar": "does not exist"}.items():
        with pytest.raises(BadFile, match=words):
            read(f"s3://{paths}", storage_options=options)
    files = described("s3://corpus/many/0000.tar", storage_options=options)
    (block,) = blocks_of(files)
    for body in (bytes(block.file.size), b""):
        client.put_object(Bucket="corpus", Key="many/0000.tar", Body=body)
        with pytest.raises(BadFile, match="has changed"):
            count(files, block)
"""
    run(code, tmp_path)


def test_s3_s_errors_are_told_apart(server):
    shards(server.folder / "corpus", "jsonl", 1, 300)
    options = s3_options(server.url) | {"config_kwargs": {"retries": {"max_attempts": 0}}}
    server.faults.extend([503, "short", 500, "reset"])
    assert as_documents(read("s3://corpus/0000.jsonl", storage_options=options)) == DOCUMENTS
    server.status = 403
    with pytest.raises(BadFile, match=r"'s3://corpus/\*.tar' cannot be read: access is forbidden"):
        read("s3://corpus/*.tar", storage_options=options)


class Bucket(Handler):
    """As much of Google's and Azure's interfaces as their clients use to list and to read."""

    def inside(self):
        """The names of the objects and of the folders that a listing asks for."""
        query = parse_qs(urlsplit(self.path).query)
        prefix, root = query.get("prefix", [""])[0], self.server.folder
        names = sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())
        names = [name for name in names if name.startswith(prefix)]
        deep = [name for name in names if "delimiter" in query and "/" in name[len(prefix) :]]
        folders = sorted({name[: name.index("/", len(prefix)) + 1] for name in deep})
        return [name for name in names if name not in deep], folders


class Google(Bucket):
    def do_GET(self):
        name = unquote(urlsplit(self.path).path).partition("/b/corpus/o")[2].lstrip("/")
        if "alt=media" in self.path:
            return self.serve(name)
        if not name:
            names, folders = self.inside()
            content = {"kind": "storage#objects", "items": list(map(self.item, names)), "prefixes": folders}
        elif (self.server.folder / name).is_file():
            content = self.item(name)
        else:
            return self.answer(404, {})
        self.answer(200, {"Content-Type": "application/json"}, json.dumps(content).encode())

    def item(self, name):
        status = (self.server.folder / name).stat()
        return {
            "name": name,
            "bucket": "corpus",
            "size": str(status.st_size),
            "etag": str(status.st_mtime_ns),
        }


class Azure(Bucket):
    DATE = "Mon, 01 Jan 2024 00:00:00 GMT"

    def name(self):
        return super().name().removeprefix("dummy/corpus").lstrip("/")

    def headers_of(self, path):
        return super().headers_of(path) | {"x-ms-blob-type": "BlockBlob", "Last-Modified": self.DATE}

    def do_GET(self):
        if "comp=list" not in self.path:
            return self.serve(self.name()) if self.name() else self.answer(200, {})
        names, folders = self.inside()
        items = "".join(
            [*map(self.item, names), *(f"<BlobPrefix><Name>{each}</Name></BlobPrefix>" for each in folders)]
        )
        content = f'<EnumerationResults ContainerName="corpus"><Blobs>{items}</Blobs></EnumerationResults>'
        self.answer(200, {"Content-Type": "application/xml"}, content.encode())

    def item(self, name):
        status = (self.server.folder / name).stat()
        return (
            f"<Blob><Name>{name}</Name><Properties><Last-Modified>{self.DATE}</Last-Modified>"
            f"<Etag>{status.st_mtime_ns}</Etag><Content-Length>{status.st_size}</Content-Length>"
            "<BlobType>BlockBlob</BlobType></Properties></Blob>"
        )


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_google_s_and_azure_s_clients_list_and_read(tmp_path, scheme):
    shards(tmp_path / "web", "parquet", 3, 100)
    with FileServer(tmp_path, handler=Google if scheme == "gs" else Azure) as server:
        key = base64.b64encode(b"dummy").decode()
        options = {
            "gs": {"token": "anon", "project": "dummy", "endpoint_url": server.url},
            "az": {
                "connection_string": f"AccountName=dummy;AccountKey={key};BlobEndpoint={server.url}/dummy",
            },
        }[scheme]
        code = f"""
import os
def is_whole(paths):
    return as_documents(read("{scheme}://corpus/" + paths, storage_options={options})) == documents(300)
assert is_whole("web") and is_whole("web/*.parquet") and is_whole("web/{{0000..0002}}.parquet")
if not (child := os.fork()):
    os._exit(not is_whole("web"))
assert os.waitpid(child, 0)[1] == 0 and is_whole("web")
"""
        run(code, tmp_path)
