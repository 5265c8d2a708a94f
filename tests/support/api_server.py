"""The part of a Kubernetes API server that k8s:// uses, on loopback, with TLS and an inline certificate."""

import base64
import contextlib
import datetime
import hashlib
import ipaddress
import json
import re
import select
import socket
import ssl
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

ADDRESS = "k8s://ml/pool"
PATH = "/apis/discovery.k8s.io/v1/namespaces/ml/endpointslices"
SELECTOR = "kubernetes.io/service-name=pool"
FORWARD = re.compile(r"/api/v1/namespaces/ml/pods/([^/]+)/portforward")
OBJECTS = "/api/v1/namespaces/ml/"
CHANNELS = "v4.channel.k8s.io"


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
        self.objects = {}  # by "services/NAME" or "secrets/NAME"
        self.forbidden = set()  # of "services", "secrets" and "pods/portforward"
        self.pods = set()  # the names that can be forwarded to; their ports are those of 127.0.0.1
        self.forwards = []  # the pod and the port of each that was asked for
        self.tunnels = set()  # the connections of those that are open
        self.sent_up = Counter()  # messages through them, by port
        self.linger = 0.0  # containerd passes a pod's hang-up on after a second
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

    def keep_token(self, token, name="pool", key="token"):
        self.objects[f"secrets/{name}"] = {"data": {key: base64.b64encode(token.encode()).decode()}}

    def cut_tunnels(self):
        for connection in list(self.tunnels):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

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
        if not url.path.startswith(OBJECTS):
            server.requests.append(query)
        status = server.failure or (401 if self.headers["Authorization"] != f"Bearer {server.token}" else 200)
        if status == "hang up":
            self.close_connection = True
            return
        if url.path.startswith(OBJECTS):
            self.serve_object(status, url.path, query)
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

    def serve_object(self, status, path, query):
        server, name, forward = self.server, path.removeprefix(OBJECTS), FORWARD.fullmatch(path)
        resource = "pods/portforward" if forward else name.partition("/")[0]
        if forward:
            server.forwards.append((forward[1], int(query["ports"])))
        if status != 200:
            self.refuse(status, "the server's own words")
        elif resource in server.forbidden:
            self.refuse(403, f'User "dev" cannot get resource "{resource}"')
        elif forward and forward[1] in server.pods:
            self.forward(int(query["ports"]))
        elif name in server.objects:
            self.answer(200, server.objects[name])
        else:
            self.refuse(404, f"{name} not found")

    def refuse(self, status, message):
        self.answer(status, {"kind": "Status", "code": status, "message": message})

    def answer(self, status, thing):
        body = json.dumps(thing).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def forward(self, port):
        """As the container runtime does it: see portforward/websocket.go in k8s.io/kubelet."""
        offered = self.headers["Sec-WebSocket-Protocol"].replace(" ", "").split(",")
        if (self.headers["Upgrade"], self.headers["Sec-WebSocket-Version"]) != ("websocket", "13"):
            return self.refuse(400, "Upgrade request required")
        if CHANNELS not in offered:
            return self.refuse(403, "requested protocol(s) are not supported")
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header(
            "Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        )
        self.send_header("Sec-WebSocket-Protocol", CHANNELS)
        self.end_headers()
        self.close_connection = True
        for channel in (b"\0", b"\1"):
            self.send_frame(channel + port.to_bytes(2, "little"))
        try:
            pod = socket.create_connection(("127.0.0.1", port))
        except OSError:
            self.send_frame(b"\1error forwarding port %d to pod: connect: connection refused" % port)
        else:
            self.server.tunnels.add(self.connection)
            with pod, contextlib.suppress(OSError, EOFError):
                self.relay(pod, port)
            self.server.tunnels.remove(self.connection)
        self.send_frame((1000).to_bytes(2), opcode=8)

    def relay(self, pod, port):
        pod.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            ends = [self.connection, pod]
            ready = [self.connection] if self.connection.pending() else select.select(ends, [], [])[0]
            if self.connection in ready and (message := self.read_frame())[:1] == b"\0":
                self.server.sent_up[port] += 1
                pod.sendall(message[1:])
            if pod in ready:
                if not (chunk := pod.recv(32 << 10)):
                    time.sleep(self.server.linger)
                    return
                self.send_frame(b"\0" + chunk)

    def send_frame(self, payload, opcode=2):
        """Its head and its end travel apart, as they may through any proxy."""
        size = bytes([len(payload)]) if len(payload) < 126 else b"\x7e" + len(payload).to_bytes(2)
        frame = bytes([0x80 | opcode]) + size + payload
        self.connection.sendall(frame[:3])
        self.connection.sendall(frame[3:])

    def read_frame(self):
        kind, size = self.read_exactly(2)
        if kind != 0x82 or size < 0x80:  # it is not whole, binary and masked
            raise EOFError
        size = size - 0x80 if size < 0xFE else int.from_bytes(self.read_exactly(2 if size == 0xFE else 8))
        mask = (self.read_exactly(4) * (size // 4 + 1))[:size]
        return (int.from_bytes(mask) ^ int.from_bytes(self.read_exactly(size))).to_bytes(size)

    def read_exactly(self, size):
        data = b""
        while len(data) < size:
            if not (more := self.connection.recv(size - len(data))):
                raise EOFError
            data += more
        return data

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
