"""A loader's way to its intake in the receiver process."""

import contextlib
import select
import subprocess
from typing import Protocol

from stoker.launch import receiver_handle, snapshot, start_method
from stoker.launch.snapshot import JobPlan
from stoker.outputs.leases import Leases
from stoker.reading.options import Options
from stoker.receiver.messages import OpenFeed, Remote, Settings, ToReceiver, ToTrainer
from stoker_protocol.sources import Job
from stoker_protocol.system.channel import Hangup
from stoker_protocol.system.exits import cause_of_death


class Connection(Protocol):
    """With workers or inline. `send` and `receive` raise Hangup once the other side is gone."""

    start: str
    leases: Leases

    def send(self, *messages: ToReceiver) -> None: ...

    def wait(self, timeout: float) -> bool:
        """Whether there is something to receive. Being interrupted here loses nothing."""

    def receive(self) -> list[ToTrainer]: ...

    def on_ready(self) -> None: ...
    def on_broken(self) -> str:
        """Returns what to add to the error."""

    def fate(self) -> str:
        """Why the other side is gone."""

    def original_error(self) -> BaseException | None:
        """The very exception behind the last fault, if it was raised in this process."""

    def advice_on_wait(self, *, set_up: bool) -> str:
        """What to add to the log of a long wait. `set_up` says whether that has ended."""

    def interrupt(self) -> None:
        """Wakes a thread that waits."""

    def close(self) -> None: ...


class ReceiverConnection:
    """Executors on this machine, on a cluster, or both."""

    def __init__(
        self, job: Job, options: Options, start: start_method.Start, settings: Settings, *, fresh: bool
    ) -> None:
        self._jobs: list[receiver_handle.JobHandle] = []
        with receiver_handle.lock:
            self._receiver = receiver_handle.acquire(
                may_fork=start.may_fork and start_method.fork_is_safe(),
                cluster=options.cluster and options.cluster.settings,
            )
            try:
                local = remote = None
                if options.workers:
                    own = snapshot.with_fitting_threads(job, options.workers)
                    local = self._open_job(JobPlan(own, options.key, start, options.name), fresh)
                if options.cluster:
                    plan = JobPlan(
                        job,
                        options.key,
                        start_method.choose("cluster", job),
                        options.name,
                        options.cluster.ship,
                    )
                    remote = Remote(options.cluster.settings, self._open_job(plan, fresh), fresh)
                self.leases = Leases()
                self._channel = self._receiver.open_channel(
                    OpenFeed(local, settings, remote), ToTrainer, self.leases.fd
                )
            except BaseException:
                self._release()
                raise
        self.start = self._jobs[0].start
        self._why_spawned = start.preferred if self.start == "spawn" else None
        self._poller = select.poll()
        self._poller.register(self._channel, select.POLLIN)

    def send(self, *messages: ToReceiver) -> None:
        self._channel.send(*messages)

    def wait(self, timeout: float) -> bool:
        return bool(self._poller.poll(timeout * 1000))

    def receive(self) -> list[ToTrainer]:
        if self._channel.fileno() < 0:
            raise Hangup
        return self._channel.receive(wait=False)[0]

    def on_ready(self) -> None:
        for job in self._jobs:
            job.on_ready()

    def on_broken(self) -> str:
        for job in self._jobs:
            self._receiver.forget(job)
        return f'. It was spawned, since {self._why_spawned}: try start="fork"' if self._why_spawned else ""

    def fate(self) -> str:
        process = self._receiver.process
        assert process
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        if process.returncode is not None and process.returncode < 0:
            return f"its receiver process {cause_of_death(process.returncode)}"
        return "its receiver process has failed, and says why on standard error"

    def original_error(self) -> None:
        return None

    def advice_on_wait(self, *, set_up: bool) -> str:
        forked = [job for job in self._jobs if job.start == "fork" or not set_up]
        return start_method.advice_on({thread for job in forked for thread in job.threads})

    def interrupt(self) -> None:
        self._channel.hang_up()

    def close(self) -> None:
        self.interrupt()
        self._channel.close()
        try:
            self._release()
        finally:
            self.leases.close()

    def _open_job(self, plan: JobPlan, fresh: bool) -> int:
        self._jobs.append(self._receiver.job_for(plan, fresh=fresh))
        return self._jobs[-1].id

    def _release(self) -> None:
        while self._jobs:
            self._receiver.release_job(self._jobs.pop())
        self._receiver.release()
