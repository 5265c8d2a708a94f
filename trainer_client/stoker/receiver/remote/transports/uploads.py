"""Sends jobs, and samples to be collated, over the control connection, a window at a time."""

import itertools
from collections import deque
from collections.abc import Callable

from stoker_protocol.messages import wire


class Uploads:
    def __init__(self, send: Callable[[wire.ToWorker], None]) -> None:
        self._send = send
        self._ids = itertools.count()
        self._queue: deque[tuple[int, memoryview] | Callable[[], None]] = deque()
        self._sent = self._stored = 0

    def add(self, content: memoryview) -> int:
        upload = next(self._ids)
        self._queue.append(lambda: self._send(wire.Upload(upload, len(content))))
        self._queue.append((upload, content))
        return upload

    def then(self, action: Callable[[], None]) -> None:
        """Once all that was added has been sent."""
        self._queue.append(action)
        self._pump()

    def stored(self, total: int) -> None:
        self._stored = total
        self._pump()

    def _pump(self) -> None:
        queue = self._queue
        while queue and self._sent - self._stored < wire.UPLOAD_WINDOW:
            item = queue.popleft()
            if callable(item):
                item()
                continue
            upload, content = item
            chunk = bytes(content[: wire.CHUNK])
            self._sent += len(chunk)
            self._send(wire.Chunk(upload, chunk))
            if len(content) > wire.CHUNK:
                queue.appendleft((upload, content[wire.CHUNK :]))
