"""One session's side of the data connection: sends slots as they are, against acknowledgements."""

import math
from collections import deque
from collections.abc import Callable

from stoker_protocol.messages.wire import DATA_FRAME, DATA_WINDOW, UCX_FRAME
from stoker_protocol.net.encryption import Cipher


class DataSender:
    """Over `ucx`, a frame goes straight from a mapping of its slot to its place in the trainer's ring."""

    def __init__(
        self, send_frame: Callable[[bytes | memoryview], None], key: bytes, *, ucx: bool = False
    ) -> None:
        self.ucx = ucx
        self._frame = UCX_FRAME if ucx else DATA_FRAME
        self._window = math.inf if ucx else DATA_WINDOW  # UCX holds a frame back until it has a place
        self._send_frame = send_frame
        self._cipher = Cipher(key) if key else None
        self._views: deque[memoryview] = deque()
        self._releases: deque[tuple[int, Callable[[], None]]] = deque()
        self._queued = self._sent = self._acknowledged = 0

    @property
    def empty(self) -> bool:
        return not self._releases

    def send(self, views: list[memoryview], release: Callable[[], None]) -> None:
        """The views are read without a copy, so they must not change until `release` is called."""
        self._views.extend(views)
        self._queued += sum(map(len, views))
        self._releases.append((self._queued, release))
        self._pump()

    def acknowledged(self, total: int) -> None:
        if not self._acknowledged <= total <= self._sent:
            raise ValueError("an acknowledgement of bytes that were not sent")
        self._acknowledged = total
        self._pump()
        while self._releases and self._releases[0][0] <= total:
            self._releases.popleft()[1]()

    def _pump(self) -> None:
        views = self._views
        while views and self._sent - self._acknowledged < self._window:
            frame = views.popleft()
            if len(frame) > self._frame:
                views.appendleft(frame[self._frame :])
                frame = frame[: self._frame]
            self._sent += len(frame)
            self._send_frame(self._cipher.seal(frame) if self._cipher else frame)
