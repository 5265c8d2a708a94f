"""Tries a read of a stream again after an error that may pass."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from stoker_protocol.faults import fault_of
from stoker_protocol.messages.orders import Read
from stoker_protocol.sources import Streams
from stoker_worker.executor.copying import Unfit
from stoker_worker.executor.sampling import Failure
from stoker_worker.process import stopping
from stoker_worker.process.status_page import TICK

FIRST_PAUSE = 0.25  # seconds; each further one is twice as long
_LONGEST_PAUSE = 30.0
_TICK_SECONDS = 0.01

T = TypeVar("T")


def with_retries(
    attempt: Callable[[Read], T], read: Read, source: Any, status: memoryview, log: list[str]
) -> T:
    """`attempt` opens the stream at the read's mark if it is not open, and drops it if it raises."""
    retries = source.retries if isinstance(source, Streams) else 0
    for retry in range(retries):
        try:
            return attempt(read)
        except Exception as raised:
            error = raised.error if isinstance(raised, Failure) else raised
            if not isinstance(error, Exception) or isinstance(error, Unfit):
                raise
            summary = fault_of(error).summary
            del error  # its traceback keeps the stream's files open
        pause = min(FIRST_PAUSE * 2**retry, _LONGEST_PAUSE)
        log.append(
            f"stream {read.stream} {summary}. It was reopened at sample {read.start} after {pause:g} s "
            f"(retry {retry + 1} of {retries})"
        )
        _pause(pause, status)
    return attempt(read)


def _pause(seconds: float, status: memoryview) -> None:
    """It neither counts towards `sample_timeout` nor holds up `close()`."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        stopping.check()
        status[TICK] += 1
        time.sleep(_TICK_SECONDS)
