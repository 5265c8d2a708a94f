"""The way to the Kubernetes API server, with the trainer's credentials.

The `kubernetes` client takes longer to import than all the rest of a warm start. So a pod's service account
and a kubeconfig with nothing but a token or certificates are read here. Plugins, proxies, several files and
whatever else there is are left to the client, which also says what is wrong with a faulty file.
"""

import base64
import contextlib
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import urllib3

from stoker_protocol.net.addresses import POD_ACCOUNT
from stoker_protocol.system import syscalls

_FILES = {"certificate-authority": "ca_certs", "client-certificate": "cert_file", "client-key": "key_file"}
_PLAIN = {"server", "token", *_FILES, *(f"{name}-data" for name in _FILES)}
_loading = threading.Lock()  # the client's list of the files that it has made is global


class Access:
    """Without a kubeconfig, it is the pod's."""

    def __init__(self, kubeconfig: str | None) -> None:
        self.host = ""
        self.connections: Any = None
        self.authorization: Callable[[], str | None]  # the header's value, renewed when that is due
        self._secrets: list[int] = []
        if not any(os.environ[name] for name in os.environ if name.lower() in ("http_proxy", "https_proxy")):
            with contextlib.suppress(Exception):
                self._read(kubeconfig) if kubeconfig else self._read_account()
        if self.connections is None:
            self._ask_client(kubeconfig)

    def close(self) -> None:
        self.connections.clear()
        while self._secrets:
            os.close(self._secrets.pop())

    def _read_account(self) -> None:
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
        self.host = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        self.authorization = lambda: f"Bearer {Path(POD_ACCOUNT, 'token').read_text().strip()}"
        self.connections = urllib3.PoolManager(ca_certs=self._kept(Path(POD_ACCOUNT, "ca.crt").read_bytes()))

    def _read(self, kubeconfig: str) -> None:
        import yaml

        path = Path(kubeconfig).expanduser()
        config = yaml.safe_load(path.read_bytes())

        def named(kind: str, name: str) -> dict[str, Any]:
            [found] = [each[kind] for each in config[f"{kind}s"] if each["name"] == name]
            return dict(found)

        context = named("context", config["current-context"])
        given = named("cluster", context["cluster"]) | named("user", context["user"])
        if given.keys() <= _PLAIN:
            files = {}
            for name, argument in _FILES.items():
                if inline := given.get(f"{name}-data"):
                    files[argument] = self._kept(base64.b64decode(inline))
                elif name in given:
                    files[argument] = self._kept((path.parent / given[name]).read_bytes())
            self.host = given["server"].rstrip("/")
            self.authorization = lambda: f"Bearer {given['token']}" if given.get("token") else None
            self.connections = urllib3.PoolManager(**files)  # type: ignore[arg-type]

    def _ask_client(self, kubeconfig: str | None) -> None:
        from kubernetes import client, config
        from kubernetes.client import rest

        settings = client.Configuration()
        if not kubeconfig:
            config.load_incluster_config(settings)
        else:
            # It puts inline keys in files for `atexit` to remove, which a receiver never runs.
            with _loading, tempfile.TemporaryDirectory(prefix="stoker-") as folder:
                # An old client would use them again, though they have gone with their folder.
                getattr(config.kube_config, "_temp_files", {}).clear()
                config.load_kube_config(
                    kubeconfig, client_configuration=settings, persist_config=False, temp_file_path=folder
                )
                for name in ("ssl_ca_cert", "cert_file", "key_file"):
                    if (path := getattr(settings, name)) and Path(path).is_relative_to(folder):
                        setattr(settings, name, self._kept(Path(path).read_bytes()))
        self.host, self.connections = settings.host, rest.RESTClientObject(settings).pool_manager
        self.authorization = lambda: settings.auth_settings().get("BearerToken", {}).get("value")

    def _kept(self, secret: bytes) -> str:
        """A path to it, which is on no disk."""
        self._secrets.append(syscalls.memfd_create("kubeconfig"))
        os.write(self._secrets[-1], secret)
        return f"/proc/self/fd/{self._secrets[-1]}"
