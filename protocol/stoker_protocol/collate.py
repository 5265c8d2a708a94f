"""The built-in collates. They define what a batch is: rows written in place must come to the same."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from stoker_protocol.arguments import show
from stoker_protocol.arrays import SCALAR_DTYPES, Array, integers, is_numpy_scalar
from stoker_protocol.packing import BY_NAME, Pending
from stoker_protocol.plain_types import numbers_in
from stoker_protocol.tree import Node, build, node_of, split

try:
    from stoker_protocol import _padding as compiled
except ImportError:  # installed without a compiler
    compiled = None  # type: ignore[assignment]


class Padded(NamedTuple):
    """An array leaf under `collate="pad"`. Sample `i` fills `data[i]` up to `shapes[i]`; the rest is zero."""

    data: Any
    shapes: Any


class Masked(NamedTuple):
    """An array leaf under `Pad(mask=True)`. `mask` has the shape of `data`, and is False in the padding."""

    data: Any
    shapes: Any
    mask: Any


@dataclass
class Padding:
    """A `Pad`'s settings, for one field."""

    value: Any = 0
    by_field: dict[Any, Any] = field(default_factory=dict)
    left: bool = False
    multiple: int = 1
    mask: bool = False
    fields_seen: set[Any] = field(default_factory=set)

    def for_field(self, name: Any) -> "Padding":
        if name not in self.by_field:
            return self
        self.fields_seen.add(name)
        return replace(self, value=self.by_field[name])

    def rounded(self, length: int) -> int:
        return -(-length // self.multiple) * self.multiple

    def blank(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes | None:
        """A row of padding, or None for zeros."""
        return np.full(shape, self.value_in(dtype), dtype).tobytes() if self.value else None

    def value_in(self, dtype: np.dtype[Any]) -> Any:
        """None for zero."""
        if not self.value:
            return None
        with np.errstate(all="ignore"):
            value = np.array(self.value).astype(dtype)
        if dtype.kind in "biu" and value.item() != self.value:
            raise ValueError(f"Pad's value {self.value} does not fit {dtype}: give value by field")
        return value


_PLAIN_PADDING = Padding()
BY_NAME.update(map(id, (Padded, Masked)))


class Gathered:
    """A leaf that stands for all of a batch's: finished, or arrays like `model` that lie in `memory`."""

    def __init__(self, column: Any, model: Array | None, memory: memoryview) -> None:
        self.column = column  # for arrays, where each starts and its length
        self.model = model
        self.memory = memory


class Mismatch(Exception):
    """Sample number `other` cannot be collated with the first."""

    def __init__(self, other: int, first_has: str, other_has: str, advice: str) -> None:
        self.other = other
        self.first_has = first_has
        self.other_has = other_has
        self.advice = advice
        self.path = ""

    def summary(self, first: str) -> str:
        """Goes on a sentence that begins with the other sample."""
        where = f" at {self.path}" if self.path else ""
        return (
            f"has {self.other_has}{where}, but sample {first} of the same batch has {self.first_has}. "
            f"{self.advice}"
        )


_OTHER_COLLATES = 'For samples that differ in size, use collate="pad", "list" or "concat", or a function'
_SAME_NESTING = (
    "All samples need the same nesting. Return data of varying length as a NumPy array, with "
    'collate="pad" or "list", or pass a function as collate. collate=stoker.Pad() takes lists of numbers too'
)


def collate(samples: Sequence[Any], how: str, padding: Padding | None = None) -> Any:
    """Takes samples whose tensors are arrays already. Large arrays in the result are `Pending`.

    `padding` is there for a `Stack` or a `Pad`, which take lists of numbers as arrays.
    """
    first = samples[0]
    if type(first) is Gathered:
        return (
            first.column
            if first.model is None
            else _pad_gathered(first, first.model, padding or _PLAIN_PADDING)
        )
    pads_array = how == "pad" and compiled and type(first) is np.ndarray
    if pads_array and (padded := _pad_alike(tuple(samples), padding or _PLAIN_PADDING)):
        return padded
    types: set[type] = set(map(type, samples))
    if padding and list in types:
        arrays = [numbers_in(sample) if type(sample) is list else sample for sample in samples]
        if not any(array is None for array in arrays):
            return collate(arrays, how, padding)
    node = node_of(type(first))  # type: ignore[arg-type]
    if len(types) > 1:
        # By name, since a callback may define its namedtuple anew in each call.
        _agree(samples, _container_name, _SAME_NESTING)
    if node is None:
        return list(samples) if how == "list" else _collate_leaves(samples, types, how, padding)
    keys, _ = split(first, node)
    rows = samples
    if node is not Node.SEQUENCE or len(set(map(len, samples))) > 1:
        rows = [_values(sample, number, node, keys) for number, sample in enumerate(samples)]
    children = []
    for key, column in zip(keys, zip(*rows, strict=True), strict=True):
        try:
            children.append(collate(column, how, padding and padding.for_field(key)))
        except Mismatch as mismatch:
            step = f"[{show(key)}]" if node in (Node.SEQUENCE, Node.DICT) else f".{key}"
            mismatch.path = step + mismatch.path
            raise
    return build(type(first), keys, children)


def _values(sample: Any, number: int, node: Node, expected: Sequence[Any]) -> Sequence[Any]:
    keys, values = split(sample, node)
    if keys == expected:
        return values
    if node is Node.SEQUENCE:
        raise Mismatch(number, f"{len(expected)} items", f"{len(keys)} items", _SAME_NESTING)
    if set(keys) != set(expected):
        raise Mismatch(number, f"keys {show(list(expected))}", f"keys {show(list(keys))}", _SAME_NESTING)
    by_key = dict(zip(keys, values, strict=True))
    return [by_key[key] for key in expected]


def _agree(values: Sequence[Any], describe: Callable[[Any], str], advice: str) -> None:
    expected = describe(values[0])
    for number, value in enumerate(values):
        if describe(value) != expected:
            raise Mismatch(number, expected, describe(value), advice)


def _container_name(value: Any) -> str:
    cls: type = type(value)
    return f"a {cls.__name__}" if node_of(cls) else "a single value"


def _is_numeric(cls: type) -> bool:
    return cls is np.ndarray or cls in SCALAR_DTYPES or is_numpy_scalar(cls)


def _collate_leaves(values: Sequence[Any], types: set[type], how: str, padding: Padding | None) -> Any:
    numeric = set(map(_is_numeric, types))
    if numeric == {False}:
        return list(values)
    if len(numeric) > 1:
        _agree(
            values,
            lambda value: "numbers" if _is_numeric(type(value)) else f"a {type(value).__name__}",
            'Numbers stack only with numbers: use collate="list", or a function',
        )
    if types == {int}:
        return integers(values)
    if len(types) == 1 and (dtype := SCALAR_DTYPES.get(type(values[0]))) is not None:
        return np.array(values, dtype)
    arrays = values if types == {np.ndarray} else [np.asarray(value) for value in values]
    arrays = _with_empties_fitted(arrays) if padding and how == "pad" else arrays
    shapes = [array.shape for array in arrays]
    if how == "pad" and any(shapes):
        return _pad(arrays, shapes, padding or _PLAIN_PADDING)
    if len(set(shapes)) > 1:
        _agree(arrays, lambda array: f"shape {array.shape}", _OTHER_COLLATES)
    return _pending(arrays, shapes[0], _stack_into)


def _pad_alike(arrays: tuple[Array, ...], padding: Padding) -> Padded | Masked | None:
    """For arrays that differ only in length."""
    if not (measured := compiled.measure(arrays)):
        return None
    (table, longest), first = measured, arrays[0]
    shape = (len(arrays), padding.rounded(longest), *first.shape[1:])
    if not (nbytes := first.itemsize * math.prod(shape)):
        return None
    blank = padding.blank(shape[1:], first.dtype)

    def write(out: Array) -> None:
        compiled.pad_into(arrays, out, blank, padding.left)

    return _padded(Pending(shape, first.dtype, nbytes, write), table, padding)


def _pad_gathered(gathered: Gathered, model: Array, padding: Padding) -> Padded | Masked:
    runs = gathered.column
    table = np.empty((len(runs), model.ndim), np.int64)
    table[:, 0] = runs[:, 1]
    if model.ndim > 1:
        table[:, 1:] = model.shape[1:]
    shape = (len(runs), padding.rounded(int(runs[:, 1].max())), *model.shape[1:])
    blank, nbytes = padding.blank(shape[1:], model.dtype), model.itemsize * math.prod(shape)

    def write(out: Array) -> None:
        compiled.pad_runs(gathered.memory, runs, out, blank, padding.left)

    return _padded(
        Pending(shape, model.dtype, nbytes, write) if nbytes else np.empty(shape, model.dtype), table, padding
    )


def _pad(arrays: Sequence[Array], shapes: list[tuple[int, ...]], padding: Padding) -> Padded | Masked:
    if len(set(map(len, shapes))) > 1:
        advice = 'Padding needs the same number of dimensions: use collate="list", or a function'
        _agree(arrays, lambda array: f"{array.ndim} dimensions", advice)
    table = np.fromiter(itertools.chain.from_iterable(shapes), np.int64).reshape(len(shapes), -1)
    longest, *rest = table.max(axis=0).tolist()
    fill = functools.partial(_pad_into, value=padding.value_in(_promoted(arrays)), left=padding.left)
    return _padded(_pending(arrays, (padding.rounded(longest), *rest), fill), table, padding)


def _padded(data: Pending | Array, table: Array, padding: Padding) -> Padded | Masked:
    if not padding.mask:
        return Padded(data, table)
    mask: Any = True
    for axis, size in enumerate(data.shape[1:]):
        places = np.arange(size)[:: -1 if padding.left else 1]
        inside = places < table[:, axis, None]
        mask = inside if not axis else mask[..., None] & inside.reshape(len(table), *[1] * axis, size)
    return Masked(data, table, mask)


def _with_empties_fitted(arrays: Sequence[Array]) -> Sequence[Array]:
    """An empty list has neither a dtype nor a shape of its own."""
    model = next((array for array in arrays if array.shape != (0,)), None)
    if model is None or not model.ndim:
        return arrays
    return [model[:0] if array.shape == (0,) else array for array in arrays]


def _pending(
    arrays: Sequence[Array], shape: tuple[int, ...], fill: Callable[[Sequence[Array], Array], None]
) -> Pending | Array:
    dtype = _promoted(arrays)
    shape = (len(arrays), *shape)
    nbytes = dtype.itemsize * math.prod(shape)
    if nbytes and not dtype.hasobject:
        return Pending(shape, dtype, nbytes, functools.partial(fill, arrays))
    out = np.empty(shape, dtype)
    fill(arrays, out)
    return out


def _promoted(arrays: Sequence[Array]) -> np.dtype[Any]:
    dtypes = list(dict.fromkeys([array.dtype for array in arrays]))
    try:
        return np.result_type(*dtypes)
    except TypeError:
        _agree(arrays, lambda array: f"dtype {array.dtype}", "NumPy has no dtype that holds them all")
        raise


def _stack_into(arrays: Sequence[Array], out: Array) -> None:
    for row, array in enumerate(arrays):
        out[row, ...] = array


def _pad_into(arrays: Sequence[Array], out: Array, *, value: Any, left: bool) -> None:
    if value is None and out.dtype.kind in "biufc":
        out.view(np.uint8).fill(0)  # which is a memset
    else:
        out[...] = np.zeros((), out.dtype) if value is None else value
    if out.ndim == 2 and not left:  # as tokens are
        for row, array in enumerate(arrays):
            out[row, : len(array)] = array
        return
    for place, array in zip(out, arrays, strict=True):
        if left:
            place[
                tuple(slice(room - size, None) for room, size in zip(place.shape, array.shape, strict=True))
            ] = array
        else:
            place[tuple(map(slice, array.shape))] = array
