"""Says what a slow set-up is doing, for the trainer's terminal and log."""

import contextlib
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from stoker_protocol.channel import Hangup
from stoker_protocol.faults import clipped
from stoker_protocol.messages import SET_UP_IS, Notice
from stoker_protocol.origins import is_users

_FIRST_SECONDS = 0.5
# A job keeps its notices for later loaders, so they thin out: about 100 in an hour.
_SLOWING = 1.06


@contextlib.contextmanager
def running(send: Callable[[Notice], None]) -> Iterator[None]:
    """Its thread has ended on exit, so that a fork is safe."""
    done, watched = threading.Event(), threading.get_ident()

    def comment() -> None:
        pause = _FIRST_SECONDS
        with contextlib.suppress(Hangup):
            while not done.wait(pause):
                if doing := _doing(sys._current_frames()[watched]):
                    send(Notice(logging.DEBUG, clipped(SET_UP_IS + doing, 200)))
                pause *= _SLOWING

    thread = threading.Thread(target=comment, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _doing(innermost: FrameType) -> str | None:
    """The innermost line of the user's own, and the library that it is importing, if any."""
    importing = ""
    for frame, line in traceback.walk_stack(innermost):
        module, code = frame.f_globals.get("__name__"), frame.f_code
        if module == "stoker_worker.template":
            break  # beyond it lie the trainer's frames
        if isinstance(module, str) and is_users(module):
            where = f"in {code.co_name} ({os.path.basename(code.co_filename)}:{line})"
            return f"{importing} {where}".lstrip()
        if code.co_name == "<module>":
            importing = f"importing {module}"
    return importing or None
