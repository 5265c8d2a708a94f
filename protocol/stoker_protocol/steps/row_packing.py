"""`pack`: puts a window's samples into rows of one length. Which sample goes where is frozen."""

import bisect
import contextlib
import itertools
from array import array
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker_protocol.arguments import show
from stoker_protocol.arrays import Array, as_array
from stoker_protocol.plain_types import numbers_in
from stoker_protocol.steps.calls import BadStep
from stoker_protocol.steps.description import PackStep
from stoker_protocol.steps.stored import MAX_WINDOW_BYTES, TOO_LARGE

_BARE = "tokens"
_OWN = ("positions", "segments")
_ALIGNMENT = 16

Piece = tuple[int, int, int]  # where it starts among the window's tokens, its length, and its record


class Rows:
    """The table of a packed window, whose bytes are each field's tokens in the order in which they came."""

    def __init__(self, length: int, rows: list[list[Piece]]) -> None:
        self.origins = array("q", [row[0][2] for row in rows])
        self.fields: list[tuple[Any, Any, int, int, Any]] = []  # name, dtype, offset, tokens, padding
        self._length = length
        self._firsts = array("q", itertools.accumulate(map(len, rows), initial=0))
        self._pieces = array("q", [number for row in rows for piece in row for number in piece[:2]])
        self._columns: list[Array] = []
        self._counting: Array | None = None

    def item(self, memory: memoryview, number: int) -> dict[Any, Array]:
        if self._counting is None:
            self._columns = [
                np.frombuffer(memory, dtype, count, at) for _, dtype, at, count, _ in self.fields
            ]
            self._counting = np.arange(self._length, dtype=np.int32)
        pieces = self._pieces[2 * self._firsts[number] : 2 * self._firsts[number + 1]]
        positions, segments = np.zeros((2, self._length), np.int32)
        runs: list[list[int]] = []  # pieces that follow each other in the window are copied as one
        end = 0
        for segment, (start, size) in enumerate(zip(pieces[::2], pieces[1::2], strict=True), 1):
            positions[end : end + size] = self._counting[:size]
            segments[end : end + size] = segment
            if runs and runs[-1][0] + runs[-1][1] == start:
                runs[-1][1] += size
            else:
                runs.append([start, size, end])
            end += size
        row = {}
        for (name, dtype, _, _, padding), column in zip(self.fields, self._columns, strict=True):
            values = row[name] = np.empty(self._length, dtype)
            for start, size, place in runs:
                values[place : place + size] = column[start : start + size]
            values[end:] = padding
        row[_OWN[0]], row[_OWN[1]] = positions, segments
        return row


class Packer:
    """For one window. It adds to `counts`."""

    def __init__(self, step: PackStep, counts: "Counter[str]") -> None:
        self._step = step
        self._counts = counts
        self._fields: dict[Any, list[Array]] = {}
        self._pieces: list[Piece] = []
        self._tokens = self._bytes = 0

    def add(self, record: int, sample: Any) -> None:
        step, counts = self._step, self._counts
        fields = self._fields_of(sample)
        size = len(next(iter(fields.values())))
        if size > step.length:
            if step.overlong == "drop":
                counts.update(dropped=1, dropped_tokens=size)
                return
            if step.overlong == "truncate":
                counts.update(truncated=1, truncated_tokens=size - step.length)
                fields, size = (
                    {name: values[: step.length].copy() for name, values in fields.items()},
                    step.length,
                )
            elif step.overlong is None and step.method == "best_fit":
                raise BadStep(
                    f"has {size:,} tokens, more than a row of {step.length:,}. Pass pack's overlong as "
                    '"split", "truncate" or "drop"'
                )
        if not size:  # whose dtype says nothing
            return
        if (total := self._bytes + sum([values.nbytes for values in fields.values()])) > MAX_WINDOW_BYTES:
            raise BadStep(TOO_LARGE)
        for name, values in fields.items():
            self._fields.setdefault(name, []).append(values)
        self._pieces.append((self._tokens, size, record))
        self._tokens, self._bytes = self._tokens + size, total

    def finish(self) -> tuple[Rows, list[bytes | Array]]:
        """The table, and the parts of its bytes."""
        length = self._step.length
        rows = (_best_fit if self._step.method == "best_fit" else _joined)(self._pieces, length, self._counts)
        self._counts.update(tokens=self._tokens, padding=len(rows) * length - self._tokens)
        table, offset = Rows(length, rows), 0
        parts: list[bytes | Array] = []
        for name, pieces in self._fields.items():
            column = np.concatenate(pieces)
            table.fields.append((name, column.dtype, offset, len(column), self._padding(name, column.dtype)))
            gap = -column.nbytes % _ALIGNMENT
            parts += column.view(np.uint8), bytes(gap)
            offset += column.nbytes + gap
        return table, parts

    def _padding(self, name: Any, dtype: np.dtype[Any]) -> Any:
        pad = self._step.pad
        if isinstance(pad, dict) and (unknown := [each for each in pad if each not in self._fields]):
            raise BadStep(f"lacks the field {show(unknown[0])}, for which pack's pad has a value")
        wanted = pad.get(name, 0) if isinstance(pad, dict) else pad
        with np.errstate(all="ignore"):
            value = np.array(wanted).astype(dtype)
        if dtype.kind in "biu" and value.item() != wanted:
            raise BadStep(f"has {show(name)} as {dtype}, in which pack's pad of {wanted} does not fit")
        return value.item()

    def _fields_of(self, sample: Any) -> dict[Any, Array]:
        """As copies."""
        if type(sample) is np.ndarray or type(sample) is list or not isinstance(sample, Mapping):
            fields = {_BARE: _numbers(sample, "is")}
        else:
            fields = {name: _numbers(values, f"has in {show(name)}") for name, values in sample.items()}
            if len(set(map(len, fields.values()))) != 1:
                lengths = {name: len(values) for name, values in fields.items()}
                raise BadStep(f"has fields of the lengths {show(lengths)}, and pack needs one length")
            if taken := [name for name in _OWN if name in fields]:
                raise BadStep(f"has a field {taken[0]!r}, which pack makes itself: rename it")
        if self._fields and fields.keys() != self._fields.keys():
            raise BadStep(
                f"has the fields {show(list(fields))}, and others in its window {show(list(self._fields))}"
            )
        return fields


def _numbers(values: Any, verb: str) -> Array:
    made: Array | None
    if type(values) is list or type(values) is tuple:
        if values and type(values[0]) is int:
            with contextlib.suppress(TypeError, OverflowError):
                return np.frombuffer(array("q", values), np.int64)  # in half the time that NumPy takes
        made = numbers_in(list(values))
    else:
        made = np.array(values) if isinstance(values, np.ndarray | array) else as_array(values)
        made = made if made is None or isinstance(values, np.ndarray | array) else made.copy()
    if made is None or made.ndim != 1 or made.dtype.kind not in "biuf":
        what = f"a {type(values).__name__}" if made is None else f"an array of {made.dtype}{list(made.shape)}"
        raise BadStep(
            f"{verb} {what}, and pack takes 1-D arrays or lists of numbers, or mappings of only such"
        )
    return made


def _joined(samples: list[Piece], length: int, counts: "Counter[str]") -> list[list[Piece]]:
    rows: list[list[Piece]] = []
    room = split = 0
    for start, size, record in samples:
        split += size > (room or length)
        while size:
            if not room:
                rows.append([])
                room = length
            part = min(size, room)
            rows[-1].append((start, part, record))
            start, size, room = start + part, size - part, room - part
    counts["split"] += split
    return rows


def _best_fit(samples: list[Piece], length: int, counts: "Counter[str]") -> list[list[Piece]]:
    """The longest first, each into the fullest row that has room."""
    counts["split"] += sum([size > length for _, size, _ in samples])
    pieces = [
        (start + at, min(length, size - at), record)
        for start, size, record in samples
        for at in range(0, size, length)
    ]
    rows: list[list[Piece]] = []
    rooms: list[tuple[int, int]] = []  # sorted, each with its row
    for piece in sorted(pieces, key=lambda piece: -piece[1]):
        found = bisect.bisect_left(rooms, (piece[1], 0))
        room, row = rooms.pop(found) if found < len(rooms) else (length, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(piece)
        if room > piece[1]:
            bisect.insort(rooms, (room - piece[1], row))
    return sorted(map(sorted, rows))
