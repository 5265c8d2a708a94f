"""Runs one feed's tasks on this machine, through the worker's server that the receiver hosts."""

from collections.abc import Callable

from stoker.receiver.intake import Intake
from stoker.receiver.messages import Waiting
from stoker_protocol.messages.tasks import Report, Task
from stoker_worker.server.core import Server


class EmbeddedWorker:
    home = "this machine"  # frozen: the homes of cached samples are hashed from it
    transferring = False

    def __init__(self, server: Server, intake: Intake, job: int, ring_fd: int) -> None:
        self._server = server
        self._intake = intake
        self._job = job
        self._ring_fd = ring_fd

    def __str__(self) -> str:
        return "this machine"

    def open(self, report: Callable[[Report, list[int]], None]) -> None:
        feed, settings = self._intake.feed, self._intake.settings
        self._server.open_feed(
            feed,
            self._job,
            self._ring_fd,
            settings.workers,
            settings.sample_timeout,
            report,
            priority=settings.priority,
        )

    def advance(self) -> None:
        self._intake.advance(self._server.submit)

    def submit(self, task: Task) -> None:
        self._server.submit(task)

    def cancel(self) -> None:
        self._server.cancel(self._intake.feed)

    def waiting(self) -> Waiting:
        task, row, seconds = self._server.oldest_running(self._intake.feed) or (None, 0, 0.0)
        return Waiting(task.order, task.row_at(row), seconds) if task else Waiting()

    def close(self) -> None:
        self._server.close_feed(self._intake.feed)
