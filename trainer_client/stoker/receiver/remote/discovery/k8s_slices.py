"""Which workers a Service's EndpointSlices name. Any of their fields may be missing or null."""

from collections.abc import Collection

from msgspec import Struct

from stoker.receiver.remote.discovery.base import Finding
from stoker.receiver.remote.transports.base import Problem
from stoker_protocol.net.addresses import Endpoint, Service

_PORT_NAME = "control"


class Metadata(Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""


class Conditions(Struct):
    ready: bool | None = None  # null is true
    terminating: bool | None = None


class SliceEndpoint(Struct, rename="camel"):
    addresses: list[str] | None = None
    conditions: Conditions | None = None
    target_ref: Metadata | None = None


class Port(Struct):
    name: str | None = None
    port: int | None = None


class Slice(Struct, rename="camel"):
    metadata: Metadata
    address_type: str = ""
    endpoints: list[SliceEndpoint] | None = None
    ports: list[Port] | None = None


def finding_in(slices: Collection[Slice], service: Service) -> Finding:
    # A dual-stack Service lists each pod twice.
    family = min((each.address_type for each in slices if each.endpoints), default="")
    ready: dict[Endpoint, str] = {}
    unready, portless = [], False
    for each in slices:
        port = _port_of(each)
        for endpoint in (each.endpoints or ()) if each.address_type == family else ():
            conditions = endpoint.conditions or Conditions()
            if conditions.terminating or not endpoint.addresses:
                continue
            name = endpoint.target_ref.name if endpoint.target_ref else ""
            if port is None:
                portless = True
            elif conditions.ready is False:
                unready.append(name)
            elif not service.only or str(Endpoint(endpoint.addresses[0], port)) in service.only:
                ready[Endpoint(endpoint.addresses[0], port)] = name
    if ready:
        return Finding(sorted(ready), None, ready)
    kubectl = f"kubectl --namespace {service.namespace}"
    if portless:
        return Finding([], Problem(f"its Service needs one port, or one named {_PORT_NAME}", "mismatch"))
    if unready:
        text = (
            f"none of its {len(unready)} pod(s) is ready: they are starting, or a preload has failed. "
            f"See `{kubectl} logs {min(unready) or 'POD'}`"
        )
    elif slices:
        text = f"its Service has no running pod. See `{kubectl} get pods`"
    else:
        text = (
            f"the namespace {service.namespace} has no Service {service.name}. See `{kubectl} get services`"
        )
    return Finding([], Problem(text))


def _port_of(each: Slice) -> int | None:
    ports = each.ports or []
    return next((port.port for port in ports if port.name == _PORT_NAME or len(ports) == 1), None)
