"""Takes a sample out of the callback's hands: checks the limits, and copies what the callback may reuse."""

import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from stoker_protocol import collations
from stoker_protocol.adapting import Verbatim
from stoker_protocol.arrays import IMMUTABLE, SCALAR_DTYPES, as_array, is_numpy_scalar, is_tensor
from stoker_protocol.inspection import traits
from stoker_protocol.limits import MAX_DEPTH, MAX_LEAVES
from stoker_protocol.packing import Packed, unpack
from stoker_protocol.plain_types import plain
from stoker_protocol.system.machine import largest_batch
from stoker_protocol.tree import Node, build, node_of, split
from stoker_worker.executor.shared_constants import Constants
from stoker_worker.process import task_warnings
from stoker_worker.process.status_page import ROW

try:
    from stoker_worker import _copying as compiled
except ImportError:  # installed without a compiler
    compiled = None  # type: ignore[assignment]

# Once a task has copied this much, its samples so far are taken to show the size of the whole batch.
_EVIDENCE_BYTES = 1 << 30
# Anything smaller is quicker to copy than to keep track of.
_LARGE_ITEMS = 256
_LARGE_NUMBERS = 1 << 18
_LOSES_GRADIENT = (
    "a sample's tensor requires a gradient, and batches carry none, so nothing flows back to it. Compute it "
    "in the training step"
)


class Unfit(Exception):
    """A value that Stoker refuses. The message goes on a sentence that begins with the sample."""


def check_batch_size(size: int) -> None:
    limit = largest_batch()
    if size > limit:
        raise Unfit(
            f"makes a batch of {size / 2**30:,.1f} GiB, over the limit of {limit / 2**30:,.1f} GiB: "
            "use a smaller batch_size or smaller samples"
        )


def copy_of_object(value: Any, *, lazy: bool = False) -> Any:
    """A copy by the way that it will travel, so that one that cannot is found while its index is known."""
    try:
        return unpack(Packed(value, lazy=lazy).to_bytes())
    except Exception as error:
        raise Unfit(f"holds a {type(value).__name__} that cannot travel, as pickling it") from error


def copy_without_column(value: Any) -> Any:
    """For rows written in place. NotImplemented for a value that needs a column, or the slow path's error."""
    cls: type = type(value)
    if node_of(cls) or cls in SCALAR_DTYPES or is_numpy_scalar(cls) or as_array(value) is not None:
        return NotImplemented
    try:
        return copy_of_object(value)
    except Unfit:
        return NotImplemented


def _may_be_large(value: Any) -> bool:
    cls: type = type(value)
    if node := node_of(cls):
        return node is not Node.DATACLASS and len(value) > _LARGE_ITEMS
    if type(value) is np.ndarray or is_tensor(value):
        return bool(math.prod(value.shape) > _LARGE_NUMBERS)
    return type(value) not in IMMUTABLE and not isinstance(value, np.generic)


def _is_plain_object(cls: type) -> bool:
    own_state = hasattr(cls, "__setstate__") or cls.__getstate__ is not object.__getstate__  # type: ignore[comparison-overlap]
    return traits.pickles_plainly(cls) and not own_state


class Copier:
    """For one task's samples, in a batch of `rows` that goes to `how`: a collate, or None."""

    def __init__(self, how: object, rows: int, constants: Constants | None = None) -> None:
        collate = collations.name_of(how)
        self.made_plain = False  # a sample had types that only a Stack or a Pad takes
        self._for_function = collate is None and how is not None
        self._lenient = collations.is_lenient(how)
        self._constants = constants if self._for_function else None
        self._alike = collate in ("stack", "pad")  # no sample of the batch takes less room than this one
        self._max_leaves = MAX_LEAVES if collate in ("stack", "pad", "list") else sys.maxsize
        self._rows = rows
        self._count = 0
        self._total = 0
        self._size = 0
        self._leaves = 0
        self._copy = True

    def take(self, sample: Any, *, copy: bool = True) -> Any:
        """Tensors become arrays, unless a function collates. Skip the copy only if no callback runs first."""
        self._count += 1
        if self._lenient and (made := plain(sample)) is not sample:
            sample, self.made_plain = made, True
        if copy and compiled and (copied := compiled.copy_plain(sample)):
            sample, self._size = copied
            self._total += self._size
            if self._size * self._rows > _EVIDENCE_BYTES // 4 or self._total > _EVIDENCE_BYTES:
                self._count_bytes(0)
            return sample
        self._size = self._leaves = 0
        self._copy = copy or self._for_function
        taken = self._take(sample, 0)
        if self._constants:
            self._constants.end_sample()
        return taken

    def take_plain(
        self, get: Callable[[Any], Any], keys: Iterator[Any], start: int, status: memoryview, taken: list[Any]
    ) -> tuple[Any] | None:
        """Takes the samples of rows from `start` on, up to one that needs `take`, and returns that one.

        Without the compiled loop, that is the first.
        """
        if not compiled:
            status[ROW] = start
            return (get(next(keys)),)
        before, most = len(taken), _EVIDENCE_BYTES // 4 // self._rows
        size, missed = compiled.copy_each(get, keys, start, status, ROW, taken, most)
        self._count += len(taken) - before
        self._total += size
        return missed

    def _take(self, value: Any, depth: int) -> Any:
        cls: type = type(value)
        node = node_of(cls)
        if cls in IMMUTABLE:
            return value
        if self._constants and _may_be_large(value):
            return self._take_large(self._constants, value, depth)
        return self._take_leaf(value) if node is None else self._take_container(value, node, depth)

    def _take_large(self, constants: Constants, value: Any, depth: int) -> Any:
        """It may be a constant, or an object of its own whose attribute is one."""
        copied = functools.partial(self._copied, depth=depth)
        held = getattr(value, "__dict__", {}) if _is_plain_object(type(value)) else {}
        if constants.repeats(value) or not (
            shared := [name for name in held if constants.repeats(held[name])]
        ):
            made = constants.take(value, copied)
            if constants.was_slow(value):
                constants.suspect(part for part in held.values() if _may_be_large(part))
            return made
        rest = copy.copy(value)
        for name in shared:
            del vars(rest)[name]
        made = copied(rest)
        vars(made).update({name: constants.take(held[name], copied) for name in shared})
        return made

    def _copied(self, value: Any, depth: int) -> Any:
        """Constants are not looked for inside it."""
        node = node_of(type(value))  # type: ignore[arg-type]
        constants, self._constants = self._constants, None
        try:
            return self._take_leaf(value) if node is None else self._take_container(value, node, depth)
        finally:
            self._constants = constants

    def _take_container(self, value: Any, node: Node, depth: int) -> Any:
        cls: type = type(value)
        if depth == MAX_DEPTH:
            raise Unfit(f"has a nesting depth over the limit of {MAX_DEPTH} levels, or contains itself")
        if self._for_function and cls is dict and IMMUTABLE.issuperset(map(type, value.values())):
            return value.copy()
        keys, values = split(value, node)
        self._leaves += len(values) - 1
        if self._leaves >= self._max_leaves:
            raise Unfit(f"has over {MAX_LEAVES:,} leaves, the limit: return long lists as NumPy arrays")
        if node is Node.DICT and not self._for_function and not IMMUTABLE.issuperset(map(type, keys)):
            copy_of_object(keys)
        taken = [v if type(v) in IMMUTABLE else self._take(v, depth + 1) for v in values]
        if node is not Node.DICT or cls is dict or getattr(value, "__dict__", None) is value:
            return build(cls, keys, taken)
        alike = copy.copy(value)  # with its attributes, or its default factory
        for key, item in zip(keys, taken, strict=True):
            dict.__setitem__(alike, key, item)
        return alike

    def _take_leaf(self, value: Any) -> Any:
        array = value if type(value) is np.ndarray else as_array(value)
        if array is not None and not array.dtype.hasobject:
            self._count_bytes(array.nbytes)
            if self._for_function and is_tensor(value):
                if value.requires_grad:
                    task_warnings.warn(_LOSES_GRADIENT)
                return value.detach().clone(memory_format=sys.modules["torch"].contiguous_format)
            return array.copy() if self._copy else np.asarray(array, order="C")
        if type(value) is Verbatim and not self._copy:
            return value
        if is_numpy_scalar(type(value)) and not value.dtype.hasobject:
            return value.copy() if isinstance(value, np.void) else value  # a record is a view of its array
        try:
            return copy_of_object(value, lazy=self._for_function)
        except Unfit:
            if self._for_function:
                return value  # the function may yet turn it into something that can travel
            raise

    def _count_bytes(self, size: int) -> None:
        self._size += size
        self._total += size
        if self._alike and self._size * self._rows > _EVIDENCE_BYTES // 4:
            check_batch_size(self._size * self._rows)
        if self._total > _EVIDENCE_BYTES:
            check_batch_size(max(self._total, self._total * self._rows // max(self._count, 2)))
