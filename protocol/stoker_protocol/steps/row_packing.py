"""`pack`: puts a window's samples into rows of one length. Which sample goes where is frozen."""

import bisect
import contextlib
import itertools
import math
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
    """The table of a packed window, whose bytes are each field's tokens in the order in which they came.

    `pieces` has the start and the size of each in turn, and `firsts` the bounds of the rows among them.
    """

    def __init__(self, length: int, origins: Any, firsts: Any, pieces: Any) -> None:
        self.origins, self._firsts = (
            array("q", np.asarray(each, np.int64).tobytes()) for each in (origins, firsts)
        )
        self.fields: list[tuple[Any, Any, int, int, bytes]] = []  # name, dtype, offset, tokens, padding
        self._length = length
        self._pieces = np.asarray(pieces, np.int64).reshape(-1)
        self._columns: tuple[tuple[Any, Array, bytes], ...] = ()

    def item(self, memory: memoryview, number: int) -> dict[Any, Array]:
        if not self._columns:
            self._columns = tuple(
                (name, np.frombuffer(memory, dtype, count, at), padding)
                for name, dtype, at, count, padding in self.fields
            )
        first, stop = self._firsts[number], self._firsts[number + 1]
        return row_of(self._columns, self._pieces, first, stop, self._length)


def python_row_of(
    fields: tuple[tuple[Any, Array, bytes], ...], pieces: Array, first: int, stop: int, length: int, /
) -> dict[Any, Array]:
    row = {name: np.frombuffer(padding, column.dtype).repeat(length) for name, column, padding in fields}
    positions, segments = np.zeros((2, length), np.int32)
    end = 0
    for segment, (start, size) in enumerate(pieces[2 * first : 2 * stop].reshape(-1, 2).tolist(), 1):
        for name, column, _ in fields:
            row[name][end : end + size] = column[start : start + size]
        positions[end : end + size], segments[end : end + size] = np.arange(size), segment
        end += size
    return row | dict(zip(_OWN, (positions, segments), strict=True))


try:
    from stoker_protocol._packed_rows import row_of
except ImportError:  # installed without a compiler; `compiled_loops` tells the user
    row_of = python_row_of


class Packer:
    """For one window. It adds to `counts`."""

    def __init__(self, step: PackStep, counts: "Counter[str]") -> None:
        self._step = step
        self._counts = counts
        self._fields: dict[Any, list[Array]] = {}
        self._sizes: list[int] = []
        self._records: list[int] = []
        self._bytes = 0
        self._bare: list[Array] | None = None  # once samples are known to be bare arrays
        self._longest = (
            math.inf
            if step.overlong == "split" or (step.method, step.overlong) == ("concat", None)
            else step.length
        )

    def add(self, record: int, sample: Any) -> None:
        if (
            (bare := self._bare)
            and type(sample) is np.ndarray
            and sample.dtype is bare[0].dtype
            and sample.ndim == 1
            and 0 < (size := len(sample)) <= self._longest
            and (total := self._bytes + sample.nbytes) <= MAX_WINDOW_BYTES
        ):
            bare.append(sample.copy())
            self._sizes.append(size)
            self._records.append(record)
            self._bytes = total
        else:
            self._add(record, sample)

    def _add(self, record: int, sample: Any) -> None:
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
        self._sizes.append(size)
        self._records.append(record)
        self._bytes, self._bare = total, self._fields.get(_BARE) if len(fields) == 1 else None

    def finish(self) -> tuple[Rows, list[bytes | Array]]:
        """The table, and the parts of its bytes."""
        length, tokens, offset = self._step.length, sum(self._sizes), 0
        method = _best_fit if self._step.method == "best_fit" else _joined
        table = method(self._sizes, self._records, length, self._counts)
        self._counts.update(tokens=tokens, padding=len(table.origins) * length - tokens)
        parts: list[bytes | Array] = []
        for name, pieces in self._fields.items():
            column = np.concatenate(pieces)
            table.fields.append((name, column.dtype, offset, len(column), self._padding(name, column.dtype)))
            gap = -column.nbytes % _ALIGNMENT
            parts += column.view(np.uint8), bytes(gap)
            offset += column.nbytes + gap
        return table, parts

    def _padding(self, name: Any, dtype: np.dtype[Any]) -> bytes:
        pad = self._step.pad
        if isinstance(pad, dict) and (unknown := [each for each in pad if each not in self._fields]):
            raise BadStep(f"lacks the field {show(unknown[0])}, for which pack's pad has a value")
        wanted = pad.get(name, 0) if isinstance(pad, dict) else pad
        with np.errstate(all="ignore"):
            value = np.array(wanted).astype(dtype)
        if dtype.kind in "biu" and value.item() != wanted:
            raise BadStep(f"has {show(name)} as {dtype}, in which pack's pad of {wanted} does not fit")
        return value.tobytes()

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


def _joined(sizes: list[int], records: list[int], length: int, counts: "Counter[str]") -> Rows:
    bounds = np.cumsum([0, *sizes])
    rows = np.arange(0, bounds[-1], length)
    cuts = np.sort(np.concatenate([bounds, rows]))
    cuts = cuts[np.diff(cuts, prepend=-1) > 0]
    counts["split"] += int(np.count_nonzero(bounds[:-1] // length != (bounds[1:] - 1) // length))
    origins = np.array(records, np.int64)[np.searchsorted(bounds, rows, "right") - 1]
    firsts = np.searchsorted(cuts, np.append(rows, bounds[-1]))
    return Rows(length, origins, firsts, np.column_stack([cuts[:-1], np.diff(cuts)]))


def _best_fit(sizes: list[int], records: list[int], length: int, counts: "Counter[str]") -> Rows:
    """The longest first, each into the fullest row that has room."""
    counts["split"] += sum([size > length for size in sizes])
    pieces = [
        (start + at, min(length, size - at), record)
        for start, size, record in zip(itertools.accumulate(sizes, initial=0), sizes, records, strict=False)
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
    rows = sorted(map(sorted, rows))
    firsts = list(itertools.accumulate(map(len, rows), initial=0))
    return Rows(length, [row[0][2] for row in rows], firsts, [piece[:2] for row in rows for piece in row])
