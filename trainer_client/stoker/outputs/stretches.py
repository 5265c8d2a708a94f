"""Finds the small arrays of a batch that lie close together, so that one copy takes them to a device.

Starting a copy costs the host more than a few kilobytes cost the bus. But the arrays of a stretch share a
block of the device's memory: one that is kept keeps the block, and `torch.save` writes all of it. So only
many arrays make a stretch, and a stretch is short. It has one dtype, since `torch.save` refuses tensors of
different dtypes on one storage.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stoker_protocol.arrays import Array
from stoker_protocol.leaves import is_numeric, map_leaves
from stoker_protocol.messages.tasks import ALIGNMENT

MIN_ARRAYS = 16
MAX_BYTES = 256 << 10


class _Member(NamedTuple):
    offset: int  # bytes, from the start of the memory that the array is a view of
    array: Array


@dataclass
class _Stretch:
    start: int
    host: Array  # flat, with whatever lies between its arrays
    on_device: Any = None


class Copier:
    """Copies the arrays of one batch.

    `copy(array)` starts a copy and returns its target. `part(target, offset, array)` gives an array of the
    form of `array`, which begins `offset` bytes into the target.
    """

    def __init__(
        self, batch: Any, copy: Callable[[Array], Any], part: Callable[[Any, int, Array], Any]
    ) -> None:
        self._copy, self._part = copy, part
        self._places: dict[int, tuple[_Stretch, _Member]] = {}  # by the id of an array, which is kept alive
        for memory, members in _neighbours(batch):
            for run in _runs(members):
                if len(run) >= MIN_ARRAYS:
                    start, last = run[0].offset, run[-1]
                    host = memory[start : last.offset + last.array.nbytes].view(last.array.dtype)
                    stretch = _Stretch(start, host)
                    self._places.update({id(member.array): (stretch, member) for member in run})

    def copy(self, array: Array) -> Any:
        """An array that is in the batch twice gets memory of its own the second time."""
        place = self._places.pop(id(array), None)
        if place is None:
            return self._copy(array)
        stretch, member = place
        if stretch.on_device is None:
            stretch.on_device = self._copy(stretch.host)
        return self._part(stretch.on_device, member.offset - stretch.start, array)


def _neighbours(batch: Any) -> Iterator[tuple[Array, list[_Member]]]:
    """The bytes of a slot, with the dense arrays of one dtype that lie in them."""
    leaves: list[Any] = []

    def note(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(batch, note)
    if len(leaves) < MIN_ARRAYS:
        return
    groups: defaultdict[tuple[int, np.dtype[Any]], dict[int, Array]] = defaultdict(dict)
    for leaf in leaves:
        if is_numeric(leaf) and leaf.size and leaf.flags.forc:
            groups[id(leaf.base), leaf.dtype][id(leaf)] = leaf
    for (_, dtype), arrays in groups.items():
        memory = next(iter(arrays.values())).base
        is_bytes = type(memory) is np.ndarray and memory.dtype == np.uint8 and memory.strides == (1,)
        if memory is not None and is_bytes and dtype.isnative and len(arrays) >= MIN_ARRAYS:
            start = memory.ctypes.data
            yield memory, [_Member(array.ctypes.data - start, array) for array in arrays.values()]


def _runs(members: list[_Member]) -> Iterator[list[_Member]]:
    """The arrays of a run do not overlap, and are aligned as vectorised kernels want them."""
    run: list[_Member] = []
    start = end = 0
    for member in sorted(members, key=lambda member: member.offset):
        offset, stop = member.offset, member.offset + member.array.nbytes
        if not run or offset < end or stop - start > MAX_BYTES or (offset - start) % ALIGNMENT:
            yield run
            run, start = [], offset
        run.append(member)
        end = stop
    yield run
