"""Joins one feed's channel to its intake and its task sink, from its OpenFeed until the trainer hangs up."""

import os
from typing import Protocol

from stoker.receiver.embedded import EmbeddedWorker
from stoker.receiver.intake import Intake
from stoker.receiver.messages import Seek, Settings, ToReceiver, Waiting, Why
from stoker_protocol.messages.tasks import Report
from stoker_protocol.ring.file import RingFile
from stoker_protocol.system.loop import Link, Loop


class TaskSink(Protocol):
    """Where an intake's tasks run: the embedded worker, or a fleet."""

    @property
    def transferring(self) -> bool:
        """Whether results are crossing the network."""

    def advance(self) -> None:
        """Takes the intake's new tasks. Each goes back to it as a Done, a Lost or a Returned."""

    def cancel(self) -> None: ...

    def waiting(self) -> Waiting: ...

    def close(self) -> None: ...


class FeedEnd:
    """Takes over both descriptors. Call `run_on` or `run_embedded` before the loop goes on."""

    def __init__(self, loop: Loop, settings: Settings, channel_fd: int, ring_fd: int) -> None:
        self.link: Link[ToReceiver] = Link(loop, channel_fd, ToReceiver, self._from_trainer, self._close)
        self.file = RingFile(ring_fd, settings.memory)
        self.intake = Intake(settings, self.file, self.link.send)
        self._loop = loop
        self._sink: TaskSink
        self._watching = False

    def run_on(self, sink: TaskSink) -> None:
        self._sink = sink

    def run_embedded(self, worker: EmbeddedWorker) -> None:
        self._sink = worker
        worker.open(self._from_worker)

    def advance_soon(self) -> None:
        self._loop.soon(self._advance)

    def _from_trainer(self, message: ToReceiver, fds: list[int]) -> None:
        if isinstance(message, Why):
            self.link.send(self._sink.waiting())
        else:
            self.intake.from_trainer(message)
        if isinstance(message, Seek):
            self._sink.cancel()
        self._loop.soon(self._advance)

    def _from_worker(self, report: Report, fds: list[int]) -> None:
        self.intake.from_worker(report, fds)
        self._loop.soon(self._advance)

    def _advance(self) -> None:
        if self.link.closed:
            return
        self._sink.advance()
        if not self._watching and (held_up := self.intake.held_up()):
            self._watching = True
            self._loop.later(held_up[1], lambda: self._widen(held_up[0]))

    def _widen(self, number: int) -> None:
        self._watching = False
        # Where the network is the limit, a wider window does not lift it.
        if not self._sink.transferring and self.intake.widen(number):
            self._advance()

    def _close(self) -> None:
        self._sink.close()
        os.close(self.file.fd)
