"""A worker's data connection, whatever the transport. The control connection says what comes, in order."""

import abc
import math
import time
from collections import deque
from collections.abc import Callable

from stoker.receiver.remote.transports.base import Problem
from stoker.receiver.remote.transports.transfer import Transfer
from stoker_protocol.system.loop import Action, Loop, Post

_FADING = 0.8


class DataReader(abc.ABC):
    """`acknowledge` gets the bytes read so far. After `close`, only transfers are called, to end them."""

    acknowledge_every: float = math.inf  # bytes, beside the end of each transfer

    def __init__(
        self, loop: Loop, acknowledge: Callable[[int], None], broke: Callable[[Problem], None]
    ) -> None:
        self.progress_at = 0.0  # of the transfers that are under way
        self.frame_seconds = 0.0  # what a frame has lately taken at most
        self.failure = ""  # why it broke, in the transport's words
        self._post_back: Post = loop.door()
        self._acknowledge = acknowledge
        self._broke = broke
        self._closed = False
        self._expected: deque[Transfer] = deque()
        self._total = self._acknowledged = 0  # the reading thread's

    @property
    def expecting(self) -> bool:
        return bool(self._expected)

    def expect(self, transfer: Transfer) -> None:
        if not self._expected:
            self.progress_at = time.monotonic()
        self._expected.append(transfer)
        if transfer.stretches:
            self._read_into(transfer)
        else:
            self._fail(Problem("announced an empty result"))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._stop(self._end_all)

    @abc.abstractmethod
    def _read_into(self, transfer: Transfer) -> None:
        """After those that came before it."""

    @abc.abstractmethod
    def _stop(self, then: Action) -> None:
        """Calls `then` on the main thread, once this process writes no more."""

    def _count(self, size: int, *, last: bool) -> None:
        """In the reading thread. `last` if these bytes end a transfer."""
        now = time.monotonic()
        self.progress_at, self.frame_seconds = now, max(now - self.progress_at, _FADING * self.frame_seconds)
        total = self._total = self._total + size
        if last or total - self._acknowledged >= self.acknowledge_every:
            self._acknowledged = total
            self._post_back(lambda: self._got(total, last))

    def _got(self, total: int, last: bool) -> None:
        if self._closed:
            return
        self._acknowledge(total)
        if last:
            try:
                self._expected.popleft().ended(True)
            except ValueError as error:
                self._distrust(error)

    def _distrust(self, error: ValueError) -> None:
        self._fail(Problem(f"has a data connection that cannot be trusted: {error}"))

    def _fail(self, problem: Problem) -> None:
        if not self._closed:
            self._broke(problem)

    def _end_all(self) -> None:
        while self._expected:
            self._expected.popleft().ended(False)
