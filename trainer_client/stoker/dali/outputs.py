"""From a batch to DALI's outputs. Each is one array with a row for each sample, or a list of arrays."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stoker_protocol import arguments
from stoker_protocol.arguments import show
from stoker_protocol.arrays import Array
from stoker_protocol.collate import Padded
from stoker_protocol.tree import node_of, split

Output = Array | list[Array]

_SHOWN = 20  # names in an error
_CHOOSE = "name the ones that you want with outputs=(...)"


class Unfit(Exception):
    """What is wrong with a batch, and what to do."""


class Outputs:
    """The outputs that a pipeline asks for. `count` is DALI's `num_outputs`."""

    def __init__(self, count: int | None, names: Sequence[str | int] | None, max_rows: int | None) -> None:
        self.count = None if count is None else arguments.integer("num_outputs", count, 1)
        self._names: list[str] | None = None
        self._max_rows = max_rows
        if names is None:
            return
        if not isinstance(names, tuple | list) or not names or not all(type(n) in (str, int) for n in names):
            raise TypeError(f"outputs must be a tuple of keys, fields or positions, not {show(names)}")
        if self.count not in (None, len(names)):
            raise ValueError(f"num_outputs={count} conflicts with the {len(names)} outputs that are named")
        self.count, self._names = len(names), list(map(str, names))

    def of(self, batch: Any, collate: str | None) -> Output | list[Output]:
        """`collate` is the built-in one that made the batch, or None if the user's code did."""
        leaves = self._choose(batch, collate)
        outputs = []
        for name, leaf in leaves:
            try:
                outputs.append(_output(leaf))
            except Unfit as error:
                raise Unfit(f"{_label(name)} {error}") from None
            if len(outputs[-1]) != len(outputs[0]):
                raise Unfit(
                    f"{_label(name)} has {len(outputs[-1])} samples, but {_label(leaves[0][0])} has "
                    f"{len(outputs[0])}. Each output needs one row or item for each sample"
                )
        if self._max_rows and len(outputs[0]) > self._max_rows:
            raise Unfit(
                f"it has {len(outputs[0])} samples, and the pipeline's batch_size is {self._max_rows}. Give "
                "the pipeline at least the loader's batch size"
            )
        return outputs[0] if self.count is None else outputs

    def _choose(self, batch: Any, collate: str | None) -> list[tuple[str, Any]]:
        if type(batch) is list and collate is None and self.count is not None:
            batch = tuple(batch)  # as in DALI, this list holds outputs and not samples
        leaves = list(_leaves(batch, "", stacked=collate not in (None, "list")))
        if self._names is None and len(leaves) == (self.count or 1):
            return leaves
        names = ", ".join(show(name) for name, _ in leaves[:_SHOWN]) + ", ..." * (len(leaves) > _SHOWN)
        has = "one array or list" if names == "''" else f"[{names}]"
        if self._names is None:
            advice = f"Pass num_outputs={len(leaves)}, or {_CHOOSE}" if leaves else "Return some arrays"
            raise Unfit(f"it holds {has}, and num_outputs is {self.count}. {advice}")
        named = dict(leaves)
        for name, leaf in leaves:
            if isinstance(leaf, Padded):
                named |= {_join(name, field): part for field, part in leaf._asdict().items()}
        if missing := [name for name in self._names if name not in named]:
            raise Unfit(f"outputs names {show(missing[0])}, but it holds {has}")
        return [(name, named[name]) for name in self._names]


def _join(name: str, key: Any) -> str:
    return f"{name}.{key}" if name else str(key)


def _label(name: str) -> str:
    return f"its output {show(name)}" if name else "it"


def _leaves(value: Any, name: str, stacked: bool) -> Iterator[tuple[str, Any]]:
    cls: type = type(value)
    node = node_of(cls)
    if node is None or cls is Padded or (cls is list and not _is_nesting(value, stacked)):
        yield name, value
    else:
        for key, child in zip(*split(value, node), strict=True):
            yield from _leaves(child, _join(name, key), stacked)


def _is_nesting(items: list[Any], stacked: bool) -> bool:
    """Or else it has an item for each sample. In a stacked batch, each array has all the samples."""
    classes: set[type] = set(map(type, items))
    return any(node_of(cls) or (stacked and cls is np.ndarray) for cls in classes)


def _output(leaf: Any) -> Output:
    if isinstance(leaf, Padded):
        shapes = leaf.shapes.tolist()
        leaf = [row[tuple(map(slice, shape))] for row, shape in zip(leaf.data, shapes, strict=True)]
    if not isinstance(leaf, list) and not (isinstance(leaf, np.ndarray) and leaf.ndim):
        raise Unfit(f"is a single {type(leaf).__name__}, not an array or list of samples. Set a batch_size")
    if not len(leaf):
        raise Unfit("has no samples, and DALI has no empty batches")
    if isinstance(leaf, np.ndarray):
        return np.asarray(leaf, _dtype({leaf.dtype}), order="C")
    samples = list(map(_sample, leaf))
    if len(ranks := {sample.ndim for sample in samples}) > 1:
        raise Unfit(f"has samples of {min(ranks)} and of {max(ranks)} dimensions. Give all the same number")
    dtype = _dtype({sample.dtype for sample in samples})
    return [np.asarray(sample, dtype, order="C") for sample in samples]


def _sample(value: Any) -> Array:
    if isinstance(value, bytes | bytearray):
        return np.frombuffer(value, np.uint8)
    if isinstance(value, np.ndarray | np.number | np.bool_ | int | float | complex):
        return np.asarray(value)
    fix = "Encode it as bytes" if isinstance(value, str) else "Return an array or bytes"
    raise Unfit(f"holds a {type(value).__name__}. {fix}, or leave it out: {_CHOOSE}")


def _dtype(dtypes: set[np.dtype[Any]]) -> np.dtype[Any]:
    """DALI would misread complex numbers and the other byte order without a word."""
    for dtype in dtypes:
        if dtype.char not in "?bBhHiIlLqQefd":
            raise Unfit(
                f"has dtype {dtype}. Convert it to bool, an integer type, or float16, float32 or float64"
            )
    return np.result_type(*dtypes)  # in this machine's byte order
