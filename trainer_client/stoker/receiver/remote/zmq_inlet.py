"""Reads ZeroMQ's data connection: in a lane if there are cores to spare, else on the main thread."""

import functools
from collections import deque
from collections.abc import Callable

import zmq

from stoker.receiver.remote.frames import Frames
from stoker.receiver.remote.inlet import Inlet
from stoker.receiver.remote.line import Problem
from stoker.receiver.remote.transfer import Transfer
from stoker_protocol import lanes, sockets
from stoker_protocol.addresses import Place
from stoker_protocol.loop import Action, Loop, Post
from stoker_protocol.sockets import NOBLOCK, Reader
from stoker_protocol.wire import DATA_WINDOW, Welcome


class ZmqInlet(Inlet):
    """Takes over `socket`, and connects it to `place`."""

    acknowledge_every = DATA_WINDOW // 4

    def __init__(
        self,
        loop: Loop,
        acknowledge: Callable[[int], None],
        broke: Callable[[Problem], None],
        socket: sockets.Socket,
        place: Place,
        welcome: Welcome,
    ) -> None:
        super().__init__(loop, acknowledge, broke)
        self._lane = lanes.take(loop) if lanes.wanted() else None
        self._post: Post = self._lane.post if self._lane else _at_once
        if self._lane is None:
            self._post_back = _at_once
        # The reading thread's:
        self._frames = Frames(welcome.key)
        self._transfers: deque[Transfer] = deque()
        self._reader: Reader
        self._post(lambda: self._connect(self._lane.loop if self._lane else loop, socket, place, welcome))

    def _read_into(self, transfer: Transfer) -> None:
        def add() -> None:
            self._transfers.append(transfer)
            self._reader.check()

        self._post(add)

    def _stop(self, then: Action) -> None:
        def stop() -> None:
            self._reader.close()
            self._transfers.clear()
            self._post_back(then)

        if self._lane:
            self._lane.users -= 1
        self._post(stop)

    def _connect(self, loop: Loop, socket: sockets.Socket, place: Place, welcome: Welcome) -> None:
        socket.rcvhwm = 4  # so few frames are still in the cache when they are copied, which saves a tenth
        socket.plain_username, _, socket.plain_password = welcome.ticket.partition(b":")
        self._reader = Reader(loop, socket, self._read)
        hung_up = functools.partial(self._fail, Problem("hung up"))
        self._reader.monitor(sockets.FAILED, lambda _: self._post_back(hung_up))
        socket.connect(str(place))
        socket.send(b"", NOBLOCK)  # tells the worker which connection is this session's

    def _read(self) -> None:
        socket = self._reader.socket
        if not self._transfers:
            socket.getsockopt(zmq.EVENTS)  # quietens the descriptor; the frames wait for their word
            raise zmq.Again
        transfer, frame = self._transfers[0], socket.recv(NOBLOCK, copy=False)
        try:
            with transfer.lock:
                size = self._frames.write(frame.buffer, transfer)
        except ValueError as error:
            self._reader.close()
            self._post_back(functools.partial(self._distrust, error))
            return
        if not transfer.stretches:
            self._transfers.popleft()
        self._count(size, last=not transfer.stretches)


def _at_once(action: Action) -> None:
    action()
