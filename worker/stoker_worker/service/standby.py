"""Starts the interpreters for a worker's jobs. One always stands by, which spares a cold job that start."""

import itertools
import os
from collections.abc import Callable

from stoker_protocol.messages.local import Launch
from stoker_protocol.system import machine
from stoker_protocol.system.loop import Loop
from stoker_worker.process import environment, thread_pools
from stoker_worker.server.core import Server
from stoker_worker.service.job_output import JobOutput

ids = itertools.count()  # of the server's jobs and feeds
# So that starting the next does not compete with the job that took the last.
_REPLACE_SECONDS = 5.0


class Template:
    """A job of the server's, and what it prints."""

    def __init__(self, loop: Loop, server: Server, executors: int) -> None:
        self._executors = executors
        self.id = next(ids)
        self.processes = server.open_job(self.id, None)
        self.on_line: Callable[[str], None] = lambda line: None
        self.output: JobOutput | None = None  # None until it is launched
        self._loop = loop
        self._server = server

    def launch(self, env: dict[str, str], packages: bytes = b"") -> None:
        """`packages` is the folder of those that replace the worker's."""
        if self.output is None:
            self.output = JobOutput(self._loop, lambda line: self.on_line(line))
            own = environment.without_token()
            env = thread_pools.within(machine.usable_cores(), self._executors, env) | env
            variables = environment.encoded(own | environment.SAME_HASHES | environment.for_job(env))
            launch = Launch([*environment.import_path(), os.getcwdb()], os.getcwdb(), variables)
            launch.first = [*filter(None, [packages]), *environment.python_path(env)]
            self.processes.launch(launch, self.output.writer)

    def close(self) -> None:
        self._server.close_job(self.id)
        if self.output:
            self.output.close()


class Templates:
    def __init__(self, loop: Loop, server: Server, executors: int) -> None:
        self._executors = executors
        self._loop = loop
        self._server = server
        self._standby: Template | None = None
        self._closed = False

    def stand_by(self) -> None:
        if self._standby is None and not self._closed:
            self._standby = Template(self._loop, self._server, self._executors)
            self._standby.launch({})

    def take(self, *, fresh: bool) -> Template:
        """A job's own variables, and its own copies of libraries, must be there before anything is
        imported."""
        if self._standby is not None and not fresh:
            standby, self._standby = self._standby, None
            self._loop.later(_REPLACE_SECONDS, self.stand_by)
            if standby.processes.verdict is None:
                return standby
            standby.close()  # it has died
        return Template(self._loop, self._server, self._executors)

    def close(self) -> None:
        self._closed = True
        if self._standby:
            self._standby.close()
