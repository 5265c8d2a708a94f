"""A network namespace with nothing but loopback, made without `ip` or `unshare`.

Run as a script, this enters a new one and then runs the rest of its command line.
"""

import ctypes
import fcntl
import functools
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
MARK = "RACE_NETWORK_NAMESPACE"


@functools.cache
def wrapper() -> list[str]:
    """A command that runs the rest of its command line in a new namespace."""
    from benchmarks.runner import UnavailableError

    command = [sys.executable, "-I", __file__]
    probe = subprocess.run([*command, sys.executable, "-c", ""], capture_output=True, text=True)
    if probe.returncode:
        reason = probe.stderr.strip().rpartition("\n")[2]
        raise UnavailableError(f"it runs only in a network namespace, and none can be made here ({reason})")
    return command


def require() -> None:
    """Raise unless this process is in a namespace that `wrapper` made."""
    if os.environ.get(MARK) != os.readlink("/proc/self/ns/net"):
        raise RuntimeError("this runs only in the network namespace that `python -m benchmarks.race` makes")


def enter() -> None:
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.getuid(), os.getgid()
    if libc.unshare(CLONE_NEWNET):  # that takes root, or else a user namespace
        if libc.unshare(CLONE_NEWUSER | CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        for name, text in ("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1"):
            Path("/proc/self", name).write_text(text)
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.environ[MARK] = os.readlink("/proc/self/ns/net")


if __name__ == "__main__":
    enter()
    os.execv(sys.argv[1], sys.argv[1:])
