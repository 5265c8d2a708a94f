"""A job as one pickle in a `memfd`, for a template that does not descend from the trainer.

    | buffer | buffer | ... | pickle | table of the buffers | where the pickle and the table start |

Large buffers lie out of band at page boundaries, so that the template maps them rather than copies them.
"""

import io
import mmap
import os
import pickle
import struct
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from stoker_protocol import classes
from stoker_protocol.arrays import Array, as_array, as_tensor, is_tensor
from stoker_protocol.shared_memory import PAGE, map_file
from stoker_protocol.sources import Job

_OUT_OF_BAND = 64 << 10
_FOOTER = struct.Struct("<QQ")


class JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any) -> None:
        buffers: list[memoryview] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes <= _OUT_OF_BAND:
                return True
            buffers.append(buffer.raw())
            return False

        super().__init__(file, protocol=5, buffer_callback=in_band)
        self.buffers = buffers
        self.by_value: list[tuple[type, int]] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.memmap) and (by_path := _by_path(value)):
            return by_path
        if is_tensor(value) and not value.requires_grad and (array := as_array(value)) is not None:
            return as_tensor, (array,)
        if isinstance(value, io.TextIOWrapper):
            # cloudpickle would read the whole file into a StringIO, and move the trainer's offset.
            raise TypeError("cannot pickle an open file")
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.by_value.append((value, id(value)))
        return reduced


def dump(job: Job) -> tuple[int, bytes]:
    """A descriptor, which the caller owns, and the digest of what it holds."""
    stream = io.BytesIO()
    pickler = JobPickler(stream)
    pickler.dump(job)
    pickler.dump(list(pickler.by_value))
    digest = xxhash.xxh3_128()
    table = []
    with open(os.memfd_create("stoker-job"), "wb") as file:
        for buffer in (*pickler.buffers, stream.getbuffer()):
            table.append((file.seek(-(-file.tell() // PAGE) * PAGE), len(buffer)))
            file.write(buffer)
            digest.update(buffer)
        pickle_start, table_start = table.pop()[0], file.tell()
        pickle.dump(table, file)
        file.write(_FOOTER.pack(pickle_start, table_start))
        return os.dup(file.fileno()), digest.digest()


def load(fd: int) -> Job:
    size = os.fstat(fd).st_size
    memory = map_file(fd, size, private=True)
    pickle_start, table_start = _FOOTER.unpack_from(memory, size - _FOOTER.size)
    buffers = [memory[start : start + length] for start, length in pickle.loads(memory[table_start:])]
    with open(f"/proc/self/fd/{fd}", "rb") as file:  # its own offset: executors may load side by side
        file.seek(pickle_start)
        unpickler = pickle.Unpickler(file, buffers=buffers)
        job: Job = unpickler.load()
        classes.adopt(unpickler.load())
    return job


def _by_path(array: "np.memmap[Any, Any]") -> tuple[Any, ...] | None:
    """How to map a read-only memmap, or any view of one, again."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not isinstance(whole.base, mmap.mmap) or whole.mode != "r" or not array.size:
        return None
    if not whole.filename or not os.path.exists(whole.filename):
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    return _map_again, (os.fspath(whole.filename), array.shape, array.dtype, offset, array.strides)


def _map_again(path: str, shape: tuple[int, ...], dtype: Any, offset: int, strides: tuple[int, ...]) -> Array:
    whole = np.memmap(path, np.uint8, "r")
    return np.ndarray(shape, dtype, whole, offset, strides).view(np.memmap)
