"""One trainer that has got in, whatever the transport."""

import os
import time
from collections.abc import Callable, Sequence

from stoker_protocol.messages import wire
from stoker_protocol.messages.tasks import Returned
from stoker_protocol.system.syscalls import memfd_create
from stoker_worker.service.data_sender import DataSender
from stoker_worker.service.log import log
from stoker_worker.service.remote_feed import RemoteFeed
from stoker_worker.service.result_ring import Budget
from stoker_worker.service.worker_state import WorkerState

SILENCE_SECONDS = 60.0
_MAX_FEEDS = 1024


class Session:
    """`hang_up` ends the transport's side of it."""

    def __init__(
        self,
        worker: WorkerState,
        trainer: str,
        send: Callable[[wire.FromWorker, Sequence[int]], None],
        hang_up: Callable[[], None],
        data_sender: DataSender | None,
    ) -> None:
        self.budget = Budget()
        self.data_sender = data_sender
        self.trainer = trainer[:200]
        self.usage = worker.usage
        self._worker = worker
        self._send = send
        self._hang_up = hang_up
        self._feeds: dict[int, RemoteFeed] = {}
        self._uploads: dict[int, tuple[int, int]] = {}  # a descriptor, and the bytes still to come
        self._stored = 0
        self._heard = time.monotonic()
        worker.sessions.append(self)
        log("trainer_connected", trainer=self.trainer)

    @property
    def feeding(self) -> bool:
        return not all(feed.profiling for feed in self._feeds.values())

    @property
    def idle(self) -> bool:
        return not any(feed.owed for feed in self._feeds.values()) and (
            not self.data_sender or self.data_sender.empty
        )

    def send(self, message: wire.FromWorker, fds: Sequence[int] = ()) -> None:
        self._send(message, fds)

    def receive(self, message: wire.ToWorker, fds: list[int]) -> None:
        """Whatever goes wrong here costs this session, and nobody else."""
        self._heard = time.monotonic()
        try:
            if self in self._worker.sessions:
                self._handle(message, fds)
        except Exception as error:
            self.close(f"it sent {type(message).__name__}, which failed: {error!r}")
        while fds:
            os.close(fds.pop())

    def ping(self) -> None:
        if time.monotonic() - self._heard > SILENCE_SECONDS:
            self.close(f"it has been silent for {SILENCE_SECONDS:.0f} s")
            return
        found = {
            name: self._worker.server.oldest_running(feed.id)
            for name, feed in self._feeds.items()
            if feed.owed
        }
        self.send(
            wire.Ping(tuple((name, each[0].id, each[1], each[2]) for name, each in found.items() if each))
        )

    def drain(self) -> None:
        self.send(wire.Draining())
        for feed in self._feeds.values():
            feed.cancel()

    def close(self, reason: str) -> None:
        if self in self._worker.sessions:
            self._worker.sessions.remove(self)
            log("trainer_left", trainer=self.trainer, reason=reason)
            while self._feeds:
                self._feeds.popitem()[1].close()
            while self._uploads:
                os.close(self._uploads.popitem()[1][0])
            self._hang_up()

    def _handle(self, message: wire.ToWorker, fds: list[int]) -> None:
        worker = self._worker
        match message:
            case wire.Run(task=task) if (
                worker.draining or task.feed not in self._feeds
            ):  # a Close may pass it
                for _, upload in message.uploads:
                    os.close(self._take_upload(upload))
                self.send(wire.About(task.feed, Returned(task.id)))
            case wire.Run():
                self._feeds[message.task.feed].run(message, self._take_upload)
            case wire.Got() if self.data_sender:
                self.data_sender.acknowledged(message.total)
            case wire.Open() if message.feed not in self._feeds and len(self._feeds) < _MAX_FEEDS:
                ring = fds.pop() if fds else None
                self._feeds[message.feed] = RemoteFeed(
                    self, worker.server, worker.jobs, worker.executors, message, ring
                )
            case wire.Upload() if message.id not in self._uploads and len(self._uploads) < _MAX_FEEDS:
                if message.size > worker.memory:
                    raise ValueError(f"{message.size} bytes are more than the worker's memory")
                self._uploads[message.id] = memfd_create("stoker-upload"), message.size
            case wire.Chunk():
                self._store(message)
            case wire.Ship():
                fds += [] if message.upload is None else [self._take_upload(message.upload)]
                if message.feed in self._feeds and message.packages:
                    self._feeds[message.feed].supplied(message.packages, fds[0])
                elif message.feed in self._feeds:
                    self._feeds[message.feed].shipped(fds[0], message.env)
            case wire.Cancel():
                self._feeds[message.feed].cancel()
            case wire.Forget():
                self._feeds[message.feed].forget(message.before)
            case wire.Close():
                self._feeds.pop(message.feed).close()
            case wire.Inquire():
                evicted = message.evict is not None and worker.jobs.evict(message.evict)
                self.send(wire.Status(message.id, worker.jobs.statuses(), evicted, worker.activity()))
            case wire.Ping(echo=float()):
                self.send(wire.Ping(echo=message.echo))
            case wire.Ping(pulse=pulse):
                if pulse and pulse.feed in self._feeds:
                    self._feeds[pulse.feed].account.pulse(pulse)
            case _:
                raise ValueError("it is out of place")

    def _store(self, chunk: wire.Chunk) -> None:
        fd, left = self._uploads[chunk.upload]
        if len(chunk.data) > left:
            raise ValueError("an upload is longer than announced")
        self._uploads[chunk.upload] = fd, left - os.write(fd, chunk.data)
        self._stored += len(chunk.data)
        self.send(wire.Stored(self._stored))

    def _take_upload(self, upload: int) -> int:
        if self._uploads[upload][1]:
            raise ValueError("an upload is shorter than announced")
        return self._uploads.pop(upload)[0]
