"""Where workers are."""

import os
import re
from typing import NamedTuple

from stoker_protocol.arguments import show

POD_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"  # its token and its certificate authority
_HOST_PORT = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.*-]{1,253})):(\d{1,5})", re.ASCII)
_SERVICE = re.compile("/".join(2 * ["([a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?)"]))
_FORMS = 'tcp://host:port[,host:port], dns://name:port, k8s://namespace/service, ipc://path or "node"'
NODE = "node"  # the worker that the trainers of this machine start and share


class Endpoint(NamedTuple):
    """One worker. Without a port, `host` is the path of its socket."""

    host: str
    port: int | None = None

    def __str__(self) -> str:
        if self.port is None:
            return f"ipc://{self.host}"
        return f"tcp://[{self.host}]:{self.port}" if ":" in self.host else f"tcp://{self.host}:{self.port}"


class Service(NamedTuple):
    """A Kubernetes Service. An empty `kubeconfig` stands for this pod's service account."""

    namespace: str
    name: str
    kubeconfig: str = ""
    tunnel: str = "never"  # or "auto" or "always": whether pods are reached through the API server
    only: tuple[str, ...] = ()  # if there are any, the addresses of the pods that count

    def __str__(self) -> str:
        return f"k8s://{self.namespace}/{self.name}"

    @property
    def by_dns(self) -> str:
        """The same workers, if they are on the chart's default port."""
        return f"dns://{self.name}.{self.namespace}.svc:7070"

    @property
    def pinned(self) -> str:
        """The address with all the rest, for a process with another environment and working directory."""
        return f"{self}?" + "&".join([os.fsencode(self.kubeconfig).hex(), self.tunnel, *self.only])


def service_of(address: str) -> Service | None:
    """Of an address that `parse` accepts, or of a pinned one. None unless it is k8s://."""
    scheme, _, rest = address.strip().partition("://")
    names, _, pins = rest.partition("?")
    if not (scheme == "k8s" and (found := _SERVICE.fullmatch(names))):
        return None
    kubeconfig, tunnel, *only = (pins or "&never").split("&")
    return Service(found[1], found[2], os.fsdecode(bytes.fromhex(kubeconfig)), tunnel, tuple(only))


def shown(address: str) -> str:
    return str(service_of(address) or address)


class Address(NamedTuple):
    scheme: str
    endpoints: tuple[Endpoint, ...]


def parse(name: str, text: object, *, listening: bool = False) -> Address:
    """`name` is the argument to blame."""
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string such as {_FORMS}, not {show(text)}")
    if text.strip() == NODE and not listening:
        return Address(NODE, ())
    scheme, _, rest = text.strip().partition("://")
    if scheme == "ipc" and rest and "\0" not in rest:
        path = os.path.abspath(rest)
        if len(os.fsencode(path)) > 107:
            raise ValueError(f"{name} has a path of over 107 bytes, the most that a socket can have")
        return Address(scheme, (Endpoint(path),))
    if scheme == "k8s" and not listening:
        if not _SERVICE.fullmatch(rest):
            raise ValueError(f"{name} must be k8s://namespace/service, with no port, not {show(text)}")
        return Address(scheme, ())
    matches = [_HOST_PORT.fullmatch(part.strip().removeprefix("tcp://")) for part in rest.split(",")]
    endpoints = tuple(
        dict.fromkeys(Endpoint(found[1] or found[2], int(found[3])) for found in matches if found)
    )
    ports_fit = all(int(not listening) <= (endpoint.port or 0) <= 65535 for endpoint in endpoints)
    if listening and not (scheme == "tcp" and len(matches) == 1 and endpoints and ports_fit):
        raise ValueError(f"{name} must be tcp://host:port or ipc://path, not {show(text)}")
    if not (all(matches) and ports_fit and (scheme == "tcp" or (scheme == "dns" and len(matches) == 1))):
        raise ValueError(f"{name} must be {_FORMS}, not {show(text)}")
    return Address(scheme, endpoints)
