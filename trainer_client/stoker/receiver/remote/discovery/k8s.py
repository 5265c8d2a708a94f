"""`k8s://`: follows a Service's EndpointSlices, through expired watches and outages of the API server."""

import contextlib
import random
import threading
import time
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

from stoker.receiver.remote.discovery.base import Finding
from stoker.receiver.remote.discovery.k8s_slices import finding_in
from stoker.receiver.remote.transports.base import Problem
from stoker_protocol.net.addresses import Service

if TYPE_CHECKING:  # its import takes longer than the event loop can spare
    from stoker.receiver.remote.discovery.k8s_api import Api

_RETRY_SECONDS = 0.2, 5.0  # at first, and at most
_STEADY_SECONDS = 5.0  # a watch that lasts this long shows a healthy server
_DENIALS = 3  # until one is final: an API server that has just started denies everything for a moment
_UNAUTHORIZED, _FORBIDDEN, _GONE = 401, 403, 410


class K8sFinder:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._credentials = (
            f"the kubeconfig {service.kubeconfig}" if service.kubeconfig else "its service account"
        )
        self._closed = threading.Event()
        self._running = threading.Lock()  # for as long as a thread is in `_findings`
        self._api: Api | None = None
        self._delay = _RETRY_SECONDS[0]
        self._denials = 0
        self._findings = self._follow()

    def next(self) -> Finding:
        with self._running:
            finding = next(self._findings, Finding(None))
        self._end_if_closed()
        return finding

    def close(self) -> None:
        self._closed.set()
        if self._api:
            self._api.interrupt()
        self._end_if_closed()

    def _end_if_closed(self) -> None:
        """Lets go of the connection and the keys. If `next` is running, it does that as it returns."""
        if self._closed.is_set() and self._running.acquire(blocking=False):
            self._findings.close()
            self._running.release()

    def _follow(self) -> Generator[Finding, None, None]:
        while not self._closed.is_set():
            try:
                from stoker.receiver.remote.discovery.k8s_api import Api

                api = self._api = Api(self._service)
            except Exception as error:
                text = f"the kubernetes package cannot use {self._credentials}"
                yield Finding(None, Problem(f"{text}: {type(error).__name__}: {error}", "mismatch"))
                self._pause()
                continue
            with contextlib.closing(api):
                yield from self._follow_with(api)

    def _follow_with(self, api: "Api") -> Iterator[Finding]:
        """Until its credentials are denied, and should be read again."""
        while not self._closed.is_set():
            try:
                yield from self._list_and_watch(api)
            except Exception as error:
                code = getattr(error, "code", None)
                denied = code in (_UNAUTHORIZED, _FORBIDDEN)
                self._denials = self._denials + 1 if denied else 0
                if code != _GONE and not self._closed.is_set():
                    kind = "auth" if self._denials >= _DENIALS else "later"
                    yield Finding(None, Problem(self._explain(api, code, error), kind))
                self._pause()
                if denied:
                    return

    def _list_and_watch(self, api: "Api") -> Iterator[Finding]:
        listed, version = api.slices()
        slices = {each.metadata.name: each for each in listed}
        yield finding_in(slices.values(), self._service)
        while not self._closed.is_set():
            began = time.monotonic()
            for kind, changed in api.changes(version):
                version = changed.metadata.resource_version
                self._delay, self._denials = _RETRY_SECONDS[0], 0
                if kind == "BOOKMARK":
                    continue
                slices[changed.metadata.name] = changed
                if kind == "DELETED":
                    del slices[changed.metadata.name]
                yield finding_in(slices.values(), self._service)
            if time.monotonic() - began < _STEADY_SECONDS:
                self._pause()

    def _pause(self) -> None:
        self._closed.wait(self._delay * random.uniform(0.5, 1))
        self._delay = min(2 * self._delay, _RETRY_SECONDS[1])

    def _explain(self, api: "Api", code: int | None, error: Exception) -> str:
        service = self._service
        if code == _FORBIDDEN and "system:anonymous" in str(error):
            return f"{self._credentials} gave Kubernetes no credentials. Did its plugin fail? Log in again"
        if code == _FORBIDDEN:
            return (
                f"Kubernetes does not let this trainer list and watch EndpointSlices ({error}). Bind it to "
                f"the Role {service.name}-discovery in the namespace {service.namespace}, as the chart's "
                f"allowedNamespaces and rbac.subjects do, or use {service.by_dns}, which needs no "
                "permission. Check the namespace's name, and the port if ports.control is set. Where "
                "NetworkPolicy is enforced, either way needs this trainer's namespace in allowedNamespaces"
            )
        if code == _UNAUTHORIZED:
            return f"Kubernetes does not accept {self._credentials} ({error}): log in again"
        return f"the Kubernetes API server {api.host} does not list its workers ({error})"
