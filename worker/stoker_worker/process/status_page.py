"""What a process is doing, kept in shared memory so that it outlives a crash."""

import faulthandler
import os
from typing import NoReturn

from stoker_protocol.messages.tasks import IDLE
from stoker_protocol.ring import memfd
from stoker_protocol.system import signals
from stoker_worker.process import job_signals

# Words of a status page. TICK changes when a call ends that does not change ROW.
ROW, TASK, TICK, PID = range(4)
NO_TASK = -1

_SIZE = 64 << 10
_STACK = 64  # the offset of the stack dump


def create() -> int:
    return memfd.create("status", _SIZE)


class StatusPage:
    """A view of the status page in `fd`, which stays the caller's."""

    def __init__(self, fd: int) -> None:
        self._memory = memfd.map_file(fd, _SIZE)
        self.words = self._memory[:_STACK].cast("q")

    def clear(self) -> None:
        self.words[ROW] = IDLE
        self.words[TASK] = NO_TASK

    def stack(self) -> str:
        """Where the process was when it died, if it had time to say."""
        lines = bytes(self._memory[_STACK:]).rstrip(b"\0").decode(errors="replace").splitlines()
        # A fork carries the trainer's frames below Stoker's, and neither are news.
        kept = []
        below = False
        for line in lines:
            if not line.startswith("  File "):
                below = False
            elif "stoker_worker" in line:
                below = below or __file__ not in line
                continue
            if not below and not line.startswith("Extension modules"):
                kept.append(line)
        return "\n".join(kept).strip()


def dump_stack_on_death(fd: int) -> None:
    """Takes over `fd`. Covers fatal signals, signals.DUMP and `os._exit`."""
    os.lseek(fd, _STACK, os.SEEK_SET)
    faulthandler.enable(fd)
    job_signals.widen_signal_stack()
    faulthandler.unregister(signals.DUMP)
    faulthandler.register(signals.DUMP, fd, chain=True)
    owner, exit_now = os.getpid(), os._exit

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == owner:
            faulthandler.dump_traceback(fd)
        exit_now(status)

    os._exit = exit_with_stack
