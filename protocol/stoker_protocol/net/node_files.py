"""The files of the workers of `cluster="node"`: for each a socket and a log, in a folder of one user's.

A worker holds a lock on its log from before it starts until it has ended. Only the holder of that lock makes
or removes either file, and the kernel frees the lock of a process that was killed.
"""

import contextlib
import errno
import fcntl
import os
import socket
import stat
import struct
import tempfile
import zlib
from pathlib import Path

from stoker_protocol.errors import ClusterError

NAME_LENGTH = 16
LISTENING = b"\0listening\0"  # the last that a worker tells whoever started it
_LONGEST_FOLDER = 107 - len("/.sock") - NAME_LENGTH


def folder() -> Path:
    """Its name has the host's in it, since machines may share a TMPDIR."""
    name = f"stoker-node-{os.geteuid()}-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"
    path = os.path.abspath(os.path.join(os.environ.get("TMPDIR") or tempfile.gettempdir(), name))
    fits = path.isprintable() and len(os.fsencode(path)) <= _LONGEST_FOLDER
    return Path(path) if fits and os.access(os.path.dirname(path), os.W_OK | os.X_OK) else Path("/tmp", name)


def log_of(socket_path: Path) -> Path:
    return socket_path.with_suffix(".log")


def check(path: Path) -> None:
    """Raises ClusterError if the folder exists, and is not this user's alone."""
    with contextlib.suppress(FileNotFoundError):
        _check(path, path.lstat())


def _check(path: Path, found: os.stat_result) -> None:
    if not stat.S_ISDIR(found.st_mode):
        flaw = "is a link or a file"
    elif found.st_uid != os.geteuid():
        flaw = "belongs to another user"
    elif found.st_mode & 0o077:
        flaw = "is open to other users"
    else:
        return
    raise ClusterError(f"the folder for the node's worker, {path}, {flaw}: remove it, or set another TMPDIR")


def lock(socket_path: Path) -> int | None:
    """A descriptor of the log that holds its lock. None if another process has that, or has just had it."""
    with contextlib.ExitStack() as closing, contextlib.suppress(BlockingIOError):
        with contextlib.suppress(FileExistsError):
            socket_path.parent.mkdir(0o700)
        try:
            parent = os.open(socket_path.parent, os.O_PATH | os.O_NOFOLLOW)
            closing.callback(os.close, parent)
            _check(socket_path.parent, os.fstat(parent))
            flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
            log = os.open(log_of(socket_path).name, flags, 0o600, dir_fd=parent)
        except FileNotFoundError:  # a worker that ended has removed the folder
            return None
        closing.callback(os.close, log)
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if is_in_place(socket_path, log):
            return fcntl.fcntl(log, fcntl.F_DUPFD_CLOEXEC, 3)
    return None


def is_in_place(socket_path: Path, log: int) -> bool:
    """Whether the descriptor is still that of this worker's log."""
    try:
        return os.path.samestat(os.fstat(log), log_of(socket_path).lstat())
    except OSError:
        return False


def remove(socket_path: Path, log: int) -> None:
    """For the holder of the lock. The folder goes with its last file."""
    if is_in_place(socket_path, log):
        with contextlib.suppress(OSError):
            socket_path.unlink(missing_ok=True)
            log_of(socket_path).unlink()
            socket_path.parent.rmdir()


def remove_stale(path: Path) -> None:
    """What killed workers have left in the folder."""
    for socket_path in [log.with_suffix(".sock") for log in path.glob("*.log")]:
        with contextlib.suppress(OSError, ClusterError):
            if (log := lock(socket_path)) is not None:
                remove(socket_path, log)
                os.close(log)


def listener(socket_path: Path) -> int | None:
    """The id of the process that listens there, if any does. 0 if it cannot be told."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
        probe.setblocking(False)
        if error := probe.connect_ex(str(socket_path)):
            return 0 if error == errno.EAGAIN else None
        return int(struct.unpack("iII", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])


def running(path: Path) -> dict[Path, int]:
    """The `listener` of each socket in the folder that has one."""
    check(path)
    with contextlib.suppress(FileNotFoundError):
        return {each: pid for each in sorted(path.glob("*.sock")) if (pid := listener(each)) is not None}
    return {}
