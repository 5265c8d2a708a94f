"""How a process ended, in words."""

import signal


def cause_of_death(code: int) -> str:
    """`code` is negative for a signal."""
    if code >= 0:
        return f"exited with status {code}"
    if -code == signal.SIGKILL:
        return "was killed by SIGKILL, as when memory runs out"
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    return f"was killed by {name} ({signal.strsignal(-code)})"
