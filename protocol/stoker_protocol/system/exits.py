"""How a job's processes are ended, and how one ended, in words."""

import os
import signal

# When a job ends, its executors get so long to finish their samples, and then so long to leave them.
FINISH_SECONDS = 0.7
UNWIND_SECONDS = 0.2
# After so long, whoever waits for a job's processes kills them.
END_SECONDS = FINISH_SECONDS + UNWIND_SECONDS + 0.2


def cause_of_death(code: int) -> str:
    """`code` is negative for a signal."""
    if code >= 0:
        return f"exited with status {code}"
    if -code == signal.SIGKILL:
        return "was killed by SIGKILL, as when memory runs out"
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    return f"was killed by {name} ({signal.strsignal(-code)})"


def cut_lifeline(ends: list[int]) -> None:
    """Empties the list, and so kills the process group that sent it (see `lifetime.tie_to_server`).

    The writing end goes first: the kernel kills only while a reading end is open.
    """
    while ends:
        os.close(ends.pop())
