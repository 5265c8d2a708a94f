"""A loader's way to its intake in the receiver process."""

import contextlib
import select
import subprocess
from typing import Protocol

from stoker import runtime, snapshot
from stoker.leases import Leases
from stoker.options import Options
from stoker.receiver.messages import Settings, ToReceiver, ToTrainer
from stoker_protocol.channel import Hangup
from stoker_protocol.exits import cause_of_death
from stoker_protocol.sources import Job


class Connection(Protocol):
    """Embedded or inline. `send` and `receive` raise Hangup once the other side is gone."""

    start: str
    leases: Leases

    def send(self, *messages: ToReceiver) -> None: ...

    def wait(self, timeout: float) -> bool:
        """Whether there is something to receive. Being interrupted here loses nothing."""

    def receive(self) -> list[ToTrainer]: ...

    def on_ready(self) -> None: ...
    def on_broken(self) -> None: ...
    def fate(self) -> str:
        """Why the other side is gone."""

    def original_error(self) -> BaseException | None:
        """The very exception behind the last fault, if it was raised in this process."""

    def interrupt(self) -> None:
        """Wakes a thread that waits."""

    def close(self) -> None: ...


class Embedded:
    """Workers on this machine."""

    def __init__(self, job: Job, options: Options, settings: Settings, *, fresh: bool) -> None:
        self.start = snapshot.start_method(options.start, job.env)
        with runtime.lock:
            self._receiver = runtime.acquire()
            handle = None
            try:
                handle = self._job = self._receiver.job_for(
                    job, options.key, self.start, options.name, fresh=fresh
                )
                self.leases = Leases()
                self._channel = self._receiver.open_feed(handle, settings, self.leases.fd)
            except BaseException:
                self._receiver.release(handle)
                raise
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
        self._job.on_ready()

    def on_broken(self) -> None:
        self._receiver.forget(self._job)

    def fate(self) -> str:
        process = self._receiver.process
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        if process.returncode is not None and process.returncode < 0:
            return f"its receiver process {cause_of_death(process.returncode)}"
        return "its receiver process has failed, and says why on standard error"

    def original_error(self) -> None:
        return None

    def interrupt(self) -> None:
        self._channel.hang_up()

    def close(self) -> None:
        self.interrupt()
        self._channel.close()
        try:
            self._receiver.release(self._job)
        finally:
            self.leases.close()
