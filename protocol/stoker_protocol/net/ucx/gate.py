"""Keeps strangers from the TCP ports that a UCX worker opens.

UCX authenticates nobody, and lets whoever connects write to the process's memory. So the kernel is told to
drop what comes to those ports: all but the peer's packets while a link is made, and everything after that.
"""

import contextlib
import ctypes
import ipaddress
import os
import select
import socket
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from stoker_protocol.net.ucx.library import UcxError
from stoker_protocol.system.syscalls import libc

T = TypeVar("T")

_SO_ATTACH_FILTER = 26
# Classic BPF:
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_IP_HEADER = (1 << 32) - 0x100000  # SKF_NET_OFF
_SOURCE_AT = {socket.AF_INET: 12, socket.AF_INET6: 8}
_WHOLE_PACKET = (1 << 32) - 1

_opening = threading.Lock()


class Gate(Generic[T]):
    """Stands before the ports that `make` opens. It is shut at first."""

    def __init__(self, make: Callable[[], T]) -> None:
        with _opening:
            before = _listeners()
            self.made: T | None = make()
            self._listeners = {fd: name for fd, name in _listeners().items() if before.get(fd) != name}
            self.admit(())
        waiting = select.poll()
        for fd in self._listeners:
            waiting.register(fd, select.POLLIN)
        ours = set(self._listeners.values())
        if waiting.poll(0) or any(_name(fd) in ours for fd in _descriptors() if fd not in self._listeners):
            self.made = None
            raise UcxError("a stranger connected to its port as it was opened")

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(sorted({name[0].partition("%")[0] for name in self._listeners.values()}))

    def admit(self, hosts: Iterable[str]) -> None:
        """From now on, only these may connect. Connections that are open stay so."""
        addresses = [ipaddress.ip_address(host).packed for host in hosts]
        for fd in self._listeners:
            with _borrowed(fd) as listener:
                size = 4 if listener.family == socket.AF_INET else 16
                code = _program([each for each in addresses if len(each) == size], listener.family)
                memory = ctypes.create_string_buffer(code)
                program = struct.pack("HP", len(code) // 8, ctypes.addressof(memory))
                listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


def _program(sources: list[bytes], family: socket.AddressFamily) -> bytes:
    steps = []
    for source in sources:
        words = struct.unpack(f"!{len(source) // 4}I", source)
        for index, word in enumerate(words):
            steps.append((_LOAD_WORD, 0, 0, _IP_HEADER + _SOURCE_AT[family] + 4 * index))
            steps.append((_JUMP_IF_EQUAL, 0, 2 * (len(words) - index) - 1, word))  # else to the next source
        steps.append((_RETURN, 0, 0, _WHOLE_PACKET))
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, (_RETURN, 0, 0, 0)])


def _descriptors() -> Iterator[int]:
    return map(int, os.listdir("/proc/self/fd"))


def _option(fd: int, option: int) -> int:
    """Zero for what is no socket, or no longer one."""
    value, size = ctypes.c_int(), ctypes.c_uint(4)
    libc.getsockopt(fd, socket.SOL_SOCKET, option, ctypes.byref(value), ctypes.byref(size))
    return value.value


def _listeners() -> dict[int, Any]:
    return {fd: name for fd in _descriptors() if _option(fd, socket.SO_ACCEPTCONN) and (name := _name(fd))}


def _name(fd: int) -> Any:
    """The own address of a TCP socket, else None."""
    if _option(fd, socket.SO_PROTOCOL) == socket.IPPROTO_TCP:
        with contextlib.suppress(OSError), _borrowed(fd) as each:
            return each.getsockname()
    return None


@contextlib.contextmanager
def _borrowed(fd: int) -> Iterator[socket.socket]:
    borrowed = socket.socket(fileno=fd)
    try:
        yield borrowed
    finally:
        borrowed.detach()
