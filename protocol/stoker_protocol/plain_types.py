"""Turns everyday types into those that the built-in collates take, and says when a named collate will not."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stoker_protocol.arrays import IMMUTABLE, SCALAR_DTYPES, Array, as_array, integers
from stoker_protocol.limits import MAX_DEPTH
from stoker_protocol.tree import build, node_of, split

_RECORD_ITEMS = 2  # a list of so few numbers is more likely a pair, such as [x, y], than a vector


def plain(value: Any, *, tensors: bool = False, depth: int = 0) -> Any:
    """The very same value if it is plain already. Plain tensors become arrays only with `tensors`."""
    cls: type = type(value)
    if cls is np.ndarray or cls in IMMUTABLE or depth == MAX_DEPTH:
        return value
    if cls is list and (array := numbers_in(value)) is not None:
        return array
    if cls is not dict and isinstance(value, Mapping):
        return {key: plain(item, tensors=tensors, depth=depth + 1) for key, item in value.items()}
    if node := node_of(cls):
        keys, items = split(value, node)
        made = [plain(item, tensors=tensors, depth=depth + 1) for item in items]
        return (
            value if all(new is old for new, old in zip(made, items, strict=True)) else build(cls, keys, made)
        )
    if issubclass(cls, np.ndarray):
        return np.asarray(value)
    torch = sys.modules.get("torch")
    if torch and issubclass(cls, torch.Tensor) and (tensors or cls is not torch.Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            array = as_array(value.as_subclass(torch.Tensor))
        return value if array is None else array
    return value


def numbers_in(items: list[Any]) -> Array | None:
    """None unless it is a list of numbers, or of equally long lists or tuples of them."""
    first: Any = items
    for _ in range(MAX_DEPTH):
        if type(first) in (list, tuple):
            first = first[0] if first else 0
    if type(first) not in SCALAR_DTYPES and not isinstance(first, np.number | np.bool_):
        return None
    try:
        array = np.array(items)
    except (ValueError, TypeError):
        return None
    if not array.size:
        return array.astype(np.int64)
    if type(first) is int and array.dtype.kind in "fO":
        flat = np.array(items, object).ravel().tolist()
        if set(map(type, flat)) == {int}:
            return integers(flat).reshape(array.shape)
    return array if array.dtype.kind in "biufc" else None


def surprises(value: Any, depth: int = 0) -> Iterator[str]:
    """What "stack" and "pad" do with this sample that its owner is unlikely to want."""
    cls: type = type(value)
    if cls in IMMUTABLE or depth == MAX_DEPTH:
        return
    if cls is list and len(value) > _RECORD_ITEMS and numbers_in(value) is not None:
        yield "a list of numbers comes back transposed, as a list with an array for each position"
    elif node := node_of(cls):
        for item in split(value, node)[1]:
            yield from surprises(item, depth + 1)
    elif as_array(value) is None and plain(value, depth=depth) is not value:
        yield f"each {cls.__name__} comes back as it is, in a list"
