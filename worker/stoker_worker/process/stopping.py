"""Ends an executor in good order. SIGKILL would leave a lock held that the trainer shares, or a Queue unsent.

It first gets time to finish its sample. Then an exception leaves the sample, through its `with` and `finally`
blocks. Only one that is stuck in native code is killed.
"""

import signal
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from stoker_protocol.system import signals

asked = False
_keys: Iterator[Any] = iter(())


class Stopped(BaseException):
    pass


def listen() -> None:
    """In a template, so that its executors do from their first moment."""
    signal.signal(signals.FINISH, _finish)
    signal.siginterrupt(signals.FINISH, False)
    signal.signal(signals.UNWIND, _unwind)


def check() -> None:
    if asked:
        raise Stopped


def interruptible(keys: Iterable[Any]) -> Iterator[Any]:
    """It runs dry when a stop is asked for, which spares the loops a check for each sample."""
    global _keys
    _keys = iter(keys)
    if asked:  # as `check` does, without a call for each segment
        raise Stopped
    return _keys


def _finish(*_: object) -> None:
    global asked
    asked = True
    deque(_keys, maxlen=0)


def _unwind(*_: object) -> NoReturn:
    _finish()
    raise Stopped
