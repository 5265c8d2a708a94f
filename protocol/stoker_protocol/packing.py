"""Any value as one stretch of bytes, from which its arrays come back as views.

    | where the pickle starts and ends | array | array | ... | pickle |

Each array starts at a multiple of ALIGNMENT. The pickle refers to arrays by offset.
"""

import io
import operator
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from stoker_protocol import classes, lazy_images
from stoker_protocol.arrays import Array, as_array, as_tensor, is_tensor
from stoker_protocol.messages.tasks import ALIGNMENT, aligned

_HEADER = struct.Struct("<QQ")


@dataclass(slots=True)
class Pending:
    """An array that is computed straight into its place, and unpacks as an ordinary one."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    write: Callable[[Array], object]


def _same(value: Any) -> Any:
    return value


class _Memory:
    """Stands for the whole stretch in the pickle, as its one out-of-band buffer."""

    def __init__(self) -> None:
        self.buffer = pickle.PickleBuffer(bytearray(1))

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self.buffer,)


_MEMORY = _Memory()
# The ids of what most batches need, and cloudpickle is slow to leave alone.
BY_NAME = set(map(id, (np.ndarray, np.dtype, _same, _MEMORY)))


def _is_in_band(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _MEMORY.buffer


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, for_workers: bool, lazy: bool) -> None:
        super().__init__(file, protocol=5, buffer_callback=_is_in_band)
        self.arrays: list[tuple[Array | Pending, int, Any]] = []
        self.end = ALIGNMENT
        self._for_workers = for_workers
        self._lazy = lazy

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is Pending or (cls is np.ndarray and value.nbytes and not value.dtype.hasobject):
            order = "F" if cls is np.ndarray and value.flags.fnc else "C"
            offset = self.end
            self.arrays.append((value, offset, order))
            self.end += aligned(value.nbytes)
            dtype = value.dtype
            # A dtype's own pickle takes ten times as long as its name, to write and to read.
            named = dtype.char if dtype.isbuiltin == 1 and dtype.kind in "biufc" else dtype
            return np.ndarray, (value.shape, named, _MEMORY, offset, None, order)
        if id(value) in BY_NAME:
            return NotImplemented
        if id(cls) in BY_NAME and isinstance(value, tuple):
            return cls, tuple(value)
        if cls is np.ndarray and not value.nbytes:
            return np.empty, (value.shape, value.dtype)
        if isinstance(value, type) and (token := classes.token_of(value)):
            copy = classes.by_value(value) if self._for_workers else None
            return classes.find, (token, value.__module__, value.__qualname__, copy)
        if isinstance(value, tuple) and hasattr(cls, "_fields") and not getattr(value, "__dict__", None):
            return tuple.__new__, (cls, tuple(value))  # its own constructor may insist on tensors
        if is_tensor(value) and not value.requires_grad and (array := as_array(value)) is not None:
            axes = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
            if not array.flags.forc and array.transpose(axes).flags.c_contiguous:  # as with channels_last
                return operator.methodcaller("permute", np.argsort(axes).tolist()), (value.permute(axes),)
            return as_tensor, (array,)
        if self._lazy and (image := lazy_images.reduce(value)) is not NotImplemented:
            return image
        return super().reducer_override(value)


class Packed:
    """A value whose size is known, and whose arrays have not been copied yet."""

    def __init__(self, value: Any, *, for_workers: bool = False, lazy: bool = False) -> None:
        """A value for workers takes along the classes that they may lack. With `lazy`, no image is
        decoded."""
        file = io.BytesIO()
        pickler = _Pickler(file, for_workers, lazy)
        pickler.dump(value)
        self._arrays = pickler.arrays
        self._start = pickler.end
        self._pickle = file.getbuffer()
        self.size: int = pickler.end + len(self._pickle)

    def write(self, memory: memoryview | bytearray) -> None:
        _HEADER.pack_into(memory, 0, self._start, self.size)
        memory[self._start : self.size] = self._pickle
        for array, offset, order in self._arrays:
            place: Array = np.ndarray(array.shape, array.dtype, memory, offset, None, order)
            if isinstance(array, Pending):
                array.write(place)
            else:
                place[...] = array

    def to_bytes(self) -> bytearray:
        memory = bytearray(self.size)
        self.write(memory)
        return memory


def pack(value: Any, *, for_workers: bool = False) -> bytes:
    return bytes(Packed(value, for_workers=for_workers).to_bytes())


def unpack(memory: bytes | bytearray | memoryview | Array) -> Any:
    """The arrays in the result are writable views that keep `memory` alive; `bytes` are copied first."""
    if not isinstance(memory, np.ndarray):
        memory = np.frombuffer(bytearray(memory) if isinstance(memory, bytes) else memory, np.uint8)
    view = memory.data
    start, end = _HEADER.unpack_from(view)
    return pickle.loads(view[start:end], buffers=[memory])
