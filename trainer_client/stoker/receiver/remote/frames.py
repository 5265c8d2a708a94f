"""Copies or decrypts the frames of a ZeroMQ data connection into their places."""

import ctypes

from stoker.receiver.remote.transfer import Transfer, size_of
from stoker_protocol.sealing import TAG, Cipher
from stoker_protocol.wire import DATA_FRAME

_WORTH_RELEASING_THE_GIL = 64 << 10


class Frames:
    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(key) if key else None
        self._scratch = memoryview(bytearray(DATA_FRAME if key else 0))

    def write(self, frame: memoryview, transfer: Transfer) -> int:
        """Returns its bytes. Raises ValueError for a frame that does not belong."""
        size = len(frame) - TAG if self._cipher else len(frame)
        if not 0 < size <= DATA_FRAME:
            raise ValueError("a frame of the wrong size")
        if self._cipher:
            if size_of(transfer.stretches[0]) >= size:
                place = transfer.next_place(size)
                self._cipher.open_into(frame, self._scratch[:size] if isinstance(place, int) else place)
                return size
            self._cipher.open_into(frame, self._scratch[:size])
            frame = self._scratch[:size]
        while len(frame):
            if not transfer.stretches:
                raise ValueError("more bytes than were announced")
            place = transfer.next_place(len(frame))
            if not isinstance(place, int):
                _copy(place, frame[: len(place)])
            frame = frame[size_of(place) :]
        return size


def _copy(place: memoryview, source: memoryview) -> None:
    if len(place) >= _WORTH_RELEASING_THE_GIL and not source.readonly:
        start = ctypes.c_char.from_buffer
        ctypes.memmove(ctypes.byref(start(place)), ctypes.byref(start(source)), len(place))
    else:
        place[:] = source
