"""`workers=0`: the same intake and runner as with workers, in the calling thread and only on demand."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterator

from stoker.launch import receiver_handle
from stoker.outputs.leases import Leases
from stoker.receiver.intake import Intake
from stoker.receiver.messages import Seek, Settings, ToReceiver, ToTrainer, Waiting, Why
from stoker_protocol.faults import fault_of
from stoker_protocol.messages.tasks import Broken, Done, Fault, Ready, Report, Returned, Task
from stoker_protocol.messages.windows import Chore, Items
from stoker_protocol.ring.file import RingFile
from stoker_protocol.ring.memfd import RingView
from stoker_protocol.sources import Job
from stoker_protocol.system import machine
from stoker_protocol.system.channel import Hangup
from stoker_worker.executor import job_setup
from stoker_worker.executor.cache import Cache
from stoker_worker.executor.open_streams import UsedUp
from stoker_worker.executor.runner import Runner
from stoker_worker.executor.seeding import Seeder
from stoker_worker.process import cache_header
from stoker_worker.server.window_store import WindowStore

# Callbacks draw from the process's one set of global generators.
_running = threading.RLock()


class Inline:
    start = "inline"

    def __init__(self, job: Job, settings: Settings) -> None:
        self._job = job
        self._runner: Runner | None = None
        self._cache: Cache | None = None
        self._error: BaseException | None = None
        self._tasks: deque[Task] = deque()
        self._store = WindowStore(settings.memory, self._tasks.append, self._answer, self._drop_window)
        self._answers: list[Report] = []  # of the store
        self._outbox: list[ToTrainer] = []
        self._open = True
        with receiver_handle.lock:
            self.leases = Leases()
            self._ring = RingView(os.dup(self.leases.fd))
            receiver_handle.private.add(self._ring)
        self._intake = Intake(settings, RingFile(self._ring.fd, settings.memory), self._outbox.append)

    def send(self, *messages: ToReceiver) -> None:
        for message in messages:
            if isinstance(message, Why):
                self._outbox.append(Waiting())
            else:
                self._intake.from_trainer(message)
            while isinstance(message, Seek) and self._tasks:
                self._store.cancel(self._intake.feed)
                self._ended(Returned(self._tasks.pop().id), [])
            self._pass_on_answers()

    def wait(self, timeout: float) -> bool:
        """Does the work, unless the caller only looks."""
        if timeout and self._runner is None:
            self._set_up()
        elif timeout and self._runner:
            self._advance()
            while self._open and self._tasks and not self._outbox:
                self._run(self._runner, self._tasks[0])
                self._advance()
        return bool(self._outbox) or not self._open

    def receive(self) -> list[ToTrainer]:
        if not self._open:
            raise Hangup
        messages = self._outbox.copy()
        self._outbox.clear()
        return messages

    def on_ready(self) -> None:
        pass

    def on_broken(self) -> str:
        return ""

    def fate(self) -> str:
        return "it was closed"

    def original_error(self) -> BaseException | None:
        error, self._error = self._error, None
        return error

    def advice_on_wait(self, *, set_up: bool) -> str:
        return ""

    def interrupt(self) -> None:
        self._open = False

    def close(self) -> None:
        self.interrupt()
        if self._runner and self._runner.pipeline:
            self._store.leave(self._intake.feed)
            self._runner.pipeline.windows.close()
        self._runner = None
        if self._cache:
            self._cache.close()
        self._ring.close()
        self.leases.close()

    def _advance(self) -> None:
        self._intake.advance(self._submit)
        while self._pass_on_answers():
            self._intake.advance(self._submit)

    def _answer(self, feed: int, report: Report) -> None:
        self._answers.append(report)

    def _pass_on_answers(self) -> bool:
        answers, self._answers = self._answers, []
        for report in answers:
            self._intake.from_worker(report, [])
        return bool(answers)

    def _drop_window(self, key: bytes) -> None:
        if self._runner and self._runner.pipeline:
            self._runner.pipeline.windows.drop(key)

    def _ended(self, result: Done | Returned, spilled: list[int]) -> None:
        if self._store.leases:
            self._store.ended(self._intake.feed, result.task)
        self._intake.from_worker(result, spilled)

    def _submit(self, task: Task) -> None:
        if isinstance(task.order, Chore | Items):
            self._store.submit(task)
            return
        self._tasks.append(task)
        if task.parts is not None:
            self._tasks.rotate()

    def _set_up(self) -> None:
        try:
            with self._as_worker(Seeder({})):
                prepared = job_setup.prepare(self._job, unpickled=False)
                job_setup.initialise_executor(prepared.job)
        except (Exception, SystemExit) as error:
            self._error = error
            self._outbox.append(Broken(fault_of(error, "could not be set up:")))
        else:
            self._runner = Runner(prepared, memoryview(bytearray(64)).cast("q"))
            with receiver_handle.lock:
                self._cache = self._runner.use_cache(cache_header.create(3 * machine.memory_share()))
                if self._cache:
                    receiver_handle.private.add(self._cache)
            self._intake.from_worker(Ready(prepared.info), [])

    def _run(self, runner: Runner, task: Task) -> None:
        if runner.seeder.outdated:  # by the trainer's own imports, whose seeds must be kept
            runner.renew_seeder()
        windows = runner.pipeline and runner.pipeline.windows
        for key, fd in self._store.descriptors(task):
            if windows and not windows.has(key):
                windows.hold(key, os.dup(fd))
        try:
            with self._as_worker(runner.seeder):
                done, spilled = runner.run(task, self._ring)
        except UsedUp:
            summary = "is in an iterator, which lasts one epoch with workers=0: pass a generator function"
            done, spilled = Done(task.id, fault=Fault(summary)), []
        if isinstance(runner.error, KeyboardInterrupt):
            raise runner.error  # the task stays, for the next call
        self._error = runner.error or self._error
        self._tasks.popleft()
        for kept, made in windows.take_made() if windows else ():
            self._store.keep(task, kept, made)
        self._ended(done, spilled)

    @contextlib.contextmanager
    def _as_worker(self, seeder: Seeder) -> Iterator[None]:
        with _running, seeder.preserved():
            before = {name: os.environ.get(name) for name in self._job.env}
            os.environ.update(self._job.env)
            try:
                yield
            finally:
                for name, value in before.items():
                    if value is None:
                        os.environ.pop(name, None)
                    else:
                        os.environ[name] = value


def _after_fork() -> None:
    global _running
    _running = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
