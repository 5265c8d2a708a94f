"""CUDA's runtime as CuPy offers it, for whichever framework reads the batch."""

import contextlib
import importlib
from typing import Any

from stoker.outputs.pinning import PORTABLE


class CupyRegistrar:
    """Each call names its device, or a thread that has none would start a context on GPU 0."""

    def __init__(self, cupy: Any, index: int) -> None:
        self._cuda = cupy.cuda
        self._index = index

    def register(self, address: int, size: int) -> None:
        with self._cuda.Device(self._index):
            self._cuda.runtime.hostRegister(address, size, PORTABLE)

    def unregister(self, address: int) -> None:
        with contextlib.suppress(RuntimeError), self._cuda.Device(self._index):
            self._cuda.runtime.hostUnregister(address)


def registrar_if_usable(index: int) -> CupyRegistrar | None:
    """None without CuPy, or with one that was built for another CUDA."""
    try:
        cupy = importlib.import_module("cupy")
        return CupyRegistrar(cupy, index) if cupy.cuda.runtime.getDeviceCount() > index else None
    except (ImportError, AttributeError, RuntimeError):
        return None
