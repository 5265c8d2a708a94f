"""`dns://`: a worker at each address of a name."""

import socket
import threading

from stoker.receiver.remote.discovery.base import Finding
from stoker.receiver.remote.transports.base import Problem
from stoker_protocol.net.addresses import Endpoint

_LOOK_UP_SECONDS = 0.5, 2.0  # until the name has resolved, and after


class DnsFinder:
    def __init__(self, name: Endpoint) -> None:
        self._name = name
        self._pause = 0.0
        self._closed = threading.Event()

    def next(self) -> Finding:
        if self._closed.wait(self._pause):
            return Finding(None)
        host, port = self._name
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            self._pause = self._pause or _LOOK_UP_SECONDS[0]
            text = f"the name {host} does not resolve ({error}): is it misspelt, or no worker ready?"
            return Finding(None, Problem(text))
        self._pause = _LOOK_UP_SECONDS[1]
        # A worker with both kinds of address would count twice.
        family = min(entry[0] for entry in found)
        return Finding(sorted({Endpoint(str(entry[4][0]), port) for entry in found if entry[0] == family}))

    def close(self) -> None:
        self._closed.set()
