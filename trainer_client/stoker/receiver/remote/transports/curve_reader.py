"""Reads a data connection that goes to the worker's listen port, for want of a way to its data port.

libzmq decrypts each frame, and it is then copied into the ring, so this is slower.
"""

from collections import deque
from collections.abc import Callable

from stoker.receiver.remote.transports import zmtp
from stoker.receiver.remote.transports.base import HUNG_UP, Problem
from stoker.receiver.remote.transports.curve_link import CurveLink
from stoker.receiver.remote.transports.data_reader import DataReader
from stoker.receiver.remote.transports.frames import copy_into
from stoker.receiver.remote.transports.transfer import Transfer
from stoker_protocol.messages.wire import DATA_FRAME, DATA_WINDOW, Welcome
from stoker_protocol.net.encryption import TAG, Cipher
from stoker_protocol.net.tickets import DATA_LINK
from stoker_protocol.system.loop import Action, Loop


class CurveDataReader(DataReader):
    acknowledge_every = DATA_WINDOW // 4

    def __init__(
        self,
        loop: Loop,
        acknowledge: Callable[[int], None],
        broke: Callable[[Problem], None],
        address: Callable[[], str | Problem],
        tokens: tuple[str, ...],
        welcome: Welcome,
    ) -> None:
        super().__init__(loop, acknowledge, broke)
        self._loop = loop
        self._cipher = Cipher(welcome.key) if welcome.key else None
        self._frames: deque[bytes] = deque()  # that await their announcement; the worker's window bounds them
        self._transfers: deque[Transfer] = deque()
        self._link = CurveLink(
            loop,
            address,
            tokens,
            DATA_FRAME + TAG,
            lambda: self._say(welcome.ticket),
            self._received,
            lambda problem: self._hung_up(f"it {problem.text}"),
        )
        loop.soon(self._link.dial)

    def _read_into(self, transfer: Transfer) -> None:
        self._transfers.append(transfer)
        self._loop.soon(self._place)

    def _stop(self, then: Action) -> None:
        self._link.close()
        self._frames.clear()
        self._transfers.clear()
        then()

    def _say(self, ticket: bytes = b"") -> None:
        if not self._closed:
            self._link.send(DATA_LINK + ticket)
            self._loop.later(zmtp.KEEP_ALIVE_SECONDS, self._say)

    def _received(self, frame: bytes) -> None:
        if frame:
            self._frames.append(frame)
            self._place()
        else:
            self._hung_up("the ticket was refused")

    def _place(self) -> None:
        while self._frames and self._transfers:
            transfer = self._transfers[0]
            try:
                content = self._opened(memoryview(self._frames.popleft()))
                with transfer.lock:
                    copy_into(content, transfer)
            except ValueError as error:
                self._distrust(error)
                return
            if not transfer.stretches:
                self._transfers.popleft()
            self._count(len(content), last=not transfer.stretches)

    def _opened(self, frame: memoryview) -> memoryview:
        if self._cipher is None:
            return frame
        if len(frame) <= TAG:
            raise ValueError("a frame of the wrong size")
        content = memoryview(bytearray(len(frame) - TAG))
        self._cipher.open_into(frame, content)
        return content

    def _hung_up(self, reason: str) -> None:
        self.failure = reason
        self._fail(HUNG_UP)
