"""JSON Lines. A line belongs to the block in which it starts.

A locator is a line's offset, and how many lines of the block come before it. A record's size is that of its
line without the white space around it.
"""

import codecs
import contextlib
import json
from typing import Any, BinaryIO

import xxhash

from stoker_protocol.files.description import (
    MAX_RECORD_BYTES,
    BadFile,
    Files,
    lacks_column,
    quoted,
    scheme_of,
    too_large,
)
from stoker_protocol.files.extensions import compression_of
from stoker_protocol.files.streams import RawFile, refuse_compressed, stream_of
from stoker_protocol.files.window_form import Cut
from stoker_protocol.limits import MAX_DEPTH
from stoker_protocol.messages.windows import Block, Locator
from stoker_protocol.plain_types import numbers_in

_STEP_BYTES = 1 << 20
_OVERHANG_BYTES = 16 << 10  # a guess at how far a block's last line runs past its end


class LineCutter:
    def __init__(self, raw: RawFile, files: Files, block: Block, at: Locator) -> None:
        file = block.file
        self._block = block
        self._stop = float("inf") if compression_of(file.path) else block.stop
        before = max(block.start - 1, 0)
        raw.expect([(before, min(block.stop + _OVERHANG_BYTES, file.size))], in_order=True)
        self._offset, self._number = at or (before, 0)
        self._stream = stream_of(raw, file, self._offset)
        if block.start and not at:
            self._pass_line()
        self._line = b""  # the next record, which is at the offset
        self._length, self._lines = 0, 0  # what it takes of the file
        self._advance()
        if not block.start and not at:
            refuse_compressed(self._line, file)

    def write(self, out: BinaryIO, records: int, size: int) -> tuple[Cut, Any]:
        digest, ends = xxhash.xxh3_64(), [0]
        places: list[tuple[int, int]] = []
        while line := self._line:
            if len(places) >= records or (places and ends[-1] >= size):
                break
            digest.update(line)
            ends.append(ends[-1] + out.write(line))
            places.append((self._offset, self._number))
            self._advance()
        following = (self._offset, self._number) if self._line else None
        return Cut(len(places), following, digest.intdigest()), (ends, places)

    def count(self) -> int:
        records = 0
        while self._line:
            records += 1
            self._advance()
        return records

    def _advance(self) -> None:
        while True:
            self._offset += self._length
            self._number += self._lines
            line = self._stream.readline(_STEP_BYTES) if self._offset < self._stop else b""
            if len(line) == _STEP_BYTES:
                line = self._completed(line)
            self._length, self._lines = len(line), 1
            self._line = line.removeprefix(codecs.BOM_UTF8).strip()
            if self._line or not line:
                return

    def _completed(self, start: bytes) -> bytes:
        parts, length = [start], len(start)
        while not parts[-1].endswith(b"\n") and (part := self._stream.readline(_STEP_BYTES)):
            parts.append(part)
            length += len(part)
            if length > MAX_RECORD_BYTES:
                parts.clear()  # or the traceback would keep them
                raise too_large(_where(self._block, self._offset, self._number))
        return b"".join(parts)

    def _pass_line(self) -> None:
        while self._offset < self._stop and (part := self._stream.readline(_OVERHANG_BYTES)):
            self._offset += len(part)
            if part.endswith(b"\n"):
                return


class LineRecords:
    def __init__(self, payload: memoryview, index: Any, files: Files, block: Block) -> None:
        self._payload, self._columns, self._block = payload, files.columns, block
        self._ends, self._places = index

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self._places))[index]
        try:
            record = json.loads(str(self._payload[self._ends[index] : self._ends[index + 1]], "utf-8"))
        except UnicodeDecodeError as error:
            raise BadFile(f"the line is not UTF-8, at its byte {error.start + 1}") from None
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at")
            hint = (
                ", and each line must be one whole object" if error.doc[0] == "[" or error.doc == "{" else ""
            )
            raise BadFile(f"the line is not JSON ({cause} at character {error.pos + 1}){hint}") from None
        except (ValueError, RecursionError) as error:
            raise BadFile(f"the line cannot be parsed: {error}") from None
        if type(record) is not dict:
            raise BadFile(f"the line is not a JSON object, but of the type {type(record).__name__}")
        try:
            return {name: _with_arrays(record[name], 0) for name in self._columns or record}
        except KeyError as error:
            raise lacks_column("the line", error.args[0], record) from None

    def where(self, index: int) -> str:
        return _where(self._block, *self._places[index])


def _with_arrays(value: Any, depth: int) -> Any:
    if type(value) is list and depth < MAX_DEPTH:
        array = numbers_in(value)
        return [_with_arrays(item, depth + 1) for item in value] if array is None else array
    if type(value) is dict and depth < MAX_DEPTH:
        return {name: _with_arrays(item, depth + 1) for name, item in value.items()}
    return value


def _where(block: Block, offset: int, number: int) -> str:
    path = block.file.path
    if not block.start:
        return f"line {number + 1} of {quoted(path)}"
    if not scheme_of(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            steps = (min(_STEP_BYTES, offset - start) for start in range(0, offset, _STEP_BYTES))
            before = sum(file.read(step).count(b"\n") for step in steps)
            return f"line {before + 1} of {quoted(path)}"
    return f"the line at byte {offset} of {quoted(path)}"
