"""The order of events in copying batches to a device, whichever framework does it.

    delivered --> its copy starts on a side stream, a step ahead --> the user's stream is told to wait for it
              --> the copy is seen to have ended, and only then may the slot be reused

The host waits for nothing, unless copies fall so far behind that their slots would pile up.
"""

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from stoker.outputs.base import Converter
from stoker.outputs.leases import Leases
from stoker.outputs.pinning import Pins, Registrar
from stoker.outputs.unwrapping import hold
from stoker.receiver.gauges import Gauge, waiting
from stoker.receiver.messages import Delivery
from stoker_protocol.arrays import Array
from stoker_protocol.messages.tasks import Form

MAX_RUNNING = 4

Twin = Callable[[Array], Array | None]


class Running(Protocol):
    """One batch's copies. It holds the host memory that they read, and none of the device's."""

    def ended(self) -> bool: ...
    def wait(self) -> None: ...


class Device(Protocol):
    def registrar(self) -> Registrar | None: ...

    def start(self, batch: Any, rows: int, twin: Twin) -> tuple[Callable[[], Any], Running]:
        """The function returns the batch, once it has made the current stream wait for the copies, and
        has seen to it that their memory is not reused before that stream is done with it."""

    def close(self) -> None: ...


@dataclass
class _Staged:
    delivery: Delivery
    memories: list[Array]  # no slot may be released before its delivery has been taken or discarded
    copy: tuple[Callable[[], Any], Running] | None = None


class StagingConverter(Converter):
    """`open_device` is called with the first batch."""

    looks_ahead = True

    def __init__(self, leases: Leases, open_device: Callable[[], Device]) -> None:
        super().__init__(leases)
        self._open_device = open_device
        self._opened: tuple[Device, Pins] | None = None
        self._running: deque[Running] = deque()
        self._ahead: _Staged | None = None

    def take(self, delivery: Delivery) -> Any:
        staged, self._ahead = self._stage(delivery), None
        if staged.copy is None:
            staged.copy = self._start(staged)
        elif not staged.copy[1].ended():
            self._leases.gauges[Gauge.LATE_COPIES] += 1
        return staged.copy[0]()

    def look_ahead(self, delivery: Delivery | None) -> None:
        self._forget_ended()
        if self._ahead and self._ahead.delivery is not delivery:
            self._ahead = None
        if delivery and self._ahead is None and delivery.form is not Form.NOTHING and not delivery.fault:
            staged = self._stage(delivery)
            with contextlib.suppress(Exception):  # it is tried again, and raised, at the batch's turn
                staged.copy = self._start(staged)

    def close(self) -> None:
        self._ahead = None
        if self._opened:
            device, pins = self._opened
            with contextlib.suppress(RuntimeError):  # a kernel of the user's has failed, and nothing runs
                while self._running:
                    self._running.pop().wait()
                device.close()
            self._running.clear()
            pins.close()

    def _stage(self, delivery: Delivery) -> _Staged:
        if self._ahead is None or self._ahead.delivery is not delivery:
            self._ahead = _Staged(delivery, hold(delivery, self._leases, copy_small=False))
        return self._ahead

    def _start(self, staged: _Staged) -> tuple[Callable[[], Any], Running]:
        delivery = staged.delivery
        if self._opened is None:
            device = self._open_device()
            self._opened = device, Pins(self._leases, device.registrar())
        device, pins = self._opened
        self._forget_ended()
        if len(self._running) >= MAX_RUNNING:
            with waiting(self._leases.gauges, Gauge.WAITED_FOR_DEVICE):
                self._running[0].wait()
            self._running.popleft()
        batch = self._unwrap(delivery, staged.memories)
        # If this raises halfway, the copies that it has begun read memory that is reused. Nobody sees them.
        copy = device.start(batch, delivery.count, pins.twins(delivery.slots(), staged.memories))
        self._running.append(copy[1])
        return copy

    def _forget_ended(self) -> None:
        while self._running and self._running[0].ended():
            self._running.popleft()
