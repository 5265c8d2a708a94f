"""Undoes what a fork should not inherit: shared file offsets, signal handlers, buffered output."""

import contextlib
import faulthandler
import fcntl
import gc
import os
import signal
import socket
import stat
import sys
import warnings
from collections.abc import Collection, Iterator

from stoker_protocol.system import signals, syscalls
from stoker_worker.process import job_signals, multiprocessing_hooks

# Not those that only said how to find or make the file, such as O_NOFOLLOW and O_TMPFILE.
_REOPEN_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | os.O_DIRECT | os.O_NOATIME
# The trainer's streams. Dropping them would flush, for a second time, what their buffers hold.
_inherited_streams: list[object] = []


def descriptors() -> Iterator[tuple[int, int]]:
    """Each open descriptor, with its file's mode."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # such as the listing's own
            yield int(name), os.fstat(int(name)).st_mode


def read_offsets(held: Collection[int] = ()) -> dict[int, int]:
    """The offset of each regular file that is open for reading only, or that is among those `held`.

    Other files that can be written are logs, whose writers must go on sharing an offset.
    """
    offsets = {}
    for fd, mode in descriptors():
        with contextlib.suppress(OSError):
            access = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
            if stat.S_ISREG(mode) and (access == os.O_RDONLY or (access == os.O_RDWR and fd in held)):
                offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)
    return offsets


def reopen(offsets: dict[int, int]) -> None:
    """Gives each of these descriptors an offset of its own, in place."""
    for fd, offset in offsets.items():
        with contextlib.suppress(OSError):  # another thread closed it just before the fork
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if stat.S_ISREG(os.fstat(fd).st_mode) and flags & os.O_ACCMODE != os.O_WRONLY:
                copy = os.open(f"/proc/self/fd/{fd}", flags & _REOPEN_FLAGS)
                os.lseek(copy, offset, os.SEEK_SET)
                os.dup2(copy, fd, os.get_inheritable(fd))
                os.close(copy)


def leave_trainer(offsets: dict[int, int]) -> None:
    """The first thing that a fork of the trainer does. `offsets` were read just before the fork."""
    _drop_handlers_and_garbage()
    reopen(offsets)
    job_signals.leave_to_trainer(signals.handled())
    # A copy of a listening socket would keep its port bound after the trainer has closed it.
    sockets = [fd for fd, mode in descriptors() if stat.S_ISSOCK(mode)]
    _release([fd for fd in sockets if syscalls.socket_option(fd, socket.SO_ACCEPTCONN)])
    own_output()
    multiprocessing_hooks.after_fork()


def keep_only(kept: Collection[int]) -> None:
    """In place of `leave_trainer`, for a fork that runs none of the user's code and needs only these
    files."""
    sys.settrace(None)
    sys.setprofile(None)
    _drop_handlers_and_garbage()
    _release([fd for fd, _ in descriptors() if fd not in kept])
    own_output()


def _drop_handlers_and_garbage() -> None:
    gc.freeze()  # the trainer's garbage is the trainer's to finalise
    gc.enable()
    signal.set_wakeup_fd(-1)
    for number in signals.NOT_FROM_OUTSIDE:
        if callable(signal.getsignal(number)) or number == signal.SIGCHLD:
            signal.signal(number, signal.SIG_DFL)
    faulthandler.disable()


def own_output() -> None:
    """Line by line, since workers may end by SIGKILL; and through new locks, since a thread may hold the
    old."""
    warnings.filterwarnings("ignore", r".*\bfork\(\)", DeprecationWarning)
    for name, fd in (("stdout", 1), ("stderr", 2)):
        _inherited_streams.append(getattr(sys, name))
        with contextlib.suppress(OSError):
            stream = open(fd, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
            setattr(sys, name, stream)


def _release(fds: list[int]) -> None:
    """Their numbers stay taken, since their old owners may yet close them."""
    with open(os.devnull, "rb") as nothing:
        for fd in fds:
            os.dup2(nothing.fileno(), fd, inheritable=fd < 3)
