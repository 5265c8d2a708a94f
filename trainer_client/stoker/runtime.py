"""What the loaders of one process share: the receiver, and the table of their jobs.

The receiver starts with the first loader and ends with the last.
"""

import contextlib
import itertools
import logging
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from stoker import shipping, snapshot
from stoker.identity import identity
from stoker.logs import log
from stoker.options import memory_share
from stoker.receiver.messages import CloseJob, OpenFeed, OpenJob, Settings, ToTrainer
from stoker_protocol import channel
from stoker_protocol.channel import Channel, Hangup
from stoker_protocol.sources import Job

_PATIENCE_SECONDS = 0.4


class Closable(Protocol):
    def close(self) -> None: ...


# Held while descriptors are made or a process is started, so that no snapshot gets another loader's.
lock = threading.RLock()
# What a fork of this process must close: a stray copy would hide this process's death, or pin its memory.
private: "weakref.WeakSet[Closable]" = weakref.WeakSet()
_receiver: "Receiver | None" = None


@dataclass(eq=False)
class JobHandle:
    id: int
    identity: Hashable | None
    start: str
    snapshot: int | None = None
    users: int = 0
    born: float = field(default_factory=time.monotonic)

    def on_ready(self) -> None:
        """A snapshot that only pickled has ended by now."""
        if self.start == "spawn":
            self.reap(0)

    def reap(self, patience: float) -> None:
        with lock:
            pid, self.snapshot = self.snapshot, None
        if pid is not None:
            snapshot.reap(pid, patience)


class Receiver:
    """The trainer's handle on its receiver process."""

    def __init__(self) -> None:
        budget = os.environ.get("STOKER_EXECUTOR_MEMORY") or str(memory_share())
        if not budget.isdecimal():
            raise ValueError(f"STOKER_EXECUTOR_MEMORY must be a number of bytes, not {budget!r}")
        ours, theirs = channel.pair()
        self._control: Channel[ToTrainer] = Channel(ours, ToTrainer)
        private.add(self._control)
        script = Path(__file__).with_name("receiver") / "__main__.py"
        try:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    script,
                    str(theirs),
                    str(os.getpid()),
                    budget,
                    *shipping.import_path(),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs],
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        finally:
            os.close(theirs)
        self.users = 0
        self._ids = itertools.count()
        self._jobs: dict[Hashable, JobHandle] = {}

    def job_for(self, job: Job, key: str | None, start: str, name: str, *, fresh: bool) -> JobHandle:
        same = identity(job, key, start)
        handle = None if fresh else self._jobs.get(same)
        if handle is not None:
            age = time.monotonic() - handle.born
            log(logging.INFO, name, f"shares the set-up of an equal job, {age:.1f} s old; see refresh()")
        else:
            handle = JobHandle(next(self._ids), same, start)
            ours, theirs = channel.pair()
            self._send(OpenJob(handle.id, fresh), theirs)
            os.close(theirs)
            try:
                handle.snapshot = snapshot.take(job, start, ours, name)
            except BaseException:
                self._send(CloseJob(handle.id))
                raise
            if same is not None:
                self._jobs[same] = handle
        handle.users += 1
        return handle

    def open_feed(self, job: JobHandle, settings: Settings, ring_fd: int) -> Channel[ToTrainer]:
        ours, theirs = channel.pair()
        feed: Channel[ToTrainer] = Channel(ours, ToTrainer)
        private.add(feed)
        self._send(OpenFeed(job.id, settings), theirs, ring_fd)
        os.close(theirs)
        return feed

    def forget(self, job: JobHandle) -> None:
        """Later loaders do not get this job."""
        with lock:
            if self._jobs.get(job.identity) is job:
                del self._jobs[job.identity]

    def release(self, job: JobHandle | None) -> None:
        """Gives back one use of the receiver, and of `job`. Whatever is left unused has ended on return."""
        global _receiver
        with lock:
            if job is not None:
                job.users -= 1
            ended = job if job is not None and not job.users else None
            if ended:
                self.forget(ended)
                self._send(CloseJob(ended.id))
            self.users -= 1
            last = not self.users
            if last:
                self._control.hang_up()
                self._control.close()
                _receiver = None if _receiver is self else _receiver
        if ended:
            ended.reap(_PATIENCE_SECONDS if ended.start == "fork" else 0)
        if last:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_PATIENCE_SECONDS)
            self.process.kill()
            self.process.wait()

    def _send(self, message: object, *fds: int) -> None:
        with contextlib.suppress(Hangup):  # the feed's own channel reports a dead receiver
            self._control.send(message, fds=fds)


def acquire() -> Receiver:
    """Call it under `lock`, and pair it with `release`."""
    global _receiver
    receiver = _receiver
    if receiver is not None:
        receiver.users += 1  # first, since a collected loader may release at any moment
        if receiver.process.poll() is None:
            return receiver
        receiver.release(None)
    receiver = _receiver = Receiver()
    receiver.users += 1
    return receiver


def _after_fork() -> None:
    global lock, _receiver
    lock, _receiver = threading.RLock(), None
    for thing in list(private):
        thing.close()
    private.clear()


os.register_at_fork(after_in_child=_after_fork)
