"""Makes a span of each import, where `python -X importtime` takes its readings."""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from stoker_worker.profiling.events import Work
from stoker_worker.profiling.recorder import Recorder


@contextlib.contextmanager
def timed(recorder: Recorder) -> Iterator[None]:
    machinery: Any = importlib._bootstrap
    original, thread = machinery._find_and_load, threading.get_ident()

    def find_and_load(name: str, *rest: Any) -> Any:
        if name in sys.modules or threading.get_ident() != thread or os.getpid() != recorder.pid:
            return original(name, *rest)
        with recorder.span(Work.IMPORT, name):
            return original(name, *rest)

    machinery._find_and_load = find_and_load
    try:
        yield
    finally:
        machinery._find_and_load = original
