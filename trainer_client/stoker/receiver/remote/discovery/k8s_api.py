"""Lists and watches one Service's EndpointSlices, and reads objects beside it. All but `interrupt` blocks.

The `kubernetes` client's generated API differs from release to release, and would only add to the start-up.
"""

import contextlib
import random
import socket
import threading
import urllib.parse
import weakref
from collections.abc import Iterator
from typing import Any

import urllib3
from msgspec import DecodeError, Raw, Struct, json

from stoker.receiver.remote.discovery.k8s_access import Access
from stoker.receiver.remote.discovery.k8s_slices import Metadata, Slice
from stoker_protocol.net.addresses import Service
from stoker_protocol.version import RELEASE

UNAUTHORIZED, FORBIDDEN, NOT_FOUND = 401, 403, 404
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
        self._watched: Any = None
        self._interrupted = False
        self._access = Access(service.kubeconfig)
        self._renewing = threading.Lock()
        self.close = weakref.finalize(self, self._access.close)
        self.host, self._connections = self._access.host, self._access.connections
        self._connections.connection_pool_kw["socket_options"] = _KEEP_ALIVE

    def slices(self) -> tuple[list[Slice], str]:
        """With the version to watch from."""
        listing = json.decode(self._list({}, _ANSWER_SECONDS).data, type=_Listing)
        return listing.items or [], listing.metadata.resource_version

    def changes(self, version: str) -> Iterator[tuple[str, Slice]]:
        """Each with the kind of its event, until the server ends the watch."""
        seconds = random.randint(*_WATCH_SECONDS)
        query = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": version}
        self._watched = self._list(query | {"timeoutSeconds": str(seconds)}, seconds + _ANSWER_SECONDS)
        with contextlib.closing(self._watched):
            for line in () if self._interrupted else filter(bytes.strip, self._watched):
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

    def read(self, kind: str, name: str) -> bytes:
        """One of the namespace's Services or Secrets."""
        path = f"/api/v1/namespaces/{self._service.namespace}/{kind}/{urllib.parse.quote(name, '')}"
        return bytes(self._get(path, {}, _ANSWER_SECONDS).data)

    def headers(self) -> dict[str, str]:
        with self._renewing:
            token = self._access.authorization()
        return {"User-Agent": f"stoker/{RELEASE}"} | ({"Authorization": token} if token else {})

    def connect(self) -> socket.socket:
        """The caller's own connection, with the certificates and the proxy that requests have."""
        pool = self._connections.connection_from_url(self.host)
        connection = pool._new_conn()  # urllib3 has no public way to one that has sent nothing
        connection.timeout = _CONNECT_SECONDS
        try:
            if pool.proxy:
                pool._prepare_proxy(connection)
            if connection.sock is None:
                connection.connect()
        except BaseException:
            connection.close()
            raise
        connected: socket.socket = connection.sock
        return connected

    def _list(self, query: dict[str, str], patience: float) -> Any:
        service = self._service
        return self._get(
            f"/apis/discovery.k8s.io/v1/namespaces/{service.namespace}/endpointslices",
            {"labelSelector": f"kubernetes.io/service-name={service.name}", **query},
            patience,
        )

    def _get(self, path: str, query: dict[str, str], patience: float) -> Any:
        response = self._connections.request(
            "GET",
            self.host + path,
            fields=query,
            headers={"Accept": "application/json"} | self.headers(),
            timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=patience),
            retries=False,
            preload_content=False,
        )
        if response.status == 200:
            return response
        raise Declined(response.status, message_in(response.data) or response.reason)


def message_in(body: bytes) -> str:
    """Of an error: the API server's Status, or the plain text of a kubelet or a proxy."""
    try:
        return json.decode(body, type=_Status).message
    except DecodeError:
        return "" if body.lstrip().startswith(b"<") else body[:200].decode(errors="replace").strip()
