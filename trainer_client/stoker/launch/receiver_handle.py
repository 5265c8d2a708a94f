"""What the loaders of one process share: the receiver, and the table of their jobs.

The receiver starts with the first loader and ends with the last. One that is a fork may be unfit for a
cluster that comes later, which then gets a second.
"""

import contextlib
import itertools
import logging
import os
import subprocess
import threading
import time
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

from stoker.launch import receiver_process, snapshot
from stoker.launch.snapshot import JobPlan
from stoker.logs import log
from stoker.receiver.messages import (
    CloseJob,
    ClusterSettings,
    Control,
    OpenCluster,
    OpenFeed,
    OpenJob,
    ToTrainer,
)
from stoker_protocol.net.ucx import devices
from stoker_protocol.shipping import job_identity
from stoker_protocol.system import channel, machine, native_threads, signals
from stoker_protocol.system.channel import Channel, Hangup
from stoker_protocol.system.exits import END_SECONDS

_PATIENCE_SECONDS = END_SECONDS + 0.1


class Closable(Protocol):
    def close(self) -> None: ...


# Held while descriptors are made or a process is started, so that no snapshot gets another loader's.
lock = threading.RLock()
# What a fork of this process must close: a stray copy would hide this process's death, or pin its memory.
private: "weakref.WeakSet[Closable]" = weakref.WeakSet()
_receivers: list["ReceiverHandle"] = []


@dataclass(eq=False)
class JobHandle:
    id: int
    identity: Hashable | None
    start: str
    snapshot: int | None = None
    threads: set[int] = field(default_factory=set)  # the trainer's native ones, beside which it forked
    users: int = 0
    born: float = field(default_factory=time.monotonic)

    def on_ready(self) -> None:
        """A snapshot that only pickled has ended by now, unless a key lets it wait until it is asked."""
        if self.start == "spawn":
            self.reap(0)
        elif self.start == "cluster" and self.snapshot and snapshot.has_ended(self.snapshot):
            self.snapshot = None

    def reap(self, patience: float) -> None:
        with lock:
            pid, self.snapshot = self.snapshot, None
        if pid is not None:
            snapshot.reap(pid, patience)


class ReceiverHandle:
    """The trainer's handle on its receiver process."""

    def __init__(self, *, may_fork: bool, alone: bool) -> None:
        budget = os.environ.get("STOKER_EXECUTOR_MEMORY") or str(machine.memory_share())
        if not budget.isdecimal():
            raise ValueError(f"STOKER_EXECUTOR_MEMORY must be a number of bytes, not {budget!r}")
        ours, theirs = channel.pair()
        self._control: Channel[ToTrainer] = Channel(ours, ToTrainer)
        private.add(self._control)
        self.forks = may_fork and receiver_process.may_be_a_fork()
        self._alone = alone
        self._budget = int(budget)
        self._its_end = open(theirs, "rb", buffering=0)  # noqa: SIM115 (until it has started)
        private.add(self._its_end)
        self.process: subprocess.Popen[bytes] | receiver_process.Forked | None = None
        if not self.forks:
            self.start()
        self.users = 0
        self._ids = itertools.count()
        self._jobs: dict[Hashable, JobHandle] = {}

    def serves(self, cluster: ClusterSettings | None) -> bool:
        return not self.forks or cluster is None or (self._alone and not _may_use_ucx(cluster))

    def start(self) -> None:
        """One that is a fork starts after the first snapshot, which takes longer to be ready."""
        if not self._its_end.closed:
            private.discard(self._its_end)
            with self._its_end:
                self.process = receiver_process.start(self._its_end.fileno(), self._budget, fork=self.forks)

    def new_id(self) -> int:
        return next(self._ids)

    def job_for(self, plan: JobPlan, *, fresh: bool) -> JobHandle:
        """Call it under `lock`, and pair it with `release_job`."""
        # A cluster tells equal jobs by their content, which may have changed on disk.
        method = plan.start.method
        same = None if method == "cluster" else job_identity.in_this_process(plan.job, plan.key, method)
        handle = None if fresh else self._jobs.get(same)
        if handle is not None:
            age = time.monotonic() - handle.born
            log(logging.INFO, plan.name, f"shares the set-up of an equal job, {age:.1f} s old; see refresh()")
        else:
            handle = JobHandle(self.new_id(), same, method)
            ours, theirs = channel.pair()
            self.send(OpenJob(handle.id, fresh, for_cluster=method == "cluster"), theirs)
            os.close(theirs)
            try:
                if not plan.start.may_fork:  # pickling here may wait for it
                    self.start()
                handle.snapshot, handle.start = snapshot.take(plan, ours)
            except BaseException:
                self.send(CloseJob(handle.id))
                raise
            if handle.snapshot:
                handle.threads = native_threads.ids()
            if same is not None:
                self._jobs[same] = handle
        handle.users += 1
        return handle

    def open_channel(self, request: OpenFeed | OpenCluster, incoming: Any, *fds: int) -> Channel[Any]:
        self.start()
        ours, theirs = channel.pair()
        opened: Channel[Any] = Channel(ours, incoming)
        private.add(opened)
        self.send(request, theirs, *fds)
        os.close(theirs)
        return opened

    def forget(self, job: JobHandle) -> None:
        """Later loaders do not get this job."""
        with lock:
            if self._jobs.get(job.identity) is job:
                del self._jobs[job.identity]

    def release_job(self, job: JobHandle) -> None:
        """If that was its last use, its snapshot has ended on return."""
        with lock:
            job.users -= 1
            if job.users:
                return
            self.forget(job)
            self.send(CloseJob(job.id))
        job.reap(_PATIENCE_SECONDS if job.start == "fork" else 0)

    def release(self) -> None:
        """If that was its last use, the receiver has ended on return."""
        with lock:
            self.users -= 1
            if self.users:
                return
            self._control.hang_up()
            self._control.close()
            _receivers[:] = [each for each in _receivers if each is not self]
            self._its_end.close()
        if self.process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_PATIENCE_SECONDS)
            self.process.kill()
            self.process.wait()

    def send(self, message: Control, *fds: int) -> None:
        with contextlib.suppress(Hangup):  # the caller's own channel reports a dead receiver
            self._control.send(message, fds=fds)


class ReceiverHold:
    """Keeps an embedded loader's receiver running for the next one. Take it while that loader is open."""

    def __init__(self) -> None:
        with lock:
            self.close = weakref.finalize(self, _release_if_ours, os.getpid(), acquire())


def _release_if_ours(owner: int, receiver: ReceiverHandle) -> None:
    if os.getpid() == owner:
        with signals.deferred():
            receiver.release()


def acquire(*, may_fork: bool = False, cluster: ClusterSettings | None = None) -> ReceiverHandle:
    """Call it under `lock`, and pair it with `release`. `may_fork` says that a fork of the trainer is
    safe."""
    for receiver in list(_receivers):
        if receiver.users and receiver.serves(cluster):
            receiver.users += 1  # first, since a collected loader may release at any moment
            if receiver.process and receiver.process.poll() is None:
                return receiver
            receiver.release()
    alone = may_fork and cluster is not None and not _may_use_ucx(cluster) and receiver_process.is_alone()
    receiver = ReceiverHandle(may_fork=may_fork and (alone or cluster is None), alone=alone)
    receiver.users += 1
    _receivers.append(receiver)
    return receiver


def _may_use_ucx(cluster: ClusterSettings) -> bool:
    return cluster.transport == "ucx" or (
        cluster.transport == "auto" and not devices.obstacle(needs_rdma=True)
    )


def _after_fork() -> None:
    global lock
    lock = threading.RLock()
    _receivers.clear()
    for thing in list(private):
        thing.close()
    private.clear()


os.register_at_fork(after_in_child=_after_fork)
