"""Connections that a fork inherits. Executors that read from one would get each other's answers."""

import contextlib
import gc
import socket
import stat
import sys
from typing import Any

from stoker_protocol.system import syscalls
from stoker_worker.process import multiprocessing_hooks, task_warnings
from stoker_worker.process.after_fork import descriptors

_READS = ("recv", "recv_into", "recvmsg", "recvmsg_into")
_POOLS = ("httpcore", "httpcore2")  # those of httpx; all other clients build on http.client


def streams() -> set[int]:
    """The descriptors of this process's stream sockets, but for standard streams and Managers'."""
    found = {
        fd
        for fd, mode in descriptors()
        if fd > 2 and stat.S_ISSOCK(mode) and syscalls.socket_option(fd, socket.SO_TYPE) == socket.SOCK_STREAM
    }
    return found - multiprocessing_hooks.connections_to_managers()


def leave_inherited() -> None:
    """Closes this process's end of idle HTTP connections, so that their clients dial again.

    Any other socket goes on working, and warns when a sample reads from it.
    """
    inherited = streams()
    sockets = (
        [each for each in _instances([socket.socket]) if each.fileno() in inherited] if inherited else []
    )
    if sockets:
        drop_idle_http()
    for each in sockets:
        with contextlib.suppress(TypeError):
            each.__class__ = _warning_on_read(type(each))


def drop_idle_http() -> None:
    """Nothing is sent, so the other process's end stays as it is."""
    client = sys.modules.get("http.client")
    pools = [sys.modules[name] for name in _POOLS if name in sys.modules]
    kinds = [kind for pool in pools for kind in (pool.HTTP11Connection, pool.HTTP2Connection)]
    for connection in _instances(kinds + ([client.HTTPConnection] if client else [])):
        with contextlib.suppress(Exception):  # a subclass may be half made
            if type(connection).__module__.partition(".")[0] in _POOLS:
                idle = connection.is_idle()
            else:
                response = connection._HTTPConnection__response
                idle = connection._HTTPConnection__state == "Idle" and (not response or response.isclosed())
            if idle:
                connection.close()


def _instances(kinds: list[type]) -> list[Any]:
    """An object refers to its class. Listing all objects would write to each, and so copy every page."""
    family = list(kinds)
    for kind in family:
        family += type.__subclasses__(kind)
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    found = gc.get_referrers(*family) if family else []
    if frozen:
        gc.freeze()
    return [each for each in found if issubclass(type(each), tuple(kinds))]


def _warning_on_read(kind: type) -> type:
    def reading(name: str) -> Any:
        def read(self: socket.socket, *args: Any, **kwargs: Any) -> Any:
            self.__class__ = kind
            task_warnings.warn(
                f"its samples read from a socket{_peer(self)} that the trainer opened. With several "
                "executors, one may get another's answer: connect in worker_init, or once in each process"
            )
            return getattr(self, name)(*args, **kwargs)

        return read

    return type(kind.__name__, (kind,), {"__slots__": (), **{name: reading(name) for name in _READS}})


def _peer(connection: socket.socket) -> str:
    with contextlib.suppress(OSError):
        if peer := connection.getpeername():
            return f" to {':'.join(map(str, peer[:2])) if isinstance(peer, tuple) else peer}"
    return ""
