"""Chooses the way to each pod: straight to its address if that answers, or else through the API server."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TYPE_CHECKING, Any, TypeVar

from stoker.receiver.remote.transports.base import REFUSES, Problem, RoutedEndpoint, Tunnel, probe
from stoker_protocol.net.addresses import Endpoint, Service

if TYPE_CHECKING:  # most trainers never need its libraries
    from stoker.receiver.remote.discovery.k8s_forward import Forwarder

T = TypeVar("T")

# For which the straight way is tried alone: until it has led to some pod, and after.
_HEAD_START_SECONDS = 0.1, 3.0
_CATCH_UP_SECONDS = 0.25  # for the straight way to a pod that has only just begun to answer
_FIRST_WORD_SECONDS = 1.0  # until a tunnel's first failure is told, though the straight way may yet work


class Routes:
    """`pod_at` names the pod that has an endpoint now."""

    def __init__(self, service: Service, pod_at: Callable[[Endpoint], str | None]) -> None:
        self._service = service
        self._pod_at = pod_at
        self._routed = False  # pods' addresses lead to them from here
        self._failed: set[str] = set()
        self._lock = threading.Lock()
        self._forwarder: Forwarder | None = None
        self._closed = False

    def to(self, endpoint: Endpoint) -> RoutedEndpoint:
        routed = RoutedEndpoint(*endpoint)
        routed.find_way = functools.partial(self._find_way, endpoint)
        return routed

    def close(self) -> None:
        self._closed = True
        if self._forwarder:
            self._forwarder.close()

    def _find_way(self, endpoint: Endpoint) -> str | Tunnel | Problem:
        pod, port = self._pod_at(endpoint), endpoint.port or 0
        if self._service.tunnel == "always":
            found = self._tunnel_to(pod, port) if pod else Problem("cannot be reached: it is no listed pod")
            return Problem(f"needs a tunnel, and {found.text}") if isinstance(found, Problem) else found
        if not pod:
            return probe(endpoint)
        straight = _begin(lambda: self._probe(endpoint))
        wait([straight], _HEAD_START_SECONDS[self._routed])
        if self._decides(straight):
            return straight.result()
        tunnel = _begin(lambda: self._tunnel_to(pod, port))
        both: list[Future[Any]] = [straight, tunnel]
        wait(both, return_when=FIRST_COMPLETED)
        if self._decides(straight):
            return straight.result()
        found = tunnel.result()
        if not isinstance(found, Problem):
            wait([straight], _CATCH_UP_SECONDS * self._routed)
            return straight.result() if straight.done() and isinstance(straight.result(), str) else found
        wait([straight], None if pod in self._failed else _FIRST_WORD_SECONDS)
        self._failed.add(pod)
        first = straight.result() if straight.done() else Problem("is silent at its own address")
        if isinstance(first, str):
            return first
        return Problem(f"{first.text}. Through the API server it {found.text}", first.kind)

    def _decides(self, straight: "Future[str | Problem]") -> bool:
        """A firewall may refuse too, so a refusal is the pod's only once the route is known to be good."""
        return straight.done() and (
            isinstance(straight.result(), str) or (self._routed and straight.result() == REFUSES)
        )

    def _probe(self, endpoint: Endpoint) -> str | Problem:
        found = probe(endpoint)
        if isinstance(found, str):
            self._routed = True
        return found

    def _tunnel_to(self, pod: str, port: int) -> Tunnel | Problem:
        try:
            from stoker.receiver.remote.discovery.k8s_forward import Forwarder, PodTunnel

            with self._lock:
                forwarder = self._forwarder = self._forwarder or Forwarder(self._service)
            if self._closed:
                forwarder.close()
            tunnel = PodTunnel(forwarder, pod)
            return tunnel.probe(port) or tunnel
        except Exception as error:
            return Problem(f"cannot be reached ({type(error).__name__}: {error})")


def _begin(work: Callable[[], T]) -> "Future[T]":
    """`work` must not raise."""
    future: Future[T] = Future()
    threading.Thread(target=lambda: future.set_result(work()), daemon=True).start()
    return future
