"""Objects that processes share: those of `multiprocessing`, and tensors and arrays in shared memory.

For a template on this machine they are pickled as `multiprocessing` pickles them for a process that it
spawns, and their descriptors go along.
"""

import contextlib
import ctypes
import functools
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_DESCRIPTORS_A_MESSAGE = 250  # Linux takes 253
_SHARED_BY_DESCRIPTOR = ("multiprocessing.connection", "multiprocessing.heap")
_ONLY_BY_DESCENT = ("multiprocessing.synchronize", "multiprocessing.queues", "multiprocessing.sharedctypes")
_SHARED = (
    ("sharedctypes", "SynchronizedBase"),
    ("managers", "BaseProxy"),
    ("shared_memory", "SharedMemory"),
    ("shared_memory", "ShareableList"),
    ("synchronize", "Event"),
)
_RAW = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)
_VIEWS = (np.ndarray, memoryview)
_received: list[int] = []


def holds_state(value: Any) -> bool:
    """Whether it shows what other processes do to it, and shows them what this one does."""
    if type(value) is np.ndarray:
        while isinstance(value, _VIEWS):
            value = value.base if isinstance(value, np.ndarray) else value.obj
    cls: Any = type(value)
    return _may_hold_state(cls) and (_is_shared_class(cls) or is_shared_tensor(value) or _is_raw(value))


@functools.lru_cache(1024)
def _may_hold_state(cls: Any) -> bool:
    """It is asked of thousands of objects before a first batch."""
    return _is_shared_class(cls) or issubclass(cls, (*_RAW, getattr(sys.modules.get("torch"), "Tensor", ())))


def _is_shared_class(cls: type) -> bool:
    loaded = (getattr(sys.modules.get(f"multiprocessing.{module}"), name, ()) for module, name in _SHARED)
    return cls.__module__ == "multiprocessing.queues" or issubclass(cls, tuple(loaded))


def is_shared_tensor(value: Any) -> bool:
    if not _is_a(value, "torch", "Tensor"):
        return False
    try:
        return bool(value.is_cpu and value.is_shared())
    except RuntimeError:  # it has no storage
        return False


def _is_raw(value: Any) -> bool:
    return issubclass(type(value), _RAW) and hasattr(value, "_wrapper")


def _is_a(value: Any, module: str, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


class _Descriptor:
    """Its pickle names the file, so that jobs which share other files are other jobs."""

    def __init__(self, place: tuple[int, int, int]) -> None:
        self.place = place

    def detach(self) -> int:
        return os.dup(_received[self.place[0]])


class Passing:
    """Stands where `multiprocessing` expects the process that it is spawning."""

    DupFd = _Descriptor

    def __init__(self) -> None:
        self._fds: list[int] = []

    def duplicate_for_child(self, fd: int) -> tuple[int, int, int]:
        self._fds.append(fd)
        status = os.fstat(fd)
        return len(self._fds) - 1, status.st_dev, status.st_ino

    def bundle(self) -> list[int]:
        """One descriptor from which `unbundle` gets them all, or none. The caller owns it."""
        if not self._fds:
            return []
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours, theirs:
            for start in range(0, len(self._fds), _DESCRIPTORS_A_MESSAGE):
                socket.send_fds(ours, [b"."], self._fds[start : start + _DESCRIPTORS_A_MESSAGE])
            return [theirs.detach()]


def unbundle(fd: int) -> None:
    with socket.socket(fileno=fd) as bundle:
        while fds := socket.recv_fds(bundle, 1, _DESCRIPTORS_A_MESSAGE)[1]:
            _received.extend(fds)
    for each in _received:
        os.set_inheritable(each, False)


@contextlib.contextmanager
def passing() -> Iterator[Passing]:
    """What this thread pickles meanwhile is for a process of this machine."""
    found, context = Passing(), sys.modules.get("multiprocessing.context")
    if context is None:
        yield found
        return
    before = context.get_spawning_popen()
    context.set_spawning_popen(found)
    try:
        yield found
    finally:
        context.set_spawning_popen(before)


def reduce(value: Any) -> Any:
    """For a pickler's `reducer_override`."""
    context = sys.modules.get("multiprocessing.context")
    if context is None:
        return NotImplemented
    if not isinstance(context.get_spawning_popen(), Passing):
        return _reduce_for_cluster(value)
    reducer = context.reduction.ForkingPickler._extra_reducers.get(type(value))
    if reducer and (
        type(value).__module__ in _SHARED_BY_DESCRIPTOR
        or _is_raw(value)
        or is_shared_tensor(value)
        or (_is_a(value, "torch.storage", "TypedStorage") and value._untyped_storage.is_shared())
        or (_is_a(value, "torch.storage", "UntypedStorage") and value.is_shared())
    ):
        return reducer(value)
    return NotImplemented


def _reduce_for_cluster(value: Any) -> Any:
    if type(value).__module__ in (*_ONLY_BY_DESCENT, *_SHARED_BY_DESCRIPTOR):
        raise TypeError(
            "only the trainer's own workers can share a multiprocessing object with it, and not a cluster's"
        )
    if not _is_a(value, "multiprocessing.managers", "BaseProxy"):
        return NotImplemented
    rebuild, (kind, token, serializer, options) = value.__reduce__()
    return _reach_manager, (rebuild, kind, token, serializer, options | {"authkey": bytes(value._authkey)})


def _reach_manager(rebuild: Any, kind: Any, token: Any, *rest: Sequence[Any]) -> Any:
    try:
        return rebuild(kind, token, *rest)
    except OSError as error:
        raise ConnectionError(
            f"the source holds a proxy of a multiprocessing Manager at {token.address!r}, which this worker "
            "cannot reach. Give it a copy of the data, or build it with stoker.Factory"
        ) from error
