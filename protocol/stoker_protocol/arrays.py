"""NumPy views of torch tensors and back, without importing torch for those who do not use it."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Leaves that need no copy.
IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes})
SCALAR_DTYPES: dict[type, np.dtype[Any]] = {
    bool: np.dtype(np.bool_),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    complex: np.dtype(np.complex128),
}
_SAME_SIZE_INT = {1: "uint8", 2: "int16"}


def is_numpy_scalar(cls: type) -> bool:
    return issubclass(cls, np.generic) and not issubclass(cls, str | bytes)


def integers(values: Sequence[int]) -> Array:
    """NumPy would round integers beyond int64 to floats, and hashes and ids are such integers."""
    try:
        return np.fromiter(values, np.int64, len(values))
    except OverflowError:
        return np.array(values, np.uint64 if min(values) >= 0 and max(values) < 2**64 else object)


def is_tensor(value: Any) -> bool:
    """Subclasses may hold more than their numbers, so they do not count."""
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None)


def as_array(value: Any) -> Array | None:
    """A plain view of an array or of a dense CPU tensor. None for anything else."""
    cls = type(value)
    if cls is np.ndarray or cls is np.memmap:
        return np.asarray(value)
    if not is_tensor(value):
        return None
    try:
        array: Array = value.numpy()
    except (TypeError, RuntimeError):
        return _view_of_unusual(value)
    return array


def _view_of_unusual(tensor: Any) -> Array | None:
    torch = sys.modules["torch"]
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return None
    tensor = tensor.detach().resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if hasattr(np, name):
        return np.asarray(tensor.numpy())
    dtype = getattr(importlib.import_module("ml_dtypes"), name, None)
    if dtype is None or tensor.element_size() not in _SAME_SIZE_INT:
        return None
    return np.asarray(tensor.view(getattr(torch, _SAME_SIZE_INT[tensor.element_size()])).numpy().view(dtype))


def as_tensor(array: Array) -> Any:
    """The tensor that `as_array` would turn into `array`, on the same memory."""
    torch = importlib.import_module("torch")
    if array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(_SAME_SIZE_INT[array.itemsize])).view(getattr(torch, array.dtype.name))
