"""The part of a Kubernetes API server that k8s:// uses, on loopback, with TLS and an inline certificate."""

import base64
import contextlib
import datetime
import ipaddress
import json
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

ADDRESS = "k8s://ml/pool"
PATH = "/apis/discovery.k8s.io/v1/namespaces/ml/endpointslices"
SELECTOR = "kubernetes.io/service-name=pool"


def slice_of(name, port, host="127.0.0.1", **conditions):
    """Workers on one address differ in their port, so each needs a slice."""
    return {
        "metadata": {"name": name},
        "addressType": "IPv6" if ":" in host else "IPv4",
        "endpoints": [{"addresses": [host], "conditions": conditions, "targetRef": {"name": name}}],
        "ports": [{"name": "metrics", "port": 0}, {"name": "control", "port": port}],
    }


def key_and_certificate():
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(loopback, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, certificate.public_bytes(pem)


class ApiServer(ThreadingHTTPServer):
    daemon_threads = False

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.kubeconfig = folder / "kubeconfig"
        self.requests = []  # the query of each
        self.watches = 0  # that are open
        self.failure = None  # a status to answer with, or "hang up"
        self.changed = threading.Condition()
        self.slices, self.history, self.oldest, self.round = {}, [], 0, 0
        self._connections = set()
        self._key, self._certificate = key_and_certificate()
        (folder / "server.pem").write_bytes(self._key + self._certificate)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=self._certificate.decode())
        tls.load_cert_chain(folder / "server.pem")
        tls.verify_mode = ssl.CERT_REQUIRED
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.issue("first")
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def issue(self, token):
        """Accept only this token from now on, and put it in the kubeconfig."""
        key, certificate = (base64.b64encode(pem).decode() for pem in (self._key, self._certificate))
        cluster = {
            "server": f"https://127.0.0.1:{self.server_port}",
            "certificate-authority-data": certificate,
        }
        user = {"token": token, "client-certificate-data": certificate, "client-key-data": key}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        self.token = token

    @property
    def lists(self):
        return sum("watch" not in query for query in self.requests)

    def put(self, *slices):
        for each in slices:
            self.announce("MODIFIED" if each["metadata"]["name"] in self.slices else "ADDED", each)

    def announce(self, kind, thing):
        with self.changed:
            metadata = thing["metadata"] | {"resourceVersion": str(len(self.history) + 1)}
            thing = thing | {"metadata": metadata}
            if kind == "DELETED":
                del self.slices[metadata["name"]]
            elif kind != "BOOKMARK":
                self.slices[metadata["name"]] = thing
            self.history.append({"type": kind, "object": thing})
            self.changed.notify_all()

    def end_watches(self, *, forget=False):
        """With `forget`, no watch can go on from an earlier version."""
        with self.changed:
            self.round += 1
            self.oldest = len(self.history) if forget else self.oldest
            self.changed.notify_all()

    def fail(self, failure):
        """Also cuts the open connections."""
        self.failure = failure
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self.end_watches()

    def verify_request(self, request, client_address):
        self._connections.add(request)
        return True

    def handle_error(self, request, client_address):
        """Callers hang up."""

    def close(self):
        self.shutdown()
        self.fail("hang up")
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        server.requests.append(query)
        status = server.failure or (401 if self.headers["Authorization"] != f"Bearer {server.token}" else 200)
        if status == "hang up":
            self.close_connection = True
            return
        self.send_response(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if status != 200:
            self.write({"kind": "Status", "code": status, "message": "the server's own words"})
        elif "watch" in query:
            self.watch(int(query["resourceVersion"]))
        else:
            with server.changed:
                items = (
                    list(server.slices.values())
                    if (url.path, query["labelSelector"]) == (PATH, SELECTOR)
                    else []
                )
                self.write({"metadata": {"resourceVersion": str(len(server.history))}, "items": items})
        self.wfile.write(b"0\r\n\r\n")

    def watch(self, version):
        server = self.server
        with server.changed:
            if version < server.oldest:
                self.write({"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old"}})
                return
            began = server.round
            server.watches += 1
            try:
                while server.round == began and server.failure != "hang up":
                    for event in server.history[version:]:
                        self.write(event)
                    version = len(server.history)
                    server.changed.wait()
            finally:
                server.watches -= 1

    def write(self, thing):
        """In two chunks, since a line may be cut anywhere."""
        line = json.dumps(thing).encode() + b"\n"
        for chunk in (line[:9], line[9:]):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def log_message(self, *_):
        pass
