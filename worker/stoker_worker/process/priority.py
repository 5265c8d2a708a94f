"""Has executors give way to the trainer, whose Python is what keeps the GPU busy."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

_VARIABLE = "STOKER_NICE"  # `stoker worker` reads it too, where the default is 0
_BESIDE_A_TRAINER = "5"
_SESSION = Path("/proc/self/autogroup")


def defaults(env: Mapping[str, str]) -> dict[str, str]:
    """What to add to `env` for embedded workers."""
    return {} if _VARIABLE in env else {_VARIABLE: _BESIDE_A_TRAINER}


def give_way() -> int:
    """For an executor, whose session is its job's own. Returns what `lower_session` does."""
    value = os.environ.get(_VARIABLE) or "0"
    if not value.isdecimal() or int(value) > 19:
        raise ValueError(f"{_VARIABLE} must be a number from 0 to 19, not {value!r}")
    with contextlib.suppress(OSError):
        os.nice(int(value))
    return lower_session(int(value))


def lower_session(niceness: int) -> int:
    """Where Linux shares the CPU by session, only this counts. Returns `niceness` if it is to be tried again,
    and else 0: users other than root get one such change in 0.1 s, on the whole machine."""
    try:
        if niceness and not _SESSION.read_text().endswith(f" {niceness}\n"):
            _SESSION.write_text(str(niceness))
    except OSError as error:
        return niceness if isinstance(error, BlockingIOError) else 0
    return 0
