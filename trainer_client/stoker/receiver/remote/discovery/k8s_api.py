"""Lists and watches one Service's EndpointSlices through the `kubernetes` client. All but `interrupt` blocks.

The client gives credentials and connections. Its generated API differs from release to release, and its
models would only add to the start-up.
"""

import contextlib
import os
import random
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import urllib3
from kubernetes import client, config
from kubernetes.client import rest
from kubernetes.watch.watch import iter_resp_lines
from msgspec import DecodeError, Raw, Struct, json

from stoker.receiver.remote.discovery.k8s_slices import Metadata, Slice
from stoker_protocol.net.addresses import Service
from stoker_protocol.system import syscalls
from stoker_protocol.version import RELEASE

_CONNECT_SECONDS = 5.0
_ANSWER_SECONDS = 15.0
_WATCH_SECONDS = 60, 120  # by chance, so that trainers do not all come back at once
# A watch is silent for long, so only the kernel can tell soon that its server has gone.
_KEEP_ALIVE = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
]
_loading = threading.Lock()  # the client's list of the files that it has made is global


class Declined(Exception):
    """The API server has answered with an error."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"{code} {message}")
        self.code = code


class _Status(Struct):
    code: int = 0
    message: str = ""


class _Listing(Struct):
    metadata: Metadata
    items: list[Slice] | None = None


class _Event(Struct):
    type: str
    object: Raw


class Api:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._secrets: list[int] = []
        self._watched: Any = None
        self._interrupted = False
        settings = self._settings = client.Configuration()
        if service.kubeconfig:
            self._load_kubeconfig(settings)
        else:
            config.load_incluster_config(settings)
        self.host: str = settings.host
        self._connections = rest.RESTClientObject(settings).pool_manager
        self._connections.connection_pool_kw["socket_options"] = _KEEP_ALIVE

    def slices(self) -> tuple[list[Slice], str]:
        """With the version to watch from."""
        listing = json.decode(self._get({}, _ANSWER_SECONDS).data, type=_Listing)
        return listing.items or [], listing.metadata.resource_version

    def changes(self, version: str) -> Iterator[tuple[str, Slice]]:
        """Each with the kind of its event, until the server ends the watch."""
        seconds = random.randint(*_WATCH_SECONDS)
        query = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": version}
        self._watched = self._get(query | {"timeoutSeconds": str(seconds)}, seconds + _ANSWER_SECONDS)
        with contextlib.closing(self._watched):
            for line in () if self._interrupted else filter(None, iter_resp_lines(self._watched)):
                event = json.decode(line, type=_Event)
                if event.type == "ERROR":
                    status = json.decode(event.object, type=_Status)
                    raise Declined(status.code, status.message)
                yield event.type, json.decode(event.object, type=Slice)

    def interrupt(self) -> None:
        """Ends a watch that another thread is reading, or is about to."""
        self._interrupted = True
        with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):  # if there is none
            if hasattr(self._watched, "shutdown"):  # from urllib3 2.3
                self._watched.shutdown()
            else:
                self._watched.connection.sock.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self._connections.clear()
        while self._secrets:
            os.close(self._secrets.pop())

    def _get(self, query: dict[str, str], patience: float) -> Any:
        service = self._service
        headers = {"Accept": "application/json", "User-Agent": f"stoker/{RELEASE}"}
        if token := self._settings.auth_settings().get("BearerToken", {}).get("value"):  # which renews it
            headers["Authorization"] = token
        response = self._connections.request(
            "GET",
            f"{self.host}/apis/discovery.k8s.io/v1/namespaces/{service.namespace}/endpointslices",
            fields={"labelSelector": f"kubernetes.io/service-name={service.name}", **query},
            headers=headers,
            timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=patience),
            retries=False,
            preload_content=False,
        )
        if response.status == 200:
            return response
        try:
            message = json.decode(response.data, type=_Status).message
        except DecodeError:
            message = response.reason
        raise Declined(response.status, message)

    def _load_kubeconfig(self, settings: Any) -> None:
        """The client puts inline keys in files for `atexit` to remove, which a receiver never runs."""
        with _loading, tempfile.TemporaryDirectory(prefix="stoker-") as folder:
            # An old client would use them again, though they have gone with their folder.
            getattr(config.kube_config, "_temp_files", {}).clear()
            config.load_kube_config(
                self._service.kubeconfig,
                client_configuration=settings,
                persist_config=False,
                temp_file_path=folder,
            )
            for name in ("ssl_ca_cert", "cert_file", "key_file"):
                if (path := getattr(settings, name)) and Path(path).is_relative_to(folder):
                    self._secrets.append(syscalls.memfd_create("kubeconfig"))
                    os.write(self._secrets[-1], Path(path).read_bytes())
                    setattr(settings, name, f"/proc/self/fd/{self._secrets[-1]}")
