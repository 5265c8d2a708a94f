"""Arrow's two formats: the file, which has an index of its record batches, and the stream.

pyarrow does not tell where a file's batches lie, so they belong to blocks as if they were evenly spread. A
stream belongs to the block that has its first byte. A locator is a batch's number in a file or its offset in
a stream, a row in that batch, and how many rows of the block come before that row.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from stoker_protocol.files.description import Files, scheme_of
from stoker_protocol.files.extensions import compression_of
from stoker_protocol.files.streams import RawFile, stream_of
from stoker_protocol.files.tables import TableCutter
from stoker_protocol.messages.windows import Block, Locator

_FILE_MAGIC = b"ARROW1"
_PADDED_MAGIC_BYTES = 8


class ArrowCutter(TableCutter):
    def __init__(self, raw: RawFile, files: Files, block: Block, at: Locator) -> None:
        file = block.file
        place, self._in_batch, self._rows = at or (0, 0, 0)
        self._first_batch = 0
        compressed = compression_of(file.path)
        source: Any
        if compressed:
            raw.expect([(0, file.size)], in_order=True)
            source = stream_of(raw, file, 0)
        else:  # of a mapped batch, only the pages that are used are read
            source = raw if scheme_of(file.path) else pa.memory_map(f"/proc/self/fd/{raw.fileno()}")
        self._source = source  # which would close the file if it were let go
        is_file = source.read(_PADDED_MAGIC_BYTES).startswith(_FILE_MAGIC)
        source.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        if is_file:
            reader = pa.ipc.open_file(source, options=options)
            total = reader.num_record_batches
            self._first_batch, stop = (-(-end * total // file.size) for end in (block.start, block.stop))
            batches = _of_file(reader, range(max(place, self._first_batch), min(stop, total)))
        else:
            reader = pa.ipc.open_stream(source, options=options)
            batches = iter(()) if block.start else _of_stream(reader, source, place)
        if not compressed:
            raw.expect([(0, block.stop if is_file else file.size)], in_order=True)
        super().__init__(reader.schema, files, block)
        self._batches = (pair for pair in batches if pair[1].num_rows)
        self._next_batch()

    def count(self) -> int:
        if self._batch is None:
            return 0
        return sum(batch.num_rows for _, batch in itertools.chain([(0, self._batch)], self._batches))

    def _next_batch(self) -> None:
        self._batch: Any = None
        self._place, batch = next(self._batches, (0, None))
        if batch is not None:
            self._batch, self._is_valid = batch.select(self._names), False

    def _decode(self, rows: int) -> Any:
        if not self._is_valid:  # pyarrow trusts offsets, and would crash on wrong ones
            self._batch.validate(full=True)
            self._is_valid = True
        return self._batch.slice(self._in_batch, rows)

    def _passed(self, rows: int) -> None:
        self._rows += rows
        self._in_batch += rows
        if self._in_batch >= self._batch.num_rows:
            self._in_batch = 0
            self._next_batch()

    def _locator(self) -> Locator | None:
        return None if self._batch is None else (self._place, self._in_batch, self._rows)

    def _row(self) -> tuple[int, int]:
        return self._rows, self._first_batch


def _of_file(reader: Any, numbers: range) -> Iterator[tuple[int, Any]]:
    return ((number, reader.get_batch(number)) for number in numbers)


def _of_stream(reader: Any, source: Any, start: int) -> Iterator[tuple[int, Any]]:
    # Dictionaries lie between the batches, so a stream that has any is read from its beginning.
    if start and not any(_has_dictionary(field.type) for field in reader.schema):
        source.seek(start)
    offset = source.tell()
    for batch in reader:
        if offset >= start:
            yield offset, batch
        offset = source.tell()


def _has_dictionary(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    children = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_dictionary(kind) or any(map(_has_dictionary, children))
