"""The C library, and the system calls that `os` has only if Python was built against a recent one.

conda-forge and uv build Python for old systems, so theirs lack these even where the kernel has them.
"""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)

_MFD_CLOEXEC = 1
_SOL_SOCKET = 1
_PR_SET_NAME = 15
_ADDRESS_BYTES = 128
# For a C library that lacks the function too, as glibc before 2.27 does.
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}
_PIDFD_OPEN = 434  # on all of them
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "ppc64le": 261}


def memfd_create(name: str) -> int:
    if hasattr(libc, "memfd_create"):
        return _checked(libc.memfd_create(name.encode(), _MFD_CLOEXEC))
    return _checked(libc.syscall(_MEMFD_CREATE[os.uname().machine], name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    """Raises OSError before Linux 5.3, and under gVisor."""
    return _checked(libc.syscall(_PIDFD_OPEN, pid, 0))


def name_thread(name: str) -> None:
    """For `ps` and `top`. The main thread's name is its process's."""
    libc.prctl(_PR_SET_NAME, name.encode())


def reset_memory_policy() -> None:
    """Undoes `numactl --membind` and its like, where the kernel allows that."""
    if number := _SET_MEMPOLICY.get(os.uname().machine):
        libc.syscall(number, 0, None, ctypes.c_ulong(0))


def eventfd() -> int:
    return _checked(libc.eventfd(0, os.O_CLOEXEC | os.O_NONBLOCK))


def socket_option(fd: int, option: int) -> int:
    """0 if it cannot be had. Wrapping `fd` in a socket object could make it non-blocking, for all who share
    it."""
    value = ctypes.c_int()
    libc.getsockopt(fd, _SOL_SOCKET, option, ctypes.byref(value), ctypes.byref(ctypes.c_uint(4)))
    return value.value


def has_named_peer(fd: int) -> bool:
    """False for one of a pair, whose address is only its family."""
    size = ctypes.c_uint(_ADDRESS_BYTES)
    return (
        not libc.getpeername(fd, ctypes.create_string_buffer(size.value), ctypes.byref(size))
        and size.value > 2
    )


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
