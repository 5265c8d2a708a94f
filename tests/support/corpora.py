"""Writes records as files of each format, and reads files back through the files layer."""

import gzip
import io
import json
import tarfile

import numpy as np

from stoker_protocol.files.blocks import BlockReader
from stoker_protocol.files.description import checked
from stoker_protocol.files.extensions import compression_of, format_of
from stoker_protocol.files.listing import list_files
from stoker_protocol.files.packages import ZSTD, imported
from stoker_protocol.files.records import records_of
from stoker_protocol.messages.windows import Block


def documents(count, first=0, longest=40):
    """Records whose content follows from their `id`."""
    return [
        {
            "id": n,
            "text": f"document {n} " + "é" * (n % 7),
            "tokens": list(range(n, n + 1 + n * 7919 % longest)),
        }
        for n in range(first, first + count)
    ]


def write(path, records, group=100, **options):
    """In the format and compression that its name says. `group` is the rows in a row group or record batch.

    `.arrow` is a stream, as Hugging Face's are. In a tar each field is a file of bytes, or else of JSON.
    """
    encode = {"parquet": _parquet, "arrow": _arrow, "jsonl": _json_lines, "tar": _tar}[format_of(str(path))]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(compressed(encode(records, group, path, **options), path))
    return path


def shards(folder, extension, files, each, **options):
    """`files` files of `each` documents, whose ids count up from 0."""
    return [write(folder / f"{n:04}.{extension}", documents(each, n * each), **options) for n in range(files)]


def compressed(data, path):
    if compression_of(str(path)) == "zstd":
        return imported(ZSTD, str(path)).compress(data)
    return gzip.compress(data, 1) if compression_of(str(path)) else data


def tar_of(members, format=tarfile.PAX_FORMAT):
    """From pairs of a name, or a TarInfo, and bytes."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name) if isinstance(name, str) else name
            info.size, info.mtime = len(content), 0.5  # a fraction takes a PAX header, as WebDataset's do
            archive.addfile(info, io.BytesIO(content))
    return out.getvalue()


def _table(records):
    import pyarrow as pa

    return records if isinstance(records, pa.Table) else pa.Table.from_pylist(records)


def _parquet(records, group, path, **options):
    import pyarrow.parquet as pq

    out = io.BytesIO()
    pq.write_table(_table(records), out, row_group_size=group, **options)
    return out.getvalue()


def _arrow(records, group, path, **options):
    from pyarrow import ipc

    out, table = io.BytesIO(), _table(records)
    new = ipc.new_stream if ".arrow" in path.suffixes else ipc.new_file
    with new(out, table.schema, options=ipc.IpcWriteOptions(use_threads=False, **options)) as writer:
        writer.write_table(table, group)
    return out.getvalue()


def _json_lines(records, group, path):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def _tar(records, group, path, **options):
    members = (
        (
            f"{record.get('__key__', record.get('id', n))}.{name}",
            value if isinstance(value, bytes) else json.dumps(value).encode(),
        )
        for n, record in enumerate(records)
        for name, value in record.items()
        if name != "__key__"
    )
    return tar_of(members, **options)


def described(paths, format=None, columns=None, storage_options=None, cache=None):
    return checked(paths, format, columns, storage_options, cache)


def blocks_of(files, size=2**62):
    for file in list_files(files):
        step = size if file.splittable else 2**62
        for start in range(0, file.size or 1, step):
            yield Block(file, start, min(start + step, file.size))


def next_window(reader, files, block, records=1000, size=2**30):
    out = io.BytesIO()
    cut = reader.write_window(out, records, size)
    return cut, records_of(memoryview(out.getvalue()), files, block)


def windows(files, block, records=1000, size=2**30, at=()):
    """Each window's `Cut` and `Records`."""
    with BlockReader(files, block, at) as reader:
        while at is not None:
            cut, window = next_window(reader, files, block, records, size)
            at = cut.following
            yield cut, window


def read(paths, block_bytes=2**62, **arguments):
    files = described(paths, **arguments)
    return [
        record
        for block in blocks_of(files, block_bytes)
        for _, window in windows(files, block)
        for record in window
    ]


def as_lists(value):
    """With lists for its arrays, to compare."""
    if isinstance(value, dict):
        return {name: as_lists(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(as_lists, value))
    return value.tolist() if isinstance(value, np.ndarray) else value


def as_documents(records):
    """What `write` was given, from the records of any format."""
    return [
        {name: json.loads(value) for name, value in record.items() if name != "__key__"}
        if "__key__" in record
        else as_lists(record)
        for record in records
    ]
