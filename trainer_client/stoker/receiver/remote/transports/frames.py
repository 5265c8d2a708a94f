"""Reads the frames of a ZeroMQ data connection into their places in the ring."""

import socket
from collections import deque
from collections.abc import Generator, Iterator
from typing import NamedTuple

from stoker.receiver.remote.transports import zmtp
from stoker.receiver.remote.transports.transfer import Transfer, size_of
from stoker_protocol.messages.wire import DATA_FRAME
from stoker_protocol.net.encryption import TAG, Cipher

# Shorter stretches, such as a batch's many small columns, are read together and then copied.
_WORTH_A_READ = 32 << 10
# What `steps` yields when a frame has begun, and the control connection has yet to say what it is.
UNANNOUNCED = 0


class Arrived(NamedTuple):
    size: int
    last: bool  # the frame ends the oldest transfer


class Frames:
    def __init__(self, connection: socket.socket, ticket: bytes, key: bytes) -> None:
        self.transfers: deque[Transfer] = deque()
        self.admitted = False
        self._connection = connection
        self._ticket = ticket
        self._cipher = Cipher(key) if key else None
        self._scratch = memoryview(bytearray(DATA_FRAME + TAG if self._cipher else 4 * _WORTH_A_READ))
        self._opened = memoryview(bytearray(DATA_FRAME if self._cipher else 0))

    def steps(self) -> Iterator[Arrived | int]:
        """Yields at each frame's end and, when it cannot go on, how many bytes it waits for.

        Raises OSError when the connection ends, and ValueError for a frame that does not belong.
        """
        try:
            for buffer in zmtp.handshake(self._connection, self._ticket):
                yield from self._fill(buffer)
        except ValueError as error:
            raise ConnectionError(error) from None
        self.admitted = True
        while True:
            size = (yield from self._follow(zmtp.frame_size())) - (TAG if self._cipher else 0)
            if not 0 < size <= DATA_FRAME:
                raise ValueError("a frame of the wrong size")
            while not self.transfers:
                yield UNANNOUNCED
            transfer = self.transfers[0]
            yield from (
                self._sealed(self._cipher, size, transfer) if self._cipher else self._plain(size, transfer)
            )
            if not transfer.stretches:
                self.transfers.popleft()
            yield Arrived(size, not transfer.stretches)

    def _plain(self, size: int, transfer: Transfer) -> Iterator[int]:
        while size:
            _check_room(transfer)
            with transfer.lock:
                place = transfer.stretches[0]
                if isinstance(place, int) or transfer.revoked or len(place) < min(size, _WORTH_A_READ):
                    count = self._read(self._scratch[:size])
                    copy_into(self._scratch[:count], transfer)
                elif count := self._read(place[:size]):
                    transfer.next_place(count)
            size -= count
            if not count:
                yield size

    def _sealed(self, cipher: Cipher, size: int, transfer: Transfer) -> Iterator[int]:
        frame = self._scratch[: size + TAG]
        yield from self._fill(frame)
        with transfer.lock:
            if size_of(transfer.stretches[0]) >= size:
                place = transfer.next_place(size)
                cipher.open_into(frame, self._opened[:size] if isinstance(place, int) else place)
            else:
                cipher.open_into(frame, self._opened[:size])
                copy_into(self._opened[:size], transfer)

    def _follow(self, reading: zmtp.Reading) -> Generator[int, None, int]:
        try:
            while True:
                yield from self._fill(next(reading))
        except StopIteration as stop:
            return int(stop.value)

    def _fill(self, buffer: memoryview) -> Iterator[int]:
        while buffer := buffer[self._read(buffer) :]:
            yield len(buffer)

    def _read(self, buffer: memoryview) -> int:
        try:
            count = self._connection.recv_into(buffer)
        except BlockingIOError:
            return 0
        if not count:
            raise ConnectionError("the worker has closed it")
        return count


def _check_room(transfer: Transfer) -> None:
    if not transfer.stretches:
        raise ValueError("more bytes than were announced")


def copy_into(data: memoryview, transfer: Transfer) -> None:
    while data:
        _check_room(transfer)
        place = transfer.next_place(len(data))
        if not isinstance(place, int):
            place[:] = data[: len(place)]
        data = data[size_of(place) :]
