"""Where workers are."""

import os
import re
from typing import NamedTuple

from stoker_protocol.arguments import show

_HOST_PORT = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.*-]{1,253})):(\d{1,5})", re.ASCII)
_FORMS = "tcp://host:port[,host:port], dns://name:port or ipc://path"


class Place(NamedTuple):
    """One worker. Without a port, `host` is the path of its socket."""

    host: str
    port: int | None = None

    def __str__(self) -> str:
        if self.port is None:
            return f"ipc://{self.host}"
        return f"tcp://[{self.host}]:{self.port}" if ":" in self.host else f"tcp://{self.host}:{self.port}"


class Address(NamedTuple):
    scheme: str
    places: tuple[Place, ...]


def parse(name: str, text: object, *, listening: bool = False) -> Address:
    """`name` is the argument to blame."""
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string such as {_FORMS}, not {show(text)}")
    scheme, _, rest = text.strip().partition("://")
    if scheme == "ipc" and rest and "\0" not in rest:
        path = os.path.abspath(rest)
        if len(os.fsencode(path)) > 107:
            raise ValueError(f"{name} has a path of over 107 bytes, the most that a socket can have")
        return Address(scheme, (Place(path),))
    if scheme == "k8s":
        raise ValueError(f"{name} cannot be k8s:// in this release: use dns:// with a headless Service")
    matches = [_HOST_PORT.fullmatch(part.strip().removeprefix("tcp://")) for part in rest.split(",")]
    places = tuple(dict.fromkeys(Place(found[1] or found[2], int(found[3])) for found in matches if found))
    ports_fit = all(int(not listening) <= (place.port or 0) <= 65535 for place in places)
    if listening and not (scheme == "tcp" and len(matches) == 1 and places and ports_fit):
        raise ValueError(f"{name} must be tcp://host:port or ipc://path, not {show(text)}")
    if not (all(matches) and ports_fit and (scheme == "tcp" or (scheme == "dns" and len(matches) == 1))):
        raise ValueError(f"{name} must be {_FORMS}, not {show(text)}")
    return Address(scheme, places)
