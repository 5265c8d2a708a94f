"""Checks the arguments that name a cluster."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from stoker.launch import node_worker
from stoker.receiver.messages import ClusterSettings
from stoker_protocol import arguments
from stoker_protocol.arguments import show
from stoker_protocol.errors import AuthError, ClusterError
from stoker_protocol.net import addresses, auth, data_threads
from stoker_protocol.net.ucx import devices
from stoker_protocol.shipping import user_code


class ClusterOptions(NamedTuple):
    """All that a loader needs to know of its cluster."""

    settings: ClusterSettings
    ship: tuple[str, ...]

    def only(self, workers: list[str], **settings: float) -> "ClusterOptions":
        """The same cluster with only the workers at these addresses, and with no module to ship."""
        service = addresses.service_of(self.settings.address)
        if service and service.tunnel != "never":  # a tunnel needs the pods' names
            address = service._replace(only=tuple(workers)).pinned
        else:
            scheme = workers[0].partition("://")[0]
            address = f"{scheme}://" + ",".join(worker.partition("://")[2] for worker in workers)
        return ClusterOptions(replace(self.settings, address=address, node=None, **settings), ())


def check_cluster(
    name: str,
    address: Any,
    *,
    token: str | None = None,
    transport: str = "auto",
    encrypt: bool = False,
    ship: Iterable[str] = (),
    timeout: float = 60,
    outage_timeout: float = 900,
    only_looking: bool = False,
) -> ClusterOptions:
    """Checks `connect`'s arguments. `name` is what the address was called.

    With `only_looking`, "node" stands for the workers that are running, and starts none.
    """
    scheme, endpoints = addresses.parse(name, address)
    if isinstance(ship, str) or not isinstance(ship, Iterable):
        raise TypeError(f"ship must be a list of module names, not {show(ship)}")
    modules = tuple(arguments.text("each of ship", getattr(module, "__name__", module)) for module in ship)
    if missing := [module for module in modules if not user_code.exists(module)]:
        raise ValueError(f"ship names {show(missing[0])}, which cannot be imported here")
    data_threads.asked()
    service, on_node = addresses.service_of(address), scheme == addresses.NODE
    settings = ClusterSettings(
        address=str(endpoints[0]) if scheme == "ipc" else address.strip(),
        encrypt=arguments.flag("encrypt", encrypt),
        timeout=arguments.seconds("timeout", timeout),
        outage_timeout=arguments.seconds("outage_timeout", outage_timeout, zero=True),
        tokens=() if on_node else auth.tokens(token),
        transport=_checked_transport(transport, "ipc" if on_node else scheme, encrypt),
    )
    if on_node:
        worker = node_worker.to_look_at() if only_looking else node_worker.for_this_process()
        return ClusterOptions(replace(settings, node=worker), modules)
    needs_token = (
        f"the cluster {address} needs its token: pass token=, or set STOKER_TOKEN or STOKER_TOKEN_FILE"
    )
    if service:
        try:
            service = service._replace(kubeconfig=_kubeconfig_for(service))
            tokens = settings.tokens or _tokens_in_secret(service)
        except ClusterError as error:
            if settings.tokens:
                raise
            raise AuthError(f"{needs_token}. It could not be taken from the release, since {error}") from None
        service = service._replace(tunnel=_checked_tunnel(service, settings.transport))
        settings = replace(settings, address=service.pinned, tokens=tokens)
    if scheme != "ipc" and not settings.tokens:
        raise AuthError(needs_token)
    return ClusterOptions(settings, modules)


def _tokens_in_secret(service: addresses.Service) -> tuple[str, ...]:
    from stoker.launch import release_token

    return release_token.tokens_of(service)


def _checked_tunnel(service: addresses.Service, transport: str) -> str:
    """A pod has a route to the others, so one that it cannot reach is down, or closed to it on purpose."""
    name = "STOKER_TUNNEL"
    tunnel = arguments.choice(name, os.environ.get(name) or "auto", ("auto", "always", "never"))
    if tunnel == "always" and transport == "ucx":
        raise ValueError(
            f'{name}=always cannot go with the transport "ucx", which passes no tunnel: use "zmq"'
        )
    return "never" if tunnel == "auto" and (transport == "ucx" or not service.kubeconfig) else str(tunnel)


def _checked_transport(transport: Any, scheme: str, encrypt: bool) -> str:
    name, choices = "transport", ("auto", "zmq", "ucx")
    if arguments.choice(name, transport, choices) == "auto" and scheme != "ipc":
        name = "STOKER_TRANSPORT"
        transport = arguments.choice(name, os.environ.get(name) or "auto", choices)
    if transport == "ucx":
        if scheme == "ipc":
            raise ValueError(
                'transport="ucx" needs a tcp:// worker: one on ipc:// writes into the ring itself'
            )
        if encrypt:
            raise ValueError(
                f'{name}="ucx" cannot go with encrypt=True, since UCX does not encrypt: use "zmq"'
            )
        if not devices.installed():
            raise ClusterError(f'{name}="ucx" cannot work, since on this machine {devices.NOT_INSTALLED}')
    return str(transport)


def _kubeconfig_for(service: addresses.Service) -> str:
    """It is chosen here, since the receiver may have started before KUBECONFIG was set."""
    if not user_code.exists("kubernetes"):
        raise ClusterError(
            f"the cluster {service} needs the kubernetes package: install Stoker with its k8s extra, or use "
            f"{service.by_dns}, which needs no package"
        )
    named = os.environ.get("KUBECONFIG")
    if (
        not named
        and os.environ.get("KUBERNETES_SERVICE_HOST")
        and os.path.exists(f"{addresses.POD_ACCOUNT}/token")
    ):
        return ""
    paths = [os.path.expanduser(path) for path in (named or "~/.kube/config").split(os.pathsep) if path]
    if found := [os.path.abspath(path) for path in paths if os.path.exists(path)]:
        return os.pathsep.join(found)
    missing = (
        f"KUBECONFIG names {show(named)}, which does not exist"
        if named
        else "there is no KUBECONFIG, no ~/.kube/config, and no token of a pod's service account "
        "(see automountServiceAccountToken)"
    )
    raise ClusterError(
        f"the cluster {service} cannot be looked up: {missing}. In a pod, {service.by_dns} needs none"
    )
