"""Tar in WebDataset's convention: a record is the consecutive files whose names agree up to the first dot.

A locator is the offset of a record's first header. A record's size is that of its selected files' contents.
"""

import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import xxhash

from stoker_protocol.files.description import (
    MAX_RECORD_BYTES,
    BadFile,
    Files,
    lacks_column,
    quoted,
    too_large,
)
from stoker_protocol.files.streams import RawFile, stream_of
from stoker_protocol.files.tar_headers import BLOCK_BYTES, decoded, members
from stoker_protocol.files.window_form import Cut
from stoker_protocol.messages.windows import Block, Locator

_KEY = "__key__"
_METADATA = re.compile(rb"__[^/]*__(/|$)")
_STEP_BYTES = 1 << 20


class TarCutter:
    def __init__(self, raw: RawFile, files: Files, block: Block, at: Locator) -> None:
        self._file = block.file
        self._selected = files.columns and {name.lower() for name in files.columns}
        (offset,) = at or (0,)
        raw.expect([(0, block.file.size)], in_order=True)
        self._stream = stream_of(raw, block.file, offset)
        self._fields = _fields(members(self._stream, block.file, offset))
        self._next = next(self._fields, None)

    def write(self, out: BinaryIO, records: int, size: int) -> tuple[Cut, Any]:
        digest, written = xxhash.xxh3_64(), 0
        index: list[tuple[bytes, dict[bytes, tuple[int, int] | None]]] = []
        while self._next and len(index) < records and (written < size or not index):
            key, taken = self._next[1], 0
            spans: dict[bytes, tuple[int, int] | None] = {}
            while self._next and self._next[1] == key:
                _, _, extension, length = self._next
                if extension in spans:
                    raise BadFile(
                        f"{_where(key, self._file.path)} has two files that end in {decoded(extension)!r}"
                    )
                wanted = not self._selected or decoded(extension) in self._selected
                taken += BLOCK_BYTES + len(extension) + length * wanted
                if taken > MAX_RECORD_BYTES:
                    raise too_large(_where(key, self._file.path))
                spans[extension] = (written, written + length) if wanted else None
                if wanted:
                    digest.update(extension)
                    self._copy(key, length, out, digest)
                    written += length
                self._next = next(self._fields, None)
            digest.update(key)
            index.append((key, spans))
        return Cut(len(index), (self._next[0],) if self._next else None, digest.intdigest()), index

    def count(self) -> int:
        records, key = 0, None
        while self._next:
            records += self._next[1] != key
            key, self._next = self._next[1], next(self._fields, None)
        return records

    def _copy(self, key: bytes, length: int, out: BinaryIO, digest: xxhash.xxh3_64) -> None:
        while length:
            part = self._stream.read(min(length, _STEP_BYTES))
            if not part:
                raise EOFError(f"it ends within record {decoded(key)!r}")
            digest.update(part)
            length -= out.write(part)


class TarRecords:
    def __init__(self, payload: memoryview, index: Any, files: Files, block: Block) -> None:
        self._payload, self._index, self._path = payload, index, block.file.path
        self._columns = [name for name in files.columns or () if name != _KEY]

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> dict[str, Any]:
        key, spans = self._index[index]
        fields = {
            decoded(name): bytes(self._payload[span[0] : span[1]]) for name, span in spans.items() if span
        }
        for name in self._columns:
            if name.lower() not in fields:
                raise lacks_column("the record", name, map(decoded, spans))
        if self._columns:
            fields = {name: fields[name.lower()] for name in self._columns}
        return {_KEY: decoded(key), **fields}

    def where(self, index: int) -> str:
        return _where(self._index[index][0], self._path)


def _fields(found: Iterator[tuple[int, bytes, int]]) -> Iterator[tuple[int, bytes, bytes, int]]:
    """Offset, key, extension and size. Hidden files, and those with no extension, belong to no record."""
    for offset, name, size in found:
        base = name.rfind(b"/") + 1
        dot = name.find(b".", base)
        if dot > base and not _METADATA.match(name):
            yield offset, name[:dot], name[dot + 1 :].lower(), size


def _where(key: bytes, path: str) -> str:
    return f"record {decoded(key)!r} of {quoted(path)}"
