"""One line on the terminal that is drawn over, and gone at the end."""

import contextlib
import os
import sys

from stoker_protocol.printable import printable
from stoker_protocol.system import launchers


class StatusLine:
    """Does nothing unless standard error is a terminal, and this is the first rank of its machine."""

    def __init__(self) -> None:
        self.enabled = False
        self._shown = False
        with contextlib.suppress(AttributeError, ValueError):
            self.enabled = sys.stderr.isatty() and launchers.placement().local_rank == 0

    def show(self, text: str) -> None:
        self._shown = True
        with contextlib.suppress(OSError, ValueError):
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 100
            print(f"\r{printable(text)[: width - 1]}\x1b[K", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._shown:
            self.show("")
            self._shown = False
