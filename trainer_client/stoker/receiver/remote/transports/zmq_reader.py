"""Reads ZeroMQ's data connection: in a thread if there are cores to spare, else on the main thread."""

import contextlib
import functools
import select
import socket
from collections.abc import Callable, Iterator

from stoker.receiver.remote.transports import zmtp
from stoker.receiver.remote.transports.base import HUNG_UP, Problem
from stoker.receiver.remote.transports.data_reader import DataReader
from stoker.receiver.remote.transports.frames import UNANNOUNCED, Arrived, Frames
from stoker.receiver.remote.transports.transfer import Transfer
from stoker_protocol.messages.wire import DATA_WINDOW, Welcome
from stoker_protocol.net import data_threads
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.system.loop import Action, Loop, Post

# Within a frame, sleep until this much has come: each wake-up costs as much as reading some tens of KiB.
_WORTH_WAKING = 256 << 10


class ZmqDataReader(DataReader):
    acknowledge_every = DATA_WINDOW // 4

    def __init__(
        self,
        loop: Loop,
        acknowledge: Callable[[int], None],
        broke: Callable[[Problem], None],
        way: Endpoint | socket.socket,
        welcome: Welcome,
    ) -> None:
        super().__init__(loop, acknowledge, broke)
        self._thread = data_threads.take(loop) if data_threads.wanted() else None
        self._post: Post = self._thread.post if self._thread else _at_once
        self._post_later = self._post_back
        if self._thread is None:
            self._post_back = _at_once
        # The reading thread's:
        self._loop = self._thread.loop if self._thread else loop
        self._connection: socket.socket | None = None
        self._frames: Frames
        self._steps: Iterator[Arrived | int]
        self._wanted = 1  # the bytes that it sleeps for, or UNANNOUNCED while the socket is not watched
        self._post(lambda: self._connect(way, welcome))

    def _read_into(self, transfer: Transfer) -> None:
        def add() -> None:
            if self._connection:
                self._frames.transfers.append(transfer)
                if self._wanted == UNANNOUNCED:
                    self._wait_for(self._connection, 1)

        self._post(add)

    def _stop(self, then: Action) -> None:
        def stop() -> None:
            self._disconnect()
            self._post_back(then)

        if self._thread:
            self._thread.users -= 1
        self._post(stop)

    def _connect(self, way: Endpoint | socket.socket, welcome: Welcome) -> None:
        try:
            connection = self._connection = zmtp.dial(way) if isinstance(way, Endpoint) else way
        except OSError as error:
            self._post_later(functools.partial(self._hung_up, error))
            return
        self._frames = Frames(connection, welcome.ticket, welcome.key)
        self._steps = self._frames.steps()

        def connected(events: int) -> None:
            if events & select.EPOLLOUT:  # others may be left over from the descriptor's last owner
                self._loop.watch(connection.fileno(), self._read)
                self._read(events)

        self._loop.watch(connection.fileno(), connected, write=True)
        self._loop.later(zmtp.KEEP_ALIVE_SECONDS, self._keep_alive)

    def _keep_alive(self) -> None:
        if self._connection:
            if self._frames.admitted:
                with contextlib.suppress(OSError):  # reading reports it
                    self._connection.send(zmtp.EMPTY_MESSAGE, socket.MSG_NOSIGNAL)
            self._loop.later(zmtp.KEEP_ALIVE_SECONDS, self._keep_alive)

    def _read(self, events: int) -> None:
        try:
            step = next(self._steps)
        except OSError as error:
            self._disconnect()
            self._post_back(functools.partial(self._hung_up, error))
        except ValueError as error:
            self._disconnect()
            self._post_back(functools.partial(self._distrust, error))
        else:
            assert self._connection
            self._wait_for(self._connection, 1 if isinstance(step, Arrived) else min(step, _WORTH_WAKING))
            if isinstance(step, Arrived):
                self._count(step.size, last=step.last)

    def _wait_for(self, connection: socket.socket, size: int) -> None:
        before, self._wanted = self._wanted, size
        if size == UNANNOUNCED:
            self._loop.forget(connection.fileno())
        elif size != before:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
            if before == UNANNOUNCED:
                self._loop.watch(connection.fileno(), self._read)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            if self._wanted != UNANNOUNCED:
                self._loop.forget(connection.fileno())
            connection.close()
            # They hold megabytes and views of the ring, and a closed data reader waits long to be collected.
            del self._frames
            self._steps = iter(())

    def _hung_up(self, error: OSError) -> None:
        self.failure = error.strerror or str(error)
        self._fail(HUNG_UP)


def _at_once(action: Action) -> None:
    action()
