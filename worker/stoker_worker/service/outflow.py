"""One session's side of the data connection: sends slots as they are, against acknowledgements."""

from collections import deque
from collections.abc import Callable

from stoker_protocol.sealing import Cipher
from stoker_protocol.wire import DATA_FRAME, DATA_WINDOW


class Outflow:
    def __init__(self, send_frame: Callable[[bytes | memoryview], None], key: bytes) -> None:
        self._send_frame = send_frame
        self._cipher = Cipher(key) if key else None
        self._views: deque[memoryview] = deque()
        self._releases: deque[tuple[int, Callable[[], None]]] = deque()
        self._queued = self._sent = self._acknowledged = 0

    @property
    def empty(self) -> bool:
        return not self._releases

    def send(self, views: list[memoryview], release: Callable[[], None]) -> None:
        """ZeroMQ reads the views without a copy, so they must not change until `release` is called."""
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
        while views and self._sent - self._acknowledged < DATA_WINDOW:
            frame = views.popleft()
            if len(frame) > DATA_FRAME:
                views.appendleft(frame[DATA_FRAME:])
                frame = frame[:DATA_FRAME]
            self._sent += len(frame)
            self._send_frame(self._cipher.seal(frame) if self._cipher else frame)
