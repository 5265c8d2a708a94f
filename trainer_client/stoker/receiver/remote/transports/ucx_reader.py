"""Has UCX write frames straight into the ring.

A receive cannot be taken back. So few are posted at a time, each is counted on its transfer until it has
succeeded, and what is left of a revoked transfer goes to a sink.
"""

import functools
from collections import deque
from collections.abc import Callable

from stoker.receiver.remote.transports.base import Problem
from stoker.receiver.remote.transports.data_reader import DataReader
from stoker.receiver.remote.transports.transfer import Transfer
from stoker_protocol.messages.wire import DATA_WINDOW, UCX_FRAME
from stoker_protocol.net.ucx.link import UcxLink
from stoker_protocol.ring import memfd
from stoker_protocol.system.loop import Action, Loop

_POSTED = DATA_WINDOW // UCX_FRAME


class UcxDataReader(DataReader):
    def __init__(
        self, loop: Loop, acknowledge: Callable[[int], None], broke: Callable[[Problem], None]
    ) -> None:
        super().__init__(loop, acknowledge, broke)
        self.link = UcxLink(loop, self._link_failed)
        # The thread's:
        self._transfers: deque[Transfer] = deque()
        self._posted = 0

    @functools.cached_property
    def _sink(self) -> memoryview:
        return memfd.map_blank(UCX_FRAME)

    def _read_into(self, transfer: Transfer) -> None:
        def add() -> None:
            self._transfers.append(transfer)
            self._post_receives()

        self.link.in_thread(add)

    def _stop(self, then: Action) -> None:
        self.link.close(then)

    def _end_all(self) -> None:
        self._transfers.clear()
        super()._end_all()

    def _link_failed(self, reason: str) -> None:
        self.failure = reason
        self._fail(Problem(f"hung up, or its link broke (UCX: {reason})"))

    def _post_receives(self) -> None:
        while self._transfers and self._posted < _POSTED:
            transfer = self._transfers[0]
            with transfer.lock:
                place = transfer.next_place(UCX_FRAME)
                transfer.writing += not isinstance(place, int)
            if last := not transfer.stretches:
                self._transfers.popleft()
            self._posted += 1
            view, writer = (self._sink[:place], None) if isinstance(place, int) else (place, transfer)
            self.link.receive(view, functools.partial(self._received, writer, len(view), last))

    def _received(self, writer: Transfer | None, size: int, last: bool) -> None:
        if writer:
            with writer.lock:
                writer.writing -= 1
        self._posted -= 1
        self._count(size, last=last)
        self._post_receives()
