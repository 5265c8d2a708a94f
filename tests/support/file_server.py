"""Stores on loopback: an HTTP server with ranges that can be slow or fail, and moto's S3."""

import contextlib
import socket
import struct
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from stoker_protocol.files.connections import disconnect

# No cloud client may look for credentials, or go through a proxy.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "NO_GCE_CHECK": "true",
    "no_proxy": "127.0.0.1",
}


class Request(NamedTuple):
    method: str
    name: str
    start: int
    stop: int  # equal to start if no content was sent


class FileServer(ThreadingHTTPServer):
    """Serves a folder until its `with` ends, which also ends this process's connections to stores.

    Each GET takes the next of `faults`: a status, "reset", "short", "hang", or None for none.
    """

    daemon_threads = False
    request_queue_size = 256

    def __init__(self, folder, delay=0.0, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.folder, self.delay = folder, delay
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults = deque()
        self.status = None  # the answer to every request, such as 403
        self.has_ranges = self.has_head = True
        self.before_answer = lambda: None
        self.requests = []
        self.ending = threading.Event()
        self._sockets = set()
        self._thread = threading.Thread(target=self.serve_forever, args=(0.005,))

    @property
    def gets(self):
        return [request for request in self.requests if request.method == "GET"]

    @property
    def bytes_sent(self):
        return sum(request.stop - request.start for request in self.requests)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.ending.set()
        disconnect()
        self.shutdown()
        self._thread.join()
        for connection in list(self._sockets):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def process_request(self, request, client_address):
        self._sockets.add(request)
        super().process_request(request, client_address)

    def close_request(self, request):
        self._sockets.discard(request)
        super().close_request(request)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.serve(self.name(), None if self.server.has_head else 403)

    def do_GET(self):
        try:
            fault = self.server.faults.popleft()
        except IndexError:
            fault = None
        self.serve(self.name(), fault)

    def name(self):
        return unquote(urlsplit(self.path).path).lstrip("/")

    def serve(self, name, fault=None):
        server, path = self.server, self.server.folder / name
        time.sleep(server.delay)
        server.before_answer()
        fault = server.status or fault or (None if path.is_file() else 404)
        if fault not in (None, "short"):
            server.requests.append(Request(self.command, name, 0, 0))
            return self.fail(fault)
        size = path.stat().st_size
        start, stop, status, headers = 0, size, 200, self.headers_of(path)
        if server.has_ranges and (wanted := self.headers["x-ms-range"] or self.headers["Range"]):
            first, last = wanted.removeprefix("bytes=").split("-")
            start, stop, status = int(first), min(int(last or size) + 1, size), 206
            if start >= size:
                return self.answer(416, {"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        with path.open("rb") as file:
            file.seek(start)
            body = b"" if self.command == "HEAD" else file.read((stop - start) // (2 if fault else 1))
        server.requests.append(Request(self.command, name, start, start + len(body)))
        self.close_connection |= bool(fault)
        self.answer(status, headers | {"Content-Length": stop - start}, body)

    def headers_of(self, path):
        return {"ETag": f'"{path.stat().st_mtime_ns}"'}

    def fail(self, fault):
        if fault == "hang":
            self.server.ending.wait()
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        else:
            return self.answer(fault, {})
        self.close_connection = True

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def s3_options(url):
    return {
        "endpoint_url": url,
        "key": "dummy",
        "secret": "dummy",
        "client_kwargs": {"region_name": "us-east-1"},
    }


@contextlib.contextmanager
def s3_bucket(folder, bucket="corpus"):
    """Moto with the folder's files in a bucket. Gives `storage_options` and a boto3 client. Set OFFLINE
    first."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    client = boto3.client("s3", "us-east-1", endpoint_url=url, **keys)
    try:
        client.create_bucket(Bucket=bucket)
        for path in folder.rglob("*"):
            if path.is_file():
                client.put_object(Bucket=bucket, Key=str(path.relative_to(folder)), Body=path.read_bytes())
        yield s3_options(url), client
    finally:
        disconnect()
        for item in client.list_objects_v2(Bucket=bucket).get(
            "Contents", []
        ):  # moto keeps them in the process
            client.delete_object(Bucket=bucket, Key=item["Key"])
        client.close()
        server.stop()
