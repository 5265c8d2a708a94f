"""Registers slots with the device's driver, so that copies from them are fast and asynchronous.

A slot is mapped a second time, and only that mapping is registered. Whatever part of a batch reaches the user
as host memory is therefore pageable, and a copy that the user starts from it has read it on return.
"""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from stoker.logs import logger
from stoker.outputs.leases import Leases
from stoker_protocol.arrays import Array
from stoker_protocol.messages.tasks import INLINE_BYTES, Slot
from stoker_protocol.ring import memfd

PORTABLE = 1  # cudaHostRegisterPortable


class Registrar(Protocol):
    def register(self, address: int, size: int) -> None: ...
    def unregister(self, address: int) -> None: ...


class _Pin:
    """Registered for as long as it lives."""

    def __init__(self, registrar: Registrar, ring: int, slot: Slot) -> None:
        view = memfd.map_file(ring, slot.size, slot.offset)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(view))
        registrar.register(self.address, slot.size)
        weakref.finalize(self, _unregister, os.getpid(), registrar, self.address, view).atexit = False


def _unregister(owner: int, registrar: Registrar, address: int, mapping: memoryview) -> None:
    if os.getpid() == owner:
        registrar.unregister(address)


class Pins:
    """A slot is registered when it is first delivered: by then it has its pages, which makes that cheap."""

    def __init__(self, leases: Leases, registrar: Registrar | None) -> None:
        self._leases = leases
        self._registrar = registrar
        self._pins: dict[int, _Pin] = {}

    def twins(self, slots: list[Slot], memories: list[Array]) -> Callable[[Array], Array | None]:
        """A function from an array in `memories` to the same pages as registered memory, else to None.

        A twin keeps its slot from being reused.
        """
        shed = self._leases.shed
        while shed:
            # The driver would go on reading the pages that the slot had before.
            self._pins.pop(shed.pop(), None)

        starts = [ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) for memory in memories]

        def twin(array: Array) -> Array | None:
            address = array.ctypes.data
            for slot, memory, start in zip(slots, memories, starts, strict=True):
                offset = address - start
                if 0 <= offset < slot.size > INLINE_BYTES and (pin := self._pin(slot)):
                    base: Any = (ctypes.c_char * slot.size).from_address(pin.address)
                    base.keeps = pin, memory
                    return np.ndarray(array.shape, array.dtype, base, offset, array.strides)
            return None

        return twin

    def close(self) -> None:
        self._pins.clear()

    def _pin(self, slot: Slot) -> _Pin | None:
        if slot.offset not in self._pins and self._registrar:
            try:
                self._pins[slot.offset] = _Pin(self._registrar, self._leases.fd, slot)
            except RuntimeError as error:
                self._registrar = None
                logger.warning("cannot pin the ring (%s), so batches take one more copy", str(error))
        return self._pins.get(slot.offset)
