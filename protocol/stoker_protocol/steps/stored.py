"""A window's items as bytes, from which any one of them can be had by itself.

| the items' bytes | a pickled table | where that starts |
"""

import pickle
import struct
from array import array
from collections.abc import Iterable
from typing import Any, BinaryIO, Protocol

import numpy as np
import xxhash

from stoker_protocol.packing import Packed, unpack
from stoker_protocol.steps.calls import BadStep

MAX_WINDOW_BYTES = 2 << 30
MAX_ITEMS_A_RECORD = 1 << 20
TOO_LARGE = (
    f"makes its window larger than {MAX_WINDOW_BYTES >> 30} GiB. Move the maps that enlarge samples behind "
    "the last filter, flat_map, pack or bucket, or ask for fewer records with .windows(records=...)"
)
_END = struct.Struct("<Q")


class Table(Protocol):
    origins: "array[int]"  # the record that each item comes from, or the first such

    def item(self, memory: memoryview, number: int) -> Any:
        """It is the caller's to change."""


class StoredItems:
    def __init__(self, memory: memoryview) -> None:
        (start,) = _END.unpack(memory[-_END.size :])
        self._memory = memory
        self.table: Table = pickle.loads(memory[start : -_END.size])
        self.origins = digest_of(self.table)

    def __len__(self) -> int:
        return len(self.table.origins)

    def __getitem__(self, number: int) -> Any:
        return self.table.item(self._memory, number)


class PickledItems:
    def __init__(self) -> None:
        self.origins = array("q")
        self._ends = array("q", [0])

    def add(self, out: BinaryIO, record: int, item: Any) -> None:
        try:
            packed = Packed(item, lazy=True)
        except Exception as error:
            raise BadStep(f"gives a {type(item).__name__} that cannot be kept, as pickling it") from error
        if self._ends[-1] + packed.size > MAX_WINDOW_BYTES:
            raise BadStep(TOO_LARGE)
        out.write(packed.to_bytes())
        self.origins.append(record)
        self._ends.append(self._ends[-1] + packed.size)

    def item(self, memory: memoryview, number: int) -> Any:
        return unpack(np.array(memory[self._ends[number] : self._ends[number + 1]], np.uint8))


def digest_of(table: Table) -> int:
    """Of the records that have given its items. A window that is made again must have the same."""
    return xxhash.xxh3_64_intdigest(table.origins.tobytes())


def finish(out: BinaryIO, table: Table, arrays: Iterable[Any] = ()) -> None:
    for each in arrays:
        out.write(each)
    start = out.tell()
    out.write(pickle.dumps(table, 5))
    out.write(_END.pack(start))
