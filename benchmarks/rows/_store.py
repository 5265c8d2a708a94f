"""An HTTP server on loopback that serves a folder, by ranges too, after a delay.

It runs in a thread of the runner, so its CPU time and memory are no part of any trial's.
"""

import asyncio
import contextlib
import functools
import re
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.pool import LOOPBACK

RANGE = re.compile(rb"\r\nrange: bytes=(\d+)-(\d*)", re.IGNORECASE)


@dataclass
class Store:
    url: str
    sent: int = 0  # bytes of content


@contextlib.contextmanager
def serving(folder: Path, delay: float = 0.0) -> Iterator[Store]:
    paths = {f"/{path.relative_to(folder)}".encode(): path for path in folder.rglob("*") if path.is_file()}
    contents = functools.lru_cache(64)(lambda name: memoryview(paths[name].read_bytes()))
    listener = socket.create_server((LOOPBACK, 0), backlog=4096)
    store, ending = Store(f"http://{LOOPBACK}:{listener.getsockname()[1]}"), threading.Event()

    def answer(request: bytes) -> bytes:
        method, name, _ = request.split(b" ", 2)
        if name not in paths:
            return b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n"
        body, head = contents(name), "200 OK"
        if wanted := RANGE.search(request):
            first, size = int(wanted[1]), len(body)
            body = body[first : int(wanted[2] or size) + 1]
            head = f"206 Partial Content\r\nContent-Range: bytes {first}-{first + len(body) - 1}/{size}"
        head = f'HTTP/1.1 {head}\r\nContent-Length: {len(body)}\r\nETag: "1"\r\n\r\n'
        if method == b"HEAD":
            return head.encode()
        store.sent += len(body)
        return head.encode() + body

    async def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # asyncio sets this only on sockets whose protocol is named.
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ends = ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError
        with contextlib.closing(writer), contextlib.suppress(*ends):
            while True:
                request = await reader.readuntil(b"\r\n\r\n")
                await asyncio.sleep(delay)
                writer.write(answer(request))

    async def serve() -> None:
        async with await asyncio.start_server(talk, sock=listener, backlog=4096):
            await asyncio.to_thread(ending.wait)

    thread = threading.Thread(target=asyncio.run, args=(serve(),))
    thread.start()
    try:
        yield store
    finally:
        ending.set()
        thread.join()
