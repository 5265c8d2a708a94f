"""SIGTERM, put off until a profile has taken its jobs off the workers."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Within it, SIGTERM acts as Ctrl-C. After it, it ends the process. Another's handler is left alone."""
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    ):
        yield
        return
    received = False

    def interrupt(*_: object) -> None:
        nonlocal received
        if not received:  # `timeout` signals the process, and then its group
            received = True
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)
