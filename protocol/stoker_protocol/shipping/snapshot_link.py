"""A job on its way to workers: the near end of the channel on which a snapshot offers it."""

import functools
import os
from collections.abc import Callable

from stoker_protocol.messages.local import Lifeline, Offer, Pack, Shipment
from stoker_protocol.messages.tasks import Broken, Fault, Manifest
from stoker_protocol.system.exits import cut_lifeline
from stoker_protocol.system.loop import Link, Loop

_FromSnapshot = Lifeline | Offer | Shipment | Broken


class SnapshotLink:
    """Takes over `fd`. Each of `listeners` is called when the manifest, the payload or a fault has come."""

    def __init__(self, loop: Loop, fd: int) -> None:
        self.manifest: Manifest | None = None
        self.env: dict[str, str] = {}
        self.package_folders: list[str] = []
        self.payload: int | None = None  # a descriptor, good until `close`
        self.fault: Fault | None = None
        self.listeners: list[Callable[[], None]] = []
        self._lifeline: list[int] = []
        self._asked = False
        self._link: Link[_FromSnapshot] = Link(loop, fd, _FromSnapshot, self._on_message, self._on_hangup)

    @functools.cached_property
    def installed(self) -> tuple[str, ...]:
        """The top-level modules of the trainer's packages, once the manifest has come."""
        from stoker_protocol.shipping import distributions  # which an embedded loader can do without

        return tuple(distributions.modules_in(self.package_folders))

    def ask_for_payload(self) -> None:
        if not self._asked and self.payload is None:
            self._asked = True
            self._link.send(Pack())

    def close(self) -> None:
        self.listeners.clear()
        self._link.close()
        cut_lifeline(self._lifeline)
        if self.payload is not None:
            os.close(self.payload)
            self.payload = None

    def _on_message(self, message: _FromSnapshot, fds: list[int]) -> None:
        match message:
            case Lifeline():
                self._lifeline = fds
                return
            case Offer():
                self.manifest, self.env = message.manifest, message.env
                self.package_folders = list(map(os.fsdecode, message.package_folders))
            case Shipment():
                self.payload = fds[0]
            case Broken():
                self.fault = message.fault
        self._tell()

    def _on_hangup(self) -> None:
        cut_lifeline(self._lifeline)
        if self.payload is None and self.fault is None:
            self.fault = Fault(
                "cannot be shipped: the process that holds its snapshot was killed, or crashed"
            )
            self._tell()

    def _tell(self) -> None:
        for listener in list(self.listeners):
            listener()
