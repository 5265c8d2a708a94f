"""Reads the token from the Secret of the Helm release that a `k8s://` address names."""

import base64
import contextlib
import time

from msgspec import Struct, field, json

from stoker.receiver.remote.discovery.k8s_api import FORBIDDEN, NOT_FOUND, UNAUTHORIZED, Api, Declined
from stoker_protocol.errors import AuthError
from stoker_protocol.net import auth
from stoker_protocol.net.addresses import Service

_NAME, _KEY = "stoker.dev/token-secret", "stoker.dev/token-key"  # annotations of the Service
_FRESH_SECONDS = 30.0  # a program's loaders ask once between them, and a notebook sees a new release's token

_last: tuple[Service, float, tuple[str, ...]] | None = None


class _Metadata(Struct):
    annotations: dict[str, str] | None = None


class _Object(Struct):
    metadata: _Metadata = field(default_factory=_Metadata)
    data: dict[str, str] | None = None


def tokens_of(service: Service) -> tuple[str, ...]:
    """The text of an AuthError is a clause that says why there are none."""
    global _last
    if not (_last and _last[0] == service and time.monotonic() - _last[1] < _FRESH_SECONDS):
        try:
            with contextlib.closing(Api(service)) as api:
                _last = service, time.monotonic(), _read(api, service)
        except AuthError:
            raise
        except Exception as error:
            raise AuthError(f"Kubernetes cannot be asked for it ({type(error).__name__}: {error})") from None
    return _last[2]


def _read(api: Api, service: Service) -> tuple[str, ...]:
    name, key = _place(api, service)
    secret = f"the Secret {name} in the namespace {service.namespace}"
    try:
        data = json.decode(api.read("secrets", name), type=_Object).data or {}
    except Declined as error:
        advice = {
            UNAUTHORIZED: ". Log in again",
            FORBIDDEN: ". That takes the verb get on it",
            NOT_FOUND: ". Does the release have an existingSecret?",
        }
        raise AuthError(f"{secret} cannot be read ({error}){advice.get(error.code, '')}") from None
    text = base64.b64decode(data.get(key, "")).decode("utf-8-sig", "surrogateescape")
    try:
        found = auth.tokens(text) if text else ()
    except AuthError as error:
        raise AuthError(f"in {secret}, {error}") from None
    if not found:
        raise AuthError(f"{secret} has nothing under the key {key}")
    return found


def _place(api: Api, service: Service) -> tuple[str, str]:
    """The chart's default, unless the Service says otherwise. One of release 0.1 does not."""
    notes: dict[str, str] = {}
    try:
        notes = json.decode(api.read("services", service.name), type=_Object).metadata.annotations or {}
    except Declined as error:
        if error.code == NOT_FOUND:
            raise AuthError(f"the namespace {service.namespace} has no Service {service.name}") from None
    return notes.get(_NAME) or service.name, notes.get(_KEY) or "token"
