"""How a window lies in memory: where its index is, then its payload, then the index in MessagePack."""

import struct
from typing import Any, BinaryIO, NamedTuple, Protocol

import msgspec

from stoker_protocol.messages.windows import Locator

_HEAD = struct.Struct("<QQ48x")  # so long that the payload is aligned


class Cut(NamedTuple):
    count: int  # type: ignore[assignment]
    following: Locator | None  # None if the block has no more records
    digest: int


class Cutter(Protocol):
    """A format's reader of one block. Where it cuts, its locators and its digests are in saved states."""

    def write(self, out: BinaryIO, records: int, size: int) -> tuple[Cut, Any]:
        """Writes a payload, and returns its index. The record that reaches `size` is the window's last."""

    def count(self) -> int: ...


class Records(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> dict[str, Any]: ...

    def where(self, index: int, /) -> str: ...


def write(cutter: Cutter, out: BinaryIO, records: int, size: int) -> Cut:
    out.write(bytes(_HEAD.size))
    cut, index = cutter.write(out, records, size)
    start = out.tell()
    stop = start + out.write(msgspec.msgpack.encode(index))
    out.seek(0)
    out.write(_HEAD.pack(start, stop))
    out.seek(stop)
    out.flush()
    return cut._replace(digest=cut.digest >> 1)


def read(memory: memoryview) -> tuple[memoryview, Any]:
    start, stop = _HEAD.unpack_from(memory)
    return memory[_HEAD.size : start], msgspec.msgpack.decode(memory[start:stop])
