"""Has executors give way to the trainer, whose Python is what keeps the GPU busy."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

_VARIABLE = "STOKER_NICE"
_BESIDE_A_TRAINER = "5"


def defaults(env: Mapping[str, str]) -> dict[str, str]:
    """What to add to `env` for embedded workers."""
    return {} if _VARIABLE in env else {_VARIABLE: _BESIDE_A_TRAINER}


def give_way() -> None:
    """For an executor, whose session is its job's own."""
    value = os.environ.get(_VARIABLE) or "0"
    if not value.isdecimal() or int(value) > 19:
        raise ValueError(f"{_VARIABLE} must be a number from 0 to 19, not {value!r}")
    if int(value):
        with contextlib.suppress(OSError):
            os.nice(int(value))
        with contextlib.suppress(OSError):  # where Linux shares the CPU by session, only this counts
            Path("/proc/self/autogroup").write_text(str(int(value)))
