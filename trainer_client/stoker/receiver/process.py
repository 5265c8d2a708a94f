"""The receiver process: every loader's intake and the embedded worker's server, on one event loop."""

import gc
import os
from typing import TYPE_CHECKING

from stoker.receiver.intake import Intake
from stoker.receiver.messages import (
    CloseJob,
    ClusterSettings,
    Control,
    Errand,
    OpenCluster,
    OpenFeed,
    OpenJob,
    ToReceiver,
    ToTrainer,
    Waiting,
)
from stoker_protocol import machine, syscalls
from stoker_protocol.loop import Link, Loop
from stoker_protocol.messages import Report
from stoker_protocol.parcel import Parcel
from stoker_worker.server import Server

if TYPE_CHECKING:  # imported when they are needed, to keep them out of an embedded loader's start
    from stoker.receiver.remote.errands import Desk
    from stoker.receiver.remote.fleet import Fleet
    from stoker.receiver.remote.members import Members

_ORPHAN_SECONDS = 0.5


class _Receiver:
    def __init__(self, memory_budget: int) -> None:
        self.loop = Loop()
        self.server = Server(self.loop, memory_budget)
        self.parcels: dict[int, Parcel] = {}
        self._desks: dict[int, Desk] = {}
        self._clusters: dict[ClusterSettings, Members] = {}

    def obey(self, message: Control, fds: list[int]) -> None:
        match message:
            case OpenJob(for_cluster=True):
                self.parcels[message.job] = Parcel(self.loop, fds[0])
            case OpenJob():
                self.server.open_job(message.job, fds[0], fresh=message.fresh)
            case CloseJob() if message.job in self.parcels:
                self.parcels.pop(message.job).close()
            case CloseJob():
                self.server.close_job(message.job)
            case OpenFeed():
                _Connection(self, message, *fds)
            case OpenCluster():
                from stoker.receiver.remote import errands

                cluster = self.cluster(message.settings)
                self._desks[message.id] = errands.Desk(
                    self.loop, cluster, fds[0], lambda: self._desks.pop(message.id)
                )
            case Errand() if message.cluster in self._desks:
                self._desks[message.cluster].begin(
                    message, None if message.job is None else self.parcels[message.job]
                )

    def cluster(self, settings: ClusterSettings) -> "Members":
        """Loaders with equal settings share their connections."""
        from stoker.receiver.remote.members import Members

        self._clusters = {key: cluster for key, cluster in self._clusters.items() if cluster.users}
        if settings not in self._clusters:
            self._clusters[settings] = Members(self.loop, settings)
        return self._clusters[settings]


class _Connection:
    """One feed, from its OpenFeed until the trainer hangs up."""

    def __init__(self, receiver: _Receiver, opened: OpenFeed, channel_fd: int, ring_fd: int) -> None:
        loop, server, settings = receiver.loop, receiver.server, opened.settings
        self._loop = loop
        self._server = server
        self._ring_fd = ring_fd
        self._link: Link[ToReceiver] = Link(loop, channel_fd, ToReceiver, self._from_trainer, self._close)
        self._watching = False
        self._fleet: Fleet | None = None
        if remote := opened.remote:
            from stoker.receiver.remote import fleet

            cluster, parcel = receiver.cluster(remote.cluster), receiver.parcels[remote.job]
            self._fleet = fleet.Fleet(
                loop, cluster, parcel, (settings, remote, ring_fd), self._send, self._soon
            )
        self._intake = (
            self._fleet.intake if self._fleet else Intake(settings, ring_fd, server, self._link.send)
        )
        if opened.job is not None:
            report = self._fleet.use_local(server) if self._fleet else self._from_worker
            server.open_feed(
                self._intake.feed, opened.job, ring_fd, settings.workers, settings.sample_timeout, report
            )

    def _send(self, message: ToTrainer) -> None:
        self._link.send(
            self._fleet.explain(message) if self._fleet and isinstance(message, Waiting) else message
        )

    def _soon(self) -> None:
        self._loop.soon(self._advance)

    def _from_trainer(self, message: ToReceiver, fds: list[int]) -> None:
        self._intake.from_trainer(message)
        self._loop.soon(self._advance)

    def _from_worker(self, report: Report, fds: list[int]) -> None:
        self._intake.from_worker(report, fds)
        self._loop.soon(self._advance)

    def _advance(self) -> None:
        if self._link.closed:
            return
        (self._fleet or self._intake).advance()
        if self._fleet:
            self._intake.note_transfer(self._fleet.transferring)
        scheduler = self._intake.scheduler
        if scheduler and not self._watching and (number := scheduler.held_up_by()) is not None:
            self._watching = True
            self._loop.later(scheduler.forecast.patience, lambda: self._widen_if_held_up_by(number))

    def _widen_if_held_up_by(self, number: int) -> None:
        self._watching = False
        scheduler = self._intake.scheduler
        if self._fleet and self._fleet.transferring:
            return  # the network is the limit, which a wider window does not lift
        if scheduler and scheduler.held_up_by() == number and not scheduler.forecast.widen():
            return
        self._advance()

    def _close(self) -> None:
        self._server.close_feed(self._intake.feed)
        if self._fleet:
            self._fleet.close()
        os.close(self._ring_fd)


def _end_when_orphaned(loop: Loop, trainer: int) -> None:
    if os.getppid() != trainer:
        os._exit(0)
    loop.later(_ORPHAN_SECONDS, lambda: _end_when_orphaned(loop, trainer))


def main(channel_fd: int, trainer: int, memory_budget: int) -> None:
    """It was started with signals blocked, and leaves them so: they are for the trainer to deal with."""
    machine.allow_all_descriptors()
    receiver = _Receiver(memory_budget)
    loop, server = receiver.loop, receiver.server
    control: Link[Control] = Link(loop, channel_fd, Control, receiver.obey, server.close)
    # A fork of the trainer may keep the channel open after the trainer has died. Its pidfd does not lie.
    try:
        loop.watch(syscalls.pidfd_open(trainer), lambda _: os._exit(0))
    except OSError:
        _end_when_orphaned(loop, trainer)
    if os.getppid() == trainer:
        gc.freeze()
        gc.enable()
        loop.run(until=lambda: control.closed and server.empty)
    os._exit(0)  # the lifelines do the rest
