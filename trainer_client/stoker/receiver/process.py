"""The receiver process: every loader's intake and the embedded worker's server, on one event loop."""

import contextlib
import gc
import os
import resource
import signal

from stoker.receiver.intake import Intake
from stoker.receiver.messages import CloseJob, Control, OpenFeed, OpenJob, ToReceiver
from stoker_protocol.loop import Link, Loop
from stoker_protocol.messages import Report
from stoker_worker.server import Server

# How long one batch must hold up all others before the window grows.
_HELD_UP_SECONDS = 0.05


class _Connection:
    """One feed, from its OpenFeed until the trainer hangs up."""

    def __init__(self, loop: Loop, server: Server, opened: OpenFeed, channel_fd: int, ring_fd: int) -> None:
        self._loop = loop
        self._server = server
        self._ring_fd = ring_fd
        self._link: Link[ToReceiver] = Link(loop, channel_fd, ToReceiver, self._from_trainer, self._close)
        self._intake = Intake(opened.settings, ring_fd, server, self._link.send)
        self._watching = False
        settings = opened.settings
        server.open_feed(
            self._intake.feed,
            opened.job,
            ring_fd,
            settings.workers,
            settings.sample_timeout,
            self._from_worker,
        )

    def _from_trainer(self, message: ToReceiver, fds: list[int]) -> None:
        self._intake.from_trainer(message)
        self._loop.soon(self._advance)

    def _from_worker(self, report: Report, fds: list[int]) -> None:
        self._intake.from_worker(report, fds)
        self._loop.soon(self._advance)

    def _advance(self) -> None:
        if self._link.closed:
            return
        self._intake.advance()
        scheduler = self._intake.scheduler
        if scheduler and not self._watching and (number := scheduler.held_up_by()) is not None:
            self._watching = True
            self._loop.later(_HELD_UP_SECONDS, lambda: self._widen_if_held_up_by(number))

    def _widen_if_held_up_by(self, number: int) -> None:
        self._watching = False
        scheduler = self._intake.scheduler
        if scheduler and scheduler.held_up_by() == number and not scheduler.forecast.widen():
            return
        self._advance()

    def _close(self) -> None:
        self._server.close_feed(self._intake.feed)
        os.close(self._ring_fd)


def main(channel_fd: int, trainer: int, memory_budget: int) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the trainer to deal with
    with contextlib.suppress(OSError, ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    loop = Loop()
    server = Server(loop, memory_budget)

    def obey(message: Control, fds: list[int]) -> None:
        match message:
            case OpenJob():
                server.open_job(message.job, fds[0], fresh=message.fresh)
            case CloseJob():
                server.close_job(message.job)
            case OpenFeed():
                _Connection(loop, server, message, *fds)

    control: Link[Control] = Link(loop, channel_fd, Control, obey, server.close)
    # A fork of the trainer may keep the channel open after the trainer has died. Its pidfd does not lie.
    with contextlib.suppress(OSError, AttributeError):
        loop.watch(os.pidfd_open(trainer), lambda _: os._exit(0))
    if os.getppid() == trainer:
        gc.freeze()
        loop.run(until=lambda: control.closed and server.empty)
    os._exit(0)  # the lifelines do the rest
