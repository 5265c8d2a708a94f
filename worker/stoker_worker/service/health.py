"""`/healthz` and `/readyz`, from a thread, so that a slow caller cannot hold up the event loop."""

import socket
import socketserver
import threading
import time
from http.server import BaseHTTPRequestHandler

_STUCK_SECONDS = 30.0
_MAX_CALLERS = 64


class Health(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.beat = time.monotonic()  # the event loop keeps both up to date
        self.not_ready: str | None = "starting"
        threading.Thread(target=self.serve_forever, args=(3600,), daemon=True).start()

    def verify_request(self, request: object, client_address: object) -> bool:
        return threading.active_count() < _MAX_CALLERS

    def handle_error(self, request: object, client_address: object) -> None:
        """A caller that hangs up is no news."""


class _Handler(BaseHTTPRequestHandler):
    server: Health
    timeout = 5

    def do_GET(self) -> None:
        stuck = "the event loop is stuck" if time.monotonic() - self.server.beat > _STUCK_SECONDS else None
        problems = {"/healthz": stuck, "/readyz": stuck or self.server.not_ready}
        path = self.path.partition("?")[0]
        problem = problems.get(path, "not found")
        body = f"{problem or 'ok'}\n".encode()
        self.send_response(404 if path not in problems else 503 if problem else 200)
        self.send_header("Content-Type", "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
