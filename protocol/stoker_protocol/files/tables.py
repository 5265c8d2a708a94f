"""Windows of Parquet and Arrow files, whose payload is one record batch in Arrow's stream format.

A record's size is that of its selected values, as `columns.sizes` has it.
"""

from abc import ABC, abstractmethod
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import xxhash

from stoker_protocol.arrays import Array
from stoker_protocol.files import columns
from stoker_protocol.files.description import (
    MAX_RECORD_BYTES,
    BadFile,
    Files,
    lacks_column,
    quoted,
    too_large,
)
from stoker_protocol.files.window_form import Cut
from stoker_protocol.messages.windows import Block, Locator

_STEP_BYTES = 1 << 20  # about how much is decoded at a time
_FIRST_STEP_ROWS = 8
_STEP_GROWTH = 16


class TableCutter(ABC):
    """Decodes rows in steps that follow their sizes. The steps have no bearing on the cut."""

    def __init__(self, schema: Any, files: Files, block: Block) -> None:
        self._path = block.file.path
        self._names = list(files.columns or schema.names)
        for name in self._names:
            if name not in schema.names:
                raise lacks_column(quoted(self._path), name, schema.names)
            if schema.names.count(name) > 1:
                raise BadFile(f"{quoted(self._path)} has two columns named {name!r}")
        self._schema = pa.schema([(name, self._plain_type(schema.field(name))) for name in self._names])
        self._left: tuple[Any, Array] | None = None  # rows that are decoded but in no window, and their sizes
        self._step = _FIRST_STEP_ROWS

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def _decode(self, rows: int) -> Any:
        """A record batch of about so many rows, from the locator on and within its row group or batch."""

    @abstractmethod
    def _passed(self, rows: int) -> None:
        """Moves the locator past rows that have been decoded."""

    @abstractmethod
    def _locator(self) -> Locator | None: ...

    @abstractmethod
    def _row(self) -> tuple[int, int]:
        """The number of the row at the locator, and the record batch from which that is counted."""

    def write(self, out: BinaryIO, records: int, size: int) -> tuple[Cut, Any]:
        first, parts, count, taken = self._row(), [], 0, 0
        while count < records and (taken < size or not count) and self._locator() is not None:
            batch, sizes = self._left or self._measured(self._decode(min(records - count, self._step)))
            ends = np.cumsum(sizes)
            rows = min(int(np.searchsorted(ends, size - taken)) + 1, len(sizes), records - count)
            if sizes[:rows].max() > MAX_RECORD_BYTES:
                raise self._too_large(int(np.argmax(sizes > MAX_RECORD_BYTES)))
            parts.append(batch.slice(0, rows))
            count, taken = count + rows, taken + int(ends[rows - 1])
            self._left = (batch.slice(rows), sizes[rows:]) if rows < len(sizes) else None
            self._passed(rows)
        digest = xxhash.xxh3_64()
        dtypes: tuple[str | None, ...] = ()
        if parts:
            window = pa.concat_batches(parts) if len(parts) > 1 else parts[0]
            parts.clear()
            for column in window.columns:
                columns.add_to_digest(column, digest)
            arrays, dtypes = zip(*map(columns.narrowed, window.columns), strict=True)
            window = pa.RecordBatch.from_arrays(list(arrays), self._names)
            with pa.ipc.new_stream(out, window.schema) as writer:
                writer.write_batch(window)
        return Cut(count, self._locator(), digest.intdigest()), (count, *first, dtypes)

    def _measured(self, batch: Any) -> tuple[Any, Array]:
        arrays = [columns.as_plain(batch.column(field.name), field.type) for field in self._schema]
        sizes = sum(map(columns.sizes, arrays), np.zeros(batch.num_rows, np.int64))
        self._adapt_step(batch.num_rows, int(sizes.sum()))
        return pa.RecordBatch.from_arrays(arrays, schema=self._schema), sizes

    def _adapt_step(self, rows: int, size: int) -> None:
        self._step = max(min(_STEP_BYTES * rows // (size + 1), max(self._step, rows * _STEP_GROWTH)), 1)

    def _plain_type(self, field: Any) -> Any:
        try:
            return columns.plain_type(field.type)
        except NotImplementedError as error:
            raise BadFile(
                f"{field.name!r} of {quoted(self._path)} must be left out with columns=: {error}"
            ) from None

    def _too_large(self, rows_on: int) -> BadFile:
        row, batch = self._row()
        return too_large(_where(row + rows_on, batch, self._path))


class TableRecords:
    def __init__(self, payload: memoryview, index: Any, files: Files, block: Block) -> None:
        count, self._first, self._batch, dtypes = index
        self._rows, self._path = range(count), block.file.path
        self._getters: list[tuple[str, columns.Getter]] = []
        if count:
            batch = pa.ipc.open_stream(pa.py_buffer(payload)).read_next_batch()
            self._getters = [
                (name, columns.widening_getter(array, dtype) if dtype else columns.getter(array))
                for name, array, dtype in zip(batch.schema.names, batch.columns, dtypes, strict=True)
            ]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = self._rows[index]
        record = {}
        try:
            for name, get in self._getters:
                record[name] = get(index)
        except (ValueError, OverflowError) as error:
            raise BadFile(f"the row's {name!r} cannot be read: {error}") from None
        return record

    def where(self, index: int) -> str:
        return _where(self._first + self._rows[index], self._batch, self._path)


def _where(row: int, batch: int, path: str) -> str:
    counted = f", counted from record batch {batch}," if batch else ""
    return f"row {row}{counted} of {quoted(path)}"
