"""The receiver process: every loader's intake and the embedded worker's server, on one event loop."""

import gc
import os
from typing import TYPE_CHECKING

from stoker.receiver.embedded import EmbeddedWorker
from stoker.receiver.feed_end import FeedEnd
from stoker.receiver.messages import (
    AdminRequest,
    CloseJob,
    ClusterSettings,
    Control,
    OpenCluster,
    OpenFeed,
    OpenJob,
)
from stoker_protocol.shipping.snapshot_link import SnapshotLink
from stoker_protocol.system import machine, syscalls
from stoker_protocol.system.loop import Link, Loop
from stoker_worker.server.core import Server

if TYPE_CHECKING:  # imported when they are needed, to keep them out of an embedded loader's start
    from stoker.receiver.remote.admin import Admin
    from stoker.receiver.remote.worker_set import WorkerSet

_ORPHAN_SECONDS = 0.5


class _Receiver:
    def __init__(self, memory_budget: int) -> None:
        self.loop = Loop()
        self.server = Server(self.loop, memory_budget)
        self.snapshots: dict[int, SnapshotLink] = {}
        self._admins: dict[int, Admin] = {}
        self._clusters: dict[ClusterSettings, WorkerSet] = {}

    def obey(self, message: Control, fds: list[int]) -> None:
        match message:
            case OpenJob(for_cluster=True):
                self.snapshots[message.job] = SnapshotLink(self.loop, fds[0])
            case OpenJob():
                self.server.open_job(message.job, fds[0], fresh=message.fresh)
            case CloseJob() if message.job in self.snapshots:
                self.snapshots.pop(message.job).close()
            case CloseJob():
                self.server.close_job(message.job)
            case OpenFeed():
                self._open_feed(message, *fds)
            case OpenCluster():
                from stoker.receiver.remote import admin

                cluster = self.cluster(message.settings)
                self._admins[message.id] = admin.Admin(
                    self.loop, cluster, fds[0], lambda: self._admins.pop(message.id)
                )
            case AdminRequest() if message.cluster in self._admins:
                self._admins[message.cluster].begin(
                    message, None if message.job is None else self.snapshots[message.job]
                )

    def cluster(self, settings: ClusterSettings) -> "WorkerSet":
        """Loaders with equal settings share their connections."""
        from stoker.receiver.remote.worker_set import WorkerSet

        self._clusters = {key: cluster for key, cluster in self._clusters.items() if cluster.users}
        if settings not in self._clusters:
            self._clusters[settings] = WorkerSet(self.loop, settings)
        return self._clusters[settings]

    def _open_feed(self, opened: OpenFeed, channel_fd: int, ring_fd: int) -> None:
        end = FeedEnd(self.loop, opened.settings, channel_fd, ring_fd)
        local = None if opened.job is None else EmbeddedWorker(self.server, end.intake, opened.job, ring_fd)
        if remote := opened.remote:
            from stoker.receiver.remote.fleet import Fleet

            workers, snapshot = self.cluster(remote.cluster), self.snapshots[remote.job]
            of_the_feed = end.intake, end.file, end.link.send, end.advance_soon
            end.run_on(Fleet(self.loop, workers, local, snapshot, *of_the_feed, fresh=remote.fresh))
        elif local:
            end.run_embedded(local)


def _end_when_orphaned(loop: Loop, trainer: int) -> None:
    if os.getppid() != trainer:
        os._exit(0)
    loop.later(_ORPHAN_SECONDS, lambda: _end_when_orphaned(loop, trainer))


def main(channel_fd: int, trainer: int, memory_budget: int) -> None:
    """It was started with signals blocked, and leaves them so: they are for the trainer to deal with."""
    syscalls.name_thread("stoker-receiver")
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
