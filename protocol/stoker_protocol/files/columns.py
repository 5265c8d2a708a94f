"""Measures, digests and converts Arrow's arrays.

All of it reads their buffers, whose layout Arrow's specification fixes. pyarrow's own conversions are slower,
differ between its versions, and import pandas.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from pyarrow import types

from stoker_protocol.arrays import Array

Getter = Callable[[int], Any]

_DECIMAL_BYTES = 16


def plain_type(kind: Any) -> Any:
    """The type with the same values that has no dictionaries, views or extensions, and 64-bit offsets."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if types.is_string(kind) or types.is_string_view(kind):
        return pa.large_string()
    if types.is_binary(kind) or types.is_binary_view(kind):
        return pa.large_binary()
    if types.is_map(kind):
        return pa.map_(plain_type(kind.key_type), plain_type(kind.item_type))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pa.large_list(plain_type(kind.value_type))
    if types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    if types.is_decimal(kind) and kind.byte_width < _DECIMAL_BYTES:
        return pa.decimal128(kind.precision, kind.scale)
    if types.is_nested(kind) or types.is_run_end_encoded(kind):
        raise NotImplementedError(f"columns of the type {kind} are not supported")
    return kind


def as_plain(array: Any, kind: Any) -> Any:
    """pyarrow cannot look values up in a dictionary of views, which is what polars writes."""
    if types.is_dictionary(array.type) and types.is_string_view(array.type.value_type):
        return array.dictionary.cast(kind).take(array.indices)
    return array.cast(kind)


def sizes(array: Any) -> Array:
    """The bytes of each value of a plain type. Offsets and bitmaps do not count, and a bool counts as one."""
    kind = array.type
    if (width := _width(kind)) is not None:
        return np.full(len(array), width, np.int64)
    found: Array
    if types.is_struct(kind):
        found = sum(map(sizes, _fields(array)), np.zeros(len(array), np.int64))
    elif _is_bytes(kind):
        found = np.diff(_offsets(array))
    else:
        offsets, items = _items(array)
        if (width := _width(items.type)) is not None:
            found = np.diff(offsets) * width
        else:
            found = np.diff(np.concatenate([[0], np.cumsum(sizes(items))])[offsets])
    return found * _valid(array) if array.null_count else found


def add_to_digest(array: Any, digest: xxhash.xxh3_64) -> None:
    """What lies under a null is left out, since it may be anything."""
    kind = array.type
    if types.is_null(kind) or not len(array):
        return
    if array.null_count:
        digest.update(_valid(array).tobytes())
        add_to_digest(array.drop_null(), digest)
    elif types.is_struct(kind):
        for field in _fields(array):
            add_to_digest(field, digest)
    elif types.is_boolean(kind):
        digest.update(_bits(array, 1).tobytes())
    elif (width := _width(kind)) is not None:
        digest.update(_buffer(array, 1)[array.offset * width : (array.offset + len(array)) * width])
    else:
        offsets = _offsets(array)
        digest.update(np.diff(offsets).tobytes())
        if _is_bytes(kind):
            digest.update(_buffer(array, 2)[offsets[0] : offsets[-1]])
        else:
            add_to_digest(_items(array)[1], digest)


def narrowed(array: Any) -> tuple[Any, str | None]:
    """Lists of integers in fewer bytes where they fit, as tokens do, and then the dtype that they had."""
    if types.is_large_list(array.type) and types.is_integer(array.type.value_type) and not array.null_count:
        offsets, items = _items(array)
        if len(items) and not items.null_count:
            numbers = _numbers(items)
            highest = int(numbers.view(f"u{numbers.itemsize}").max())  # which is huge if any is negative
            for width in (2, 4):
                if width < numbers.itemsize and highest < 1 << 8 * width:
                    lists = pa.LargeListArray.from_arrays(
                        _wrapped(offsets), _wrapped(numbers.astype(f"u{width}"))
                    )
                    return lists, numbers.dtype.str
    return array, None


def widening_getter(array: Any, dtype: str) -> Getter:
    """For what `narrowed` made."""
    offsets, items = _items(array)
    ends, numbers, wide = offsets.data, _numbers(items), np.dtype(dtype)
    return lambda index: numbers[ends[index] : ends[index + 1]].astype(wide)


def getter(array: Any) -> Getter:
    """Gives a value by its index, as an object that does not refer to the array's memory."""
    if array.null_count == len(array):
        return lambda index: None
    get = _getter_of_valid(array)
    if not array.null_count:
        return get
    valid = _valid(array)
    return lambda index: get(index) if valid[index] else None


def _getter_of_valid(array: Any) -> Getter:
    kind = array.type
    if _is_number(kind):
        return _numbers(array).item
    if _is_bytes(kind):
        ends, data = _offsets(array).data, _buffer(array, 2)
        if types.is_large_string(kind):
            return lambda index: str(data[ends[index] : ends[index + 1]], "utf-8")
        return lambda index: bytes(data[ends[index] : ends[index + 1]])
    if types.is_struct(kind):
        fields = [(field.name, getter(values)) for field, values in zip(kind, _fields(array), strict=True)]
        return lambda index: {name: get(index) for name, get in fields}
    if types.is_nested(kind):
        return _list_getter(array)
    if getattr(kind, "unit", None) == "ns":  # which Python's own types cannot hold
        return _view(array, "M8[ns]" if types.is_timestamp(kind) else "m8[ns]").__getitem__
    return lambda index: array[index].as_py()


def _list_getter(array: Any) -> Getter:
    offsets, items = _items(array)
    ends, get_item = offsets.data, getter(items)

    def as_list(index: int) -> list[Any]:
        return list(map(get_item, range(ends[index], ends[index + 1])))

    if types.is_map(array.type):
        return lambda index: dict(pair.values() for pair in as_list(index))
    if types.is_large_list(items.type):
        return lambda index: _stacked(as_list(index))
    if not _is_number(items.type):
        return as_list
    numbers = _numbers(items)

    def as_array(index: int) -> Array:
        return numbers[ends[index] : ends[index + 1]].copy()

    if not items.null_count:
        return as_array
    valid = _valid(items)
    return lambda index: as_array(index) if valid[ends[index] : ends[index + 1]].all() else as_list(index)


def _stacked(rows: list[Any]) -> Any:
    alike = rows and all(type(row) is np.ndarray and row.shape == rows[0].shape for row in rows)
    return np.stack(rows) if alike else rows


def _is_number(kind: Any) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _is_bytes(kind: Any) -> bool:
    return bool(types.is_large_string(kind) or types.is_large_binary(kind))


def _width(kind: Any) -> int | None:
    if types.is_nested(kind) or _is_bytes(kind):
        return None
    return 0 if types.is_null(kind) else max(int(kind.bit_width) // 8, 1)


def _fields(array: Any) -> list[Any]:
    return [array.field(index) for index in range(array.type.num_fields)]


def _items(array: Any) -> tuple[Array, Any]:
    """A list array's items, and its offsets into those."""
    offsets = _offsets(array)
    return offsets - offsets[0], array.values.slice(offsets[0], offsets[-1] - offsets[0])


def _offsets(array: Any) -> Array:
    if not len(array):
        return np.zeros(1, np.int64)
    return _view(array, "i4" if types.is_map(array.type) else "i8", extra=1).astype(np.int64)


def _numbers(array: Any) -> Array:
    kind = array.type
    if types.is_boolean(kind):
        return _bits(array, 1)
    letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
    return _view(array, f"{letter}{kind.byte_width}")


def _wrapped(numbers: Array) -> Any:
    return pa.Array.from_buffers(
        pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, pa.py_buffer(numbers)]
    )


def _view(array: Any, dtype: str, extra: int = 0) -> Array:
    return np.frombuffer(_buffer(array, 1), dtype, array.offset + len(array) + extra)[array.offset :]


def _valid(array: Any) -> Array:
    return _bits(array, 0)


def _bits(array: Any, buffer: int) -> Array:
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(_buffer(array, buffer), np.uint8)[first:]
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def _buffer(array: Any, index: int) -> memoryview:
    return memoryview(array.buffers()[index] or b"")
