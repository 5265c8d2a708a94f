"""Passes over the keys that a resumed epoch has had, which may take long."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from stoker.logs import log

_STEP_SECONDS = 0.01
_LOG_SECONDS = 10.0


def skip(keys: Iterator[Any], count: int, name: str) -> None:
    """In steps, since Ctrl-C cannot stop a loop in C over an iterator in C."""
    started = now = time.monotonic()
    log_at, done, step = started + _LOG_SECONDS, 0, 1
    while done < count:
        step, before = min(step, count - done), now
        if not deque(itertools.islice(keys, step - 1, step), maxlen=1):
            return
        done, now = done + step, time.monotonic()
        step *= 2 if now - before < _STEP_SECONDS else 1
        if now >= log_at:
            log_at = now + max(_LOG_SECONDS, (now - started) / 2)
            text = f"has spent {now - started:.0f} s drawing its keys again to resume, and is at {done:,}"
            log(
                logging.WARNING,
                name,
                f"{text} of {count:,}. An indexed source with shuffle=True resumes at once",
            )
