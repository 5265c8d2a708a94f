"""An executor: takes tasks from the server, one after another, and says when it has grown."""

import contextlib
import os
from collections import deque
from collections.abc import Callable

from stoker_protocol.determinism import object_walk
from stoker_protocol.faults import fault_of
from stoker_protocol.messages.local import Attach, Detach, Grown, Hold, Kept, Spent, ToExecutor
from stoker_protocol.messages.tasks import Broken, Done, Ready, Task
from stoker_protocol.ring.memfd import RingView
from stoker_protocol.shipping import imports
from stoker_protocol.system import malloc
from stoker_protocol.system.channel import Channel, Hangup
from stoker_worker.executor import job_setup, set_epoch
from stoker_worker.executor.open_streams import UsedUp
from stoker_worker.executor.runner import Runner
from stoker_worker.process import fork_hazards, memory_use, priority, status_page, stopping


def run(channel_fd: int, status_fd: int, cache_fd: int, prepare: Callable[[], job_setup.Prepared]) -> None:
    server: Channel[ToExecutor] = Channel(channel_fd, ToExecutor)
    words = status_page.StatusPage(status_fd).words
    words[status_page.PID] = os.getpid()
    status_page.dump_stack_on_death(status_fd)
    malloc.keep_freed_memory()  # for the callback's arrays
    stage = "could not be set up:"
    try:
        niceness_due = priority.give_way()
        prepared = prepare()
        variables = imports.variables() if prepared.unpickled else {}
        live = prepared.live
        if live is None:
            live = set_epoch.reads_shared_state(prepared, object_walk.walk(prepared.roots()))
        set_epoch.unshare(prepared)
        stage = "has a worker_init that raised"
        job_setup.initialise_executor(prepared.job)
    except BaseException as error:
        server.send(Broken(fault_of(error, stage)))
        return
    if prepared.broken and prepared.job.worker_init:
        still_held = {id(value) for _, value in object_walk.walk(prepared.roots())}
        if broken := fork_hazards.broken_among(
            [each for each in prepared.broken if id(each[1]) in still_held]
        ):
            server.send(fork_hazards.warning_of(broken))
    runner: Runner = prepared.make_runner(words) if prepared.make_runner else Runner(prepared, words)
    runner.use_cache(cache_fd)
    if prepared.unpickled:
        server.send(Ready(prepared.info, imports.libraries(), variables, imports.stamps(), live))
    else:  # a fork has the trainer's own modules, and looking at them would copy their pages
        server.send(Ready(prepared.info, live=live))
    scale, inbox = memory_use.Scale(), _Inbox(server, runner)
    while True:
        message = inbox.next()
        if isinstance(message, Task):
            stopping.check()
            try:
                done, spilled = runner.run(message, inbox.rings[message.feed])
            except UsedUp:
                server.send(Spent())
                return
            stopping.check()
            for kept, fd in runner.pipeline.windows.take_made() if runner.pipeline else ():
                _send(server, kept, [] if fd is None else [fd])
            _send(server, done, spilled)
        else:
            runner.forget(message.feed)
            inbox.rings.pop(message.feed).close()
        if not inbox.waiting:
            niceness_due = priority.lower_session(niceness_due)
            if (growth := scale.growth_if_due()) is not None:
                server.send(Grown(growth))


def _send(server: Channel[ToExecutor], message: Done | Kept, fds: list[int]) -> None:
    server.send(message, fds=fds)
    for fd in fds:
        os.close(fd)


class _Inbox:
    """The server's messages. What a task needs comes ahead of it, and is taken in at once."""

    def __init__(self, server: Channel[ToExecutor], runner: Runner) -> None:
        self.waiting: deque[Task | Detach] = deque()
        self.rings: dict[int, RingView] = {}
        self._server = server
        self._pipeline = runner.pipeline
        if self._pipeline:
            self._pipeline.upcoming = self._upcoming

    def next(self) -> Task | Detach:
        while not self.waiting:
            self._receive(wait=True)
        return self.waiting.popleft()

    def _upcoming(self) -> list[Task]:
        with contextlib.suppress(Hangup):  # which comes again, between tasks
            while self._receive(wait=False):
                pass
        return [each for each in self.waiting if isinstance(each, Task)]

    def _receive(self, *, wait: bool) -> bool:
        messages, fds = self._server.receive(wait=wait)
        for message in messages:
            if isinstance(message, Task | Detach):
                self.waiting.append(message)
            elif isinstance(message, Attach):
                self.rings[message.feed] = RingView(fds[0])
            elif isinstance(message, Hold) and self._pipeline:
                self._pipeline.windows.hold(message.key, fds[0])
            elif self._pipeline:
                self._pipeline.windows.drop(message.key)
        return bool(messages)
