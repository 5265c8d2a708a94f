"""What a job prints, line by line and rate-limited. The pipe is always drained, so no callback waits."""

import os
from collections.abc import Callable

from stoker_protocol.system.loop import Loop
from stoker_worker.service.log import Allowance

LINES_A_SECOND = 20
_MAX_LINE = 2000


class JobOutput:
    def __init__(self, loop: Loop, on_line: Callable[[str], None]) -> None:
        self._loop = loop
        self._on_line = on_line
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._allowance = Allowance(LINES_A_SECOND, burst=2 * LINES_A_SECOND)
        self._partial = b""
        self._counting = False
        loop.watch(self._reader, lambda _: self.read())

    def read(self) -> None:
        try:
            data = os.read(self._reader, 1 << 16)
        except OSError:
            return
        *lines, partial = (self._partial + data).replace(b"\r", b"\n").split(b"\n")
        self._partial = partial[:_MAX_LINE]
        for line in filter(None, lines):
            if self._allowance.take():
                self._on_line(line[:_MAX_LINE].decode(errors="backslashreplace"))
            elif not self._counting:
                self._counting = True
                self._loop.later(1.0, self._count)

    def close(self) -> None:
        self._loop.forget(self._reader)
        os.close(self._reader)
        os.close(self.writer)
        self._reader = -1

    def _count(self) -> None:
        self._counting = False
        self._on_line(f"({self._allowance.refused()} lines were dropped, over {LINES_A_SECOND} a second)")
