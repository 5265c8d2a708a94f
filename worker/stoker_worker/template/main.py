"""The template: sets a job up once, never runs a sample, and forks executors when the server asks.

Where set-up runs the user's code, it does so in a child. The parent stays as it was, to say why that child
died, or to take its place if set-up turns out not to survive a fork.
"""

import contextlib
import functools
import gc
import logging
import os
import select
import signal
import time
from collections.abc import Callable, Iterator

from stoker_protocol import classes
from stoker_protocol.adapting import this_executor
from stoker_protocol.determinism import object_walk
from stoker_protocol.faults import fault_of
from stoker_protocol.messages.local import Exited, Fork, Forkable, SettingUp, ToTemplate
from stoker_protocol.messages.tasks import Broken, Fault, Notice
from stoker_protocol.sources import Job
from stoker_protocol.system.channel import Channel
from stoker_protocol.system.exits import FINISH_SECONDS, UNWIND_SECONDS, cause_of_death
from stoker_protocol.system.signals import FINISH, UNWIND
from stoker_worker.executor import job_setup, set_epoch
from stoker_worker.executor import main as executor
from stoker_worker.executor.job_setup import Prepared
from stoker_worker.process import (
    after_fork,
    connections,
    environment,
    fork_hazards,
    job_signals,
    lifetime,
    multiprocessing_hooks,
    status_page,
    stopping,
    thread_pools,
)
from stoker_worker.template import setup_progress

# What the child writes in its status page's row.
_SERVING, _UNFORKABLE, _REPORTED = range(1, 4)


def run_forked(server: Channel[ToTemplate], job: Job) -> None:
    """In a snapshot of the trainer."""
    environment.enter(job.env)
    connections.leave_inherited()
    inherited = connections.streams()
    classes.inherit(at_once=job_setup.has_set_up(job.source))
    prepare = functools.partial(job_setup.prepare, job, unpickled=False)
    if job_setup.has_set_up(job.source):
        run(server, prepare)
    elif prepared := _prepared(server, prepare):
        if connections.streams() - inherited:  # opened by `len`
            connections.leave_inherited()
        _serve(server, prepared)


def run(server: Channel[ToTemplate], prepare: Callable[[], Prepared]) -> None:
    fd = status_page.create()
    phase = status_page.StatusPage(fd)

    def child() -> None:
        status_page.dump_stack_on_death(fd)
        server.send(SettingUp(os.getpid()))
        before = fork_hazards.Census()
        with setup_progress.running(server.send, child.__code__):
            prepared = _prepared(server, prepare)
        if prepared is None:
            phase.words[status_page.ROW] = _REPORTED
        elif left := before.left_by_set_up():
            text = f"set-up leaves {left}, which a fork would break, so it runs again in each executor"
            server.send(Notice(logging.WARNING, f"{text}. To set up once, move that to worker_init"))
            phase.words[status_page.ROW] = _UNFORKABLE
        else:
            phase.words[status_page.ROW] = _SERVING
            _serve(server, prepared)

    code = _wait(lifetime.fork(child), server, phase)
    if phase.words[status_page.ROW] == _UNFORKABLE:
        _Forker(server, prepare, set()).serve()
    elif phase.words[status_page.ROW] not in (_SERVING, _REPORTED):
        server.send(Broken(Fault(f"could not be set up: the process {cause_of_death(code)}", phase.stack())))


def _prepared(server: Channel[ToTemplate], prepare: Callable[[], Prepared]) -> Prepared | None:
    try:
        return prepare()
    except BaseException as error:
        server.send(Broken(fault_of(error, "could not be set up:")))
        return None


def _serve(server: Channel[ToTemplate], prepared: Prepared) -> None:
    held = list(object_walk.walk(prepared.roots()))
    prepared.broken = fork_hazards.broken_among(held)
    if prepared.broken and prepared.job.worker_init is None:
        server.send(fork_hazards.warning_of(prepared.broken))
    prepared.live = set_epoch.reads_shared_state(prepared, held)
    if set_epoch.left_untold(prepared):
        text = "the source's set_epoch is not called, since its samples are cached: give it to `then`"
        server.send(Notice(logging.WARNING, text))
    thread_pools.before_fork(os.environ)
    _Forker(server, lambda: prepared, fork_hazards.files_among(held)).serve()


def _wait(pid: int, server: Channel[ToTemplate], phase: status_page.StatusPage) -> int:
    """The child's exit code. A child that is still in set-up when the server hangs up is killed."""
    with _child_signals() as signals:
        poller = select.poll()
        poller.register(signals[0], select.POLLIN)
        poller.register(server, select.POLLRDHUP)
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            for fd, _ in poller.poll():
                if fd == signals[0]:
                    os.read(fd, 4096)
                else:
                    poller.unregister(server)
                    if phase.words[status_page.ROW] != _SERVING:
                        os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(ended[1])


@contextlib.contextmanager
def _child_signals() -> Iterator[tuple[int, int]]:
    """A pipe that is written to when a child ends."""
    ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(ends[1], warn_on_full_buffer=False)
    try:
        yield ends
    finally:
        _no_child_signals(ends)


def _no_child_signals(ends: tuple[int, int]) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for fd in ends:
        os.close(fd)


class _Forker:
    """As the executors' parent, only it can kill them with no race on their pids, and learn how they died."""

    def __init__(self, server: Channel[ToTemplate], prepare: Callable[[], Prepared], files: set[int]) -> None:
        self._server = server
        self._prepare = prepare
        self._pids: dict[int, int] = {}
        self._numbers: dict[int, int] = {}
        this_executor.lost_before = 0  # this may be a fork of another job's executor
        self._offsets = after_fork.read_offsets(files)

    def serve(self) -> None:
        gc.freeze()  # so that collections in executors do not dirty the pages that they share
        stopping.listen()
        with _child_signals() as signals:
            poller = select.poll()
            poller.register(signals[0], select.POLLIN)
            poller.register(self._server, select.POLLIN)
            try:
                self._server.send(Forkable())
                while True:
                    for fd, _ in poller.poll():
                        if fd == signals[0]:
                            os.read(fd, 4096)
                            self._reap()
                        else:
                            self._obey(signals)
            finally:
                self._stop_executors(signals[0])

    def _stop_executors(self, child_ended: int) -> None:
        living, poller = set(self._pids.values()), select.poll()
        poller.register(child_ended, select.POLLIN)
        for number, seconds in (FINISH, FINISH_SECONDS), (UNWIND, UNWIND_SECONDS):
            for pid in living:
                os.kill(pid, number)
            deadline = time.monotonic() + seconds
            while living := {pid for pid in living if not os.waitpid(pid, os.WNOHANG)[0]}:
                if not poller.poll(1000 * max(0.0, deadline - time.monotonic())):
                    break
                os.read(child_ended, 4096)
        for pid in living:
            os.kill(pid, signal.SIGKILL)
        for pid in living:
            os.waitpid(pid, 0)

    def _obey(self, signals: tuple[int, int]) -> None:
        messages, fds = self._server.receive()
        for message in messages:
            if isinstance(message, Fork):
                taken = {self._numbers[executor_id] for executor_id in self._pids}
                # The fork inherits it.
                this_executor.number = min(set(range(len(taken) + 1)) - taken)
                self._numbers[message.executor] = this_executor.number
                try:
                    self._pids[message.executor] = lifetime.fork(lambda: self._executor(signals, *fds))
                except OSError as error:
                    self._server.send(Broken(Fault(f"cannot fork an executor ({error}): use fewer workers")))
                for fd in fds:
                    os.close(fd)
            elif pid := self._pids.get(message.executor):
                os.kill(pid, message.signal)

    def _executor(self, signals: tuple[int, int], channel_fd: int, status_fd: int, cache_fd: int) -> None:
        _no_child_signals(signals)
        self._server.close()
        after_fork.reopen(self._offsets)
        job_signals.enter_executor()
        multiprocessing_hooks.become_child(this_executor.number)
        executor.run(channel_fd, status_fd, cache_fd, self._prepare)

    def _reap(self) -> None:
        for executor_id, pid in list(self._pids.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del self._pids[executor_id], self._numbers[executor_id]
                this_executor.lost_before += 1
                self._server.send(Exited(executor_id, os.waitstatus_to_exitcode(status)))
