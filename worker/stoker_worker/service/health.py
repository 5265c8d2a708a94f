"""`/metrics`, `/healthz` and `/readyz`, from threads, so that a slow caller cannot hold up the event loop."""

import socket
import socketserver
import threading
import time
from http.server import BaseHTTPRequestHandler

from stoker_worker.service import prometheus_text
from stoker_worker.service.metrics import Reading

_STUCK_SECONDS = 30.0
_MAX_CALLERS = 64


class Health(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, readings: list[Reading]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.beat = time.monotonic()  # the event loop replaces these three
        self.not_ready: str | None = "starting"
        self.readings = readings
        self._rendered: tuple[list[Reading], bytes] = [], b""
        self._rendering = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(3600,), daemon=True).start()

    def metrics(self) -> bytes:
        """Rendered once for each reading, so that no number of callers can take the GIL from the loop."""
        with self._rendering:
            if self._rendered[0] is not (readings := self.readings):
                self._rendered = readings, prometheus_text.render(readings)
            return self._rendered[1]

    def verify_request(self, request: object, client_address: object) -> bool:
        return threading.active_count() < _MAX_CALLERS

    def handle_error(self, request: object, client_address: object) -> None:
        """A caller that hangs up is no news."""


class _Handler(BaseHTTPRequestHandler):
    server: Health
    timeout = 5

    def do_GET(self) -> None:
        stuck = "the event loop is stuck" if time.monotonic() - self.server.beat > _STUCK_SECONDS else None
        problems = {"/metrics": stuck, "/healthz": stuck, "/readyz": stuck or self.server.not_ready}
        path = self.path.partition("?")[0]
        if path == "/metrics" and not stuck:
            self._answer(200, self.server.metrics(), prometheus_text.CONTENT_TYPE)
            return
        problem = problems.get(path, "not found")
        status = 404 if path not in problems else 503 if problem else 200
        self._answer(status, f"{problem or 'ok'}\n".encode(), "text/plain")

    def _answer(self, status: int, body: bytes, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
