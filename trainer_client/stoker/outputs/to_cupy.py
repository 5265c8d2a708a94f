"""`to="cupy"`."""

import functools
import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import numpy as np

from stoker.outputs import gpus
from stoker.outputs.base import Converter, Output
from stoker.outputs.cupy_runtime import CupyRegistrar
from stoker.outputs.leases import Leases
from stoker.outputs.staging import Running, StagingConverter, Twin
from stoker.outputs.stretches import Copier
from stoker_protocol.arguments import show
from stoker_protocol.arrays import Array
from stoker_protocol.leaves import dense, is_numeric, map_leaves


def output_for(device: Any) -> Output:
    name = device.id if isinstance(device, cupy.cuda.Device) else "cuda" if device is None else device
    kind, index = gpus.parse(name) or (None, None)
    if kind != "cuda":
        raise ValueError(f'device must be a GPU under to="cupy", such as "cuda:0", not {show(device)}')
    try:
        count, why = cupy.cuda.runtime.getDeviceCount(), ""
    except RuntimeError as error:
        count, why = 0, str(error)
    gpus.require(name, index, count, "CuPy", why)
    return _OnGpu(index)


class _OnGpu(Output):
    def __init__(self, index: int | None) -> None:
        super().__init__()
        self._index = index

    def converter(self, leases: Leases) -> Converter:
        return StagingConverter(leases, functools.partial(_Gpu, self._index))


class _Copies(NamedTuple):
    event: Any
    sources: list[Array]

    def ended(self) -> bool:
        return bool(self.event.done)

    def wait(self) -> None:
        self.event.synchronize()


class _Use:
    """Lives as long as any array on one block of device memory."""


class _Gpu:
    """CuPy would reuse a block on the side stream as soon as its array is gone, under a kernel that is still
    queued. So the user's arrays do not own their blocks, and those go back once the reader has got there."""

    def __init__(self, index: int | None) -> None:
        self._index = cupy.cuda.runtime.getDevice() if index is None else index
        self._stream = _side_stream(self._index)
        self._dropped: deque[tuple[Any, list[Any]]] = deque()  # a block, and its reader if it had one
        self._cooling: deque[tuple[Any, Any]] = deque()  # a block, and the event behind its last kernel
        self._closed = False
        self._owner = os.getpid()

    def registrar(self) -> CupyRegistrar:
        return CupyRegistrar(cupy, self._index)

    def start(self, batch: Any, rows: int, twin: Twin) -> tuple[Callable[[], Any], Running]:
        sources: list[Array] = []
        readers: list[Any] = []

        def copy_array(array: Array) -> Any:
            pinned = twin(array)
            sources.append(_pinned_copy(array) if pinned is None else pinned)
            result = self._empty_like(array, readers)
            result.data.copy_from_host_async(sources[-1].ctypes.data, array.nbytes, self._stream)
            return result

        def copy(leaf: Any) -> Any:
            if not is_numeric(leaf):
                return leaf
            return copier.copy(dense(leaf)) if leaf.size else cupy.empty(leaf.shape, leaf.dtype)

        def hand_over() -> Any:
            readers.append(cupy.cuda.get_current_stream(self._index))
            with cupy.cuda.Device(self._index):
                readers[0].wait_event(event)
            return batch

        copier = Copier(batch, copy_array, _part)
        with cupy.cuda.Device(self._index), self._stream:
            self._give_back()
            batch = map_leaves(batch, copy)
            event = self._stream.record()
        return hand_over, _Copies(event, sources)

    def close(self) -> None:
        self._closed = True
        with cupy.cuda.Device(self._index):
            self._give_back()
            while self._cooling:
                self._cooling[0][1].synchronize()
                self._cooling.popleft()

    def _empty_like(self, array: Array, readers: list[Any]) -> Any:
        block, use = cupy.cuda.alloc(array.nbytes), _Use()
        weakref.finalize(use, self._drop, block, readers).atexit = False
        memory = cupy.cuda.MemoryPointer(
            cupy.cuda.UnownedMemory(block.ptr, array.nbytes, use, self._index), 0
        )
        return cupy.ndarray(array.shape, array.dtype, memory, order=_order(array))

    def _drop(self, block: Any, readers: list[Any]) -> None:
        """Any thread may get here, from a collection."""
        self._dropped.append((block, readers))
        if self._closed and os.getpid() == self._owner:
            self.close()

    def _give_back(self) -> None:
        while self._dropped:
            block, readers = self._dropped.popleft()
            self._cooling.extend((block, reader.record()) for reader in readers)
        while self._cooling and self._cooling[0][1].done:
            self._cooling.popleft()


def _part(block: Any, offset: int, array: Array) -> Any:
    memory = cupy.cuda.MemoryPointer(block.data.mem, offset)
    return cupy.ndarray(array.shape, array.dtype, memory, order=_order(array))


def _order(array: Array) -> Any:
    return "C" if array.flags.c_contiguous else "F"


def _pinned_copy(array: Array) -> Array:
    memory = cupy.cuda.alloc_pinned_memory(array.nbytes)
    pinned: Array = np.ndarray(array.shape, array.dtype, memory, order=_order(array))
    pinned[...] = array
    return pinned


@functools.cache
def _side_stream(index: int) -> Any:
    """One for all loaders, since CuPy keeps a pool of memory for each stream."""
    with cupy.cuda.Device(index):
        return cupy.cuda.Stream(non_blocking=True)
