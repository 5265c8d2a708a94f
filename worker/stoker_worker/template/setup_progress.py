"""Says what a slow set-up is doing, for the trainer's terminal and log."""

import contextlib
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType

from stoker_protocol.faults import clipped
from stoker_protocol.inspection.origins import is_users
from stoker_protocol.messages.tasks import Notice
from stoker_protocol.system.channel import Hangup

_FIRST_SECONDS = 0.5
# A job keeps its notices for later loaders, so they thin out: about 100 in an hour.
_SLOWING = 1.06


@contextlib.contextmanager
def running(send: Callable[[Notice], None], caller: CodeType) -> Iterator[None]:
    """`caller` is the function that runs set-up. The thread has ended on exit, so that a fork is safe."""
    done, watched = threading.Event(), threading.get_ident()

    def comment() -> None:
        pause = _FIRST_SECONDS
        with contextlib.suppress(Hangup):
            while not done.wait(pause):
                if doing := _doing(sys._current_frames()[watched], caller):
                    # A trainer of release 0.1 knows the step by these first words.
                    send(Notice(logging.DEBUG, clipped(f"set-up is {doing}", 200), set_up_step=True))
                pause *= _SLOWING

    thread = threading.Thread(target=comment, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _doing(innermost: FrameType, caller: CodeType) -> str | None:
    """The innermost line of the user's own, and the library that it is importing, if any."""
    importing = ""
    for frame, line in traceback.walk_stack(innermost):
        module, code = frame.f_globals.get("__name__"), frame.f_code
        if code is caller:
            break  # beyond it lie the trainer's frames
        if isinstance(module, str) and is_users(module):
            where = f"in {code.co_name} ({os.path.basename(code.co_filename)}:{line})"
            return f"{importing} {where}".lstrip()
        if code.co_name == "<module>":
            importing = f"importing {module}"
    return importing or None
