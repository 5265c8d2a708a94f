"""The server's handle on one job: its template, and the executors forked from it."""

import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import xxhash
from msgspec import msgpack

from stoker_protocol.messages.local import (
    Exited,
    Fork,
    Forkable,
    FromExecutor,
    FromTemplate,
    Grown,
    Kept,
    Kill,
    Launch,
    Lifeline,
    Load,
    SettingUp,
    Shipment,
    Spent,
)
from stoker_protocol.messages.tasks import Broken, Done, Fault, Notice, Ready
from stoker_protocol.system import channel, signals
from stoker_protocol.system.exits import END_SECONDS, cause_of_death, cut_lifeline
from stoker_protocol.system.loop import Link, Loop
from stoker_worker.process import cache_header, status_page
from stoker_worker.process.memory_use import Watched

# How long an executor gets to act on a signal before it is killed.
GRACE_SECONDS = 0.3
# "routine" is for one that has used up an iterator, or was left with the task of a closed loader.
RESTART_REASONS = ("crash", "timeout", "memory", "routine")
_FAILED_STARTS = 3
_executor_ids = itertools.count()


@dataclass(eq=False)
class Executor:
    id: int
    link: Link[FromExecutor]
    status: status_page.StatusPage
    up: bool = False
    feeds: set[int] = field(default_factory=set)  # whose rings it has
    windows: set[bytes] = field(default_factory=set)  # the keys of those that it has
    growth: int = 0
    memory: Watched = field(default_factory=Watched)
    retiring: bool = False  # to be replaced, through no fault of a sample
    killed_for: str | None = None
    restart_reason: str = "crash"  # if it were to end now


class Listener(Protocol):
    """What a job's processes tell their server."""

    def shipped(self, processes: "JobProcesses", digest: str) -> bool:
        """False if an equal job serves in this one's place."""

    def announce(self, processes: "JobProcesses", report: Ready | Broken | Notice) -> None: ...
    def executor_up(self, processes: "JobProcesses", executor: Executor) -> None: ...
    def executor_down(self, processes: "JobProcesses", executor: Executor, how: str) -> None: ...
    def executor_exited(self, executor: Executor) -> None: ...
    def executor_grew(self, processes: "JobProcesses") -> None: ...
    def task_done(
        self, processes: "JobProcesses", executor: Executor, done: Done, fds: list[int]
    ) -> None: ...
    def window_kept(self, executor: Executor, kept: Kept, fds: list[int]) -> None: ...
    def shared_bytes(self, processes: "JobProcesses") -> int: ...


class JobProcesses:
    """`fd` leads to the trainer's snapshot, which either is the template or ships the job for one. Without
    it, this waits for `launch` and `load`. `cache_room` is the most that a Cached may take."""

    def __init__(self, loop: Loop, listener: Listener, fd: int | None, cache_room: int) -> None:
        self._loop = loop
        self._listener = listener
        self._link = None if fd is None else self._listen(fd)
        self._template_pid: int | None = None
        self._template_memory = Watched()
        self._lifeline: list[int] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._handled: list[int] = []  # signals
        self._forkable = False
        self._size = 0
        self._cache_room = cache_room
        self._cache: int | None = None  # it is here so that executors share it however they were set up
        self._failed_starts = 0
        self._on_ended: Callable[[], None] | None = None
        self.executors: dict[int, Executor] = {}
        self.verdict: Ready | Broken | None = None
        self.opened = time.monotonic()
        self.set_up_began: float | None = None
        self.notices: list[Notice] = []
        self.uncounted = 0  # what `rough_memory` misses, as last weighed
        self.awaits_packages = False

    @property
    def exclusive(self) -> bool:
        return isinstance(self.verdict, Ready) and self.verdict.info.exclusive

    def grow_to(self, size: int) -> None:
        self._size = max(self._size, size)
        while self._forkable and len(self.executors) < self._size:
            try:
                self._fork()
            except OSError as error:
                self.fail(Fault(f"cannot have {self._size} executors ({error}): use fewer workers"))

    def kill(self, executor: Executor, reason: str) -> None:
        """`reason` completes "its executor ...". It first gets a moment to dump its stack."""
        executor.killed_for = reason
        self._send(Kill(executor.id, signals.DUMP))
        self._loop.later(GRACE_SECONDS, lambda: self._send(Kill(executor.id)))

    def retire(self, executor: Executor) -> None:
        """For one that is idle. It exits by itself, once it has sent what its queues hold."""
        executor.link.say_no_more()
        self._loop.later(END_SECONDS, lambda: self._send(Kill(executor.id)))

    def unwind(self, executor: Executor) -> None:
        """For one whose task nobody waits for."""
        executor.killed_for = "was stopped"
        self._send(Kill(executor.id, signals.UNWIND))
        self._loop.later(GRACE_SECONDS, lambda: self._send(Kill(executor.id)))

    def close(self, on_ended: Callable[[], None]) -> None:
        """The template ends its executors and exits. If it does not, it loses its lifeline."""
        self._on_ended = on_ended
        self._stop()
        if self._link is None or self._link.closed:
            self._end()

    def abort(self, fault: Fault) -> None:
        """As `fail`, with no time to finish a sample."""
        self.fail(fault)
        self._end()

    def pids(self) -> list[int]:
        found = [executor.status.words[status_page.PID] for executor in self.executors.values()]
        return [pid for pid in (self._process and self._process.pid, self._template_pid, *found) if pid]

    def memory(self) -> int:
        own = max(0, self.rough_memory() + self.uncounted)
        return own + self.cache_bytes() + self._listener.shared_bytes(self)

    def rough_memory(self) -> int:
        """The bytes that the job's processes hold, by a count that is cheap enough to take often."""
        shared = self._template_memory.size(self._template_pid)
        own = sum(
            max(executor.growth, executor.memory.size(executor.status.words[status_page.PID]) - shared)
            for executor in self.executors.values()
        )
        return shared + own

    def cache_bytes(self) -> int:
        return 0 if self._cache is None else cache_header.used_bytes(self._cache)

    def halt_cache(self, halted: bool) -> bool:
        """Whether it has one."""
        if self._cache is None or not (isinstance(self.verdict, Ready) and self.verdict.info.cached):
            return False
        cache_header.halt(self._cache, halted)
        return True

    def _send(self, message: Fork | Kill | Load, fds: Sequence[int] = ()) -> None:
        if self._link:
            self._link.send(message, fds)

    def _listen(self, fd: int) -> Link[FromTemplate]:
        return Link(self._loop, fd, FromTemplate, self._from_template, self._template_gone)

    def _fork(self) -> None:
        if self._cache is None:
            self._cache = cache_header.create(self._cache_room)
        with contextlib.ExitStack() as undo:
            cache = os.dup(self._cache)
            undo.callback(os.close, cache)
            ours, theirs = channel.pair()
            undo.callback(os.close, ours)
            undo.callback(os.close, theirs)
            status_fd = status_page.create()
            undo.pop_all()
        link: Link[FromExecutor] = Link(
            self._loop,
            ours,
            FromExecutor,
            lambda message, fds: self._from_executor(executor, message, fds),
            # Its fate comes from the template. Make sure of it, in case it only closed its channel.
            lambda: self._loop.later(GRACE_SECONDS, lambda: self._send(Kill(executor.id))),
        )
        executor = Executor(next(_executor_ids), link, status_page.StatusPage(status_fd))
        executor.status.clear()
        self.executors[executor.id] = executor
        self._send(Fork(executor.id), [theirs, status_fd, cache])

    def _from_template(self, message: FromTemplate, fds: list[int]) -> None:
        match message:
            case Lifeline():
                self._lifeline = fds
            case Shipment():
                self._shipped(message, *fds)
            case SettingUp():
                self._template_pid, self.set_up_began = message.pid, time.monotonic()
            case Forkable():
                self._forkable = self.verdict is None and self._on_ended is None
                self.grow_to(self._size)
            case Exited():
                self._exited(message)
            case Broken():
                self.fail(message.fault)
            case Notice():
                self.notice(message)

    def _from_executor(self, executor: Executor, message: FromExecutor, fds: list[int]) -> None:
        match message:
            case Done():
                self._listener.task_done(self, executor, message, fds)
            case Kept():
                self._listener.window_kept(executor, message, fds)
            case Ready():
                self._up(executor, message)
            case Grown():
                executor.growth = message.size
                self._listener.executor_grew(self)
            case Spent():
                executor.retiring, executor.restart_reason = True, "routine"
            case Broken():
                self.fail(message.fault)
            case Notice():
                self.notice(message)

    def _shipped(self, shipment: Shipment, *fds: int) -> None:
        assert self._link and shipment.launch
        self._link.close()
        cut_lifeline(self._lifeline)
        if self._on_ended is not None:
            self._end()
        elif self._listener.shipped(self, _digest_of(shipment.digest, shipment.launch)):
            self.launch(shipment.launch)
            self.load(*fds)
        for fd in fds:
            os.close(fd)

    def load(self, *fds: int, code_folder: bytes = b"") -> None:
        """Gives a launched template its job. `fds` stay the caller's."""
        self._send(Load(code_folder, self._handled), [os.dup(fd) for fd in fds])

    def launch(self, launch: Launch, output: int | None = None) -> None:
        """Starts a template in a fresh interpreter. `output` stays the caller's."""
        ours, theirs = channel.pair()
        self._link = self._listen(ours)
        self._handled = launch.handled
        script = Path(__file__).parents[1] / "template/__main__.py"
        try:
            with signals.blocked(signals.FROM_OUTSIDE):  # until it has its job, and knows which to pass over
                self._process = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        script,
                        str(theirs),
                        str(len(launch.first)),
                        *launch.first,
                        *launch.path,
                    ],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs],
                    cwd=launch.cwd,
                    env=launch.env,
                )
            # If memory runs out, the kernel should take a job, and not the server or the trainer.
            with contextlib.suppress(OSError):
                Path(f"/proc/{self._process.pid}/oom_score_adj").write_text("1000")
        except (OSError, ValueError) as error:
            self.fail(Fault(f"has no template, because Python could not be started: {error}"))
        finally:
            os.close(theirs)

    def _up(self, executor: Executor, ready: Ready) -> None:
        info = ready.info
        if self.verdict is None:
            if notice := cache_header.shortfall(info.cache_memory, self._cache_room):
                self.notice(notice)
            self.verdict = ready
            self._listener.announce(self, self.verdict)
        if isinstance(self.verdict, Broken) or executor.id not in self.executors:
            return
        if info != self.verdict.info:
            lengths = f"{self.verdict.info.length} and {info.length}"
            self.fail(Fault(f"differs between executors that set it up: its length is {lengths}"))
            return
        executor.up = True
        self._failed_starts = 0
        self._listener.executor_up(self, executor)

    def _exited(self, exited: Exited) -> None:
        executor = self.executors.get(exited.executor)
        if executor is None:
            return
        executor.link.drain()
        if self.executors.pop(executor.id, None) is None:
            return
        executor.link.close()
        how = executor.killed_for or cause_of_death(exited.code)
        self._listener.executor_exited(executor)
        self._listener.executor_down(self, executor, how)
        if not executor.up:
            self._failed_starts += 1
            if self._failed_starts >= _FAILED_STARTS * self._size:
                summary = f"cannot start an executor: in set-up or worker_init, each {how}"
                self.fail(Fault(summary, executor.status.stack()))
        self.grow_to(self._size)

    def notice(self, notice: Notice) -> None:
        if notice not in self.notices:
            self.notices.append(notice)
            self._listener.announce(self, notice)

    def _template_gone(self) -> None:
        self.fail(Fault("lost its template process, which was killed or crashed. refresh() starts a new one"))
        self._end()

    def fail(self, fault: Fault) -> None:
        if not isinstance(self.verdict, Broken) and self._on_ended is None:
            self.verdict = Broken(fault)
            self._listener.announce(self, self.verdict)
            self._stop()

    def _stop(self) -> None:
        self._forkable = False
        if self._cache is not None:
            os.close(self._cache)
            self._cache = None
        while self.executors:
            _, executor = self.executors.popitem()
            executor.link.close()
            self._listener.executor_down(self, executor, "was stopped")
        if self._link and not self._link.closed:
            self._link.say_no_more()
            self._loop.later(END_SECONDS, self._end)

    def _end(self) -> None:
        if self._link:
            self._link.close()
        cut_lifeline(self._lifeline)
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None
        if self._on_ended is not None:
            self._on_ended()


def _digest_of(pickle: str, launch: Launch) -> str:
    """Equal pickles are other jobs in another environment, folder or import path."""
    return xxhash.xxh3_128_hexdigest(
        msgpack.encode((pickle, launch.path, launch.cwd, sorted(launch.env.items())))
    )
