"""Parquet. A row group belongs to the block in which it starts. A locator is a row group, and a row in it."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from stoker_protocol.files.description import MAX_RECORD_BYTES, Files, quoted, too_large
from stoker_protocol.files.streams import RawFile
from stoker_protocol.files.tables import TableCutter
from stoker_protocol.messages.windows import Block, File, Locator

_FOOTERS_KEPT = 8
_BUFFER_BYTES = 64 << 10  # for each column. Without one, pyarrow loads a column's whole chunk
_FIRST_STEP_BYTES = 1 << 20


class _Footer(NamedTuple):
    metadata: Any
    starts: list[int]  # of each row group, in bytes
    first_rows: list[int]  # of each row group, and then the number of rows


_footers: dict[tuple[str, int, str], _Footer] = {}


class ParquetCutter(TableCutter):
    def __init__(self, raw: RawFile, files: Files, block: Block, at: Locator) -> None:
        self._raw = raw
        self._metadata, starts, self._first_rows = _footer(raw, block.file)
        self._file = pq.ParquetFile(
            raw,
            metadata=self._metadata,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        super().__init__(self._file.schema_arrow, files, block)
        paths = self._file.reader.column_paths
        self._leaves = [leaf for leaf, path in enumerate(paths) if path[0] in self._names]
        self._groups = [
            group
            for group, start in enumerate(starts)
            if block.start <= start < block.stop and self._rows_in(group)
        ]
        raw.expect([_span(chunk) for group in self._groups for chunk in self._chunks(group)], in_order=False)
        group, self._in_group = at or (0, 0)
        del self._groups[: bisect.bisect_left(self._groups, group)]
        self._batches: Iterator[Any] | None = None

    def count(self) -> int:
        return sum(map(self._rows_in, self._groups))

    def _decode(self, rows: int) -> Any:
        if self._batches is None:
            self._open_group()
            skipped = 0
            while skipped < self._in_group:
                batch = self._read(self._in_group - skipped)
                self._adapt_step(batch.num_rows, batch.get_total_buffer_size())
                skipped += batch.num_rows
                if skipped > self._in_group:
                    return batch.slice(batch.num_rows - (skipped - self._in_group))
        return self._read(rows)

    def _open_group(self) -> None:
        group = self._groups[0]
        chunks = self._chunks(group)
        mean = sum(chunk.total_uncompressed_size for chunk in chunks) // self._rows_in(group)
        if mean > MAX_RECORD_BYTES:
            raise too_large(f"a row in row group {group} of {quoted(self._path)}")
        self._step = max(min(self._step, _FIRST_STEP_BYTES // (mean + 1)), 1)
        self._raw.forget_before(min((_span(chunk)[0] for chunk in chunks), default=0))
        self._batches = self._file.reader.iter_batches(
            self._step, [group], column_indices=self._leaves, use_threads=False
        )

    def _read(self, rows: int) -> Any:
        assert self._batches is not None
        self._file.reader.set_batch_size(min(rows, self._step))
        for batch in self._batches:
            if batch.num_rows:
                return batch
        raise EOFError(f"row group {self._groups[0]} has fewer rows than the footer says")

    def _passed(self, rows: int) -> None:
        self._in_group += rows
        if self._in_group >= self._rows_in(self._groups[0]):
            del self._groups[0]
            self._in_group, self._batches = 0, None

    def _locator(self) -> Locator | None:
        return (self._groups[0], self._in_group) if self._groups else None

    def _row(self) -> tuple[int, int]:
        return self._first_rows[self._groups[0]] + self._in_group if self._groups else 0, 0

    def _rows_in(self, group: int) -> int:
        return self._first_rows[group + 1] - self._first_rows[group]

    def _chunks(self, group: int) -> list[Any]:
        return list(map(self._metadata.row_group(group).column, self._leaves))


def _footer(raw: RawFile, file: File) -> _Footer:
    key = file.path, file.size, file.version
    footer = _footers.pop(key, None)
    if footer is None:
        metadata = pq.ParquetFile(raw, pre_buffer=False).metadata
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        starts = [_span(group.column(0))[0] if group.num_columns else 0 for group in groups]
        if not all(0 <= start < file.size for start in starts):
            raise ValueError("its footer has a row group outside the file")
        footer = _Footer(metadata, starts, [0, *itertools.accumulate(group.num_rows for group in groups)])
    if file.version:
        _footers[key] = footer
    for old in list(_footers)[:-_FOOTERS_KEPT]:
        _footers.pop(old, None)
    return footer


def _span(chunk: Any) -> tuple[int, int]:
    start: int = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, start + chunk.total_compressed_size
