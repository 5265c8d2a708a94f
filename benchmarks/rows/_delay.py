"""A TCP proxy on loopback that delays each direction, and limits nothing else.

A trainer looks for a worker's data port on the host that it connected to. So the proxy listens on the
worker's own port numbers, at another loopback address.
"""

import asyncio
import contextlib
import functools
import multiprocessing
import socket
from collections.abc import Iterator, Sequence

from benchmarks.pool import LOOPBACK

HOST = "127.0.0.2"
CHUNK_BYTES, CHUNKS_IN_FLIGHT = 1 << 18, 4096


@contextlib.contextmanager
def proxy(ports: Sequence[int], round_trip: float) -> Iterator[None]:
    """Forward each of the ports from HOST to LOOPBACK, in a process of its own."""
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((HOST, port))) for port in ports]
        process = multiprocessing.get_context("fork").Process(
            target=lambda: asyncio.run(serve(listeners, round_trip / 2)), daemon=True
        )
        process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


async def serve(listeners: list[socket.socket], delay: float) -> None:
    async def join(port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(LOOPBACK, port)
        await asyncio.gather(forward(reader, far_writer, delay), forward(far_reader, writer, delay))

    servers = [
        await asyncio.start_server(functools.partial(join, each.getsockname()[1]), sock=each)
        for each in listeners
    ]
    await asyncio.gather(*(server.serve_forever() for server in servers))


async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    now = asyncio.get_running_loop().time
    chunks: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(CHUNKS_IN_FLIGHT)
    # asyncio sets this only on sockets whose protocol is named, and Nagle's wait would add to the delay.
    writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def read() -> None:
        with contextlib.suppress(ConnectionError):
            while chunk := await reader.read(CHUNK_BYTES):
                await chunks.put((now() + delay, chunk))
        await chunks.put((now() + delay, b""))

    reading = asyncio.create_task(read())
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while True:
            due, chunk = await chunks.get()
            await asyncio.sleep(due - now())
            if not chunk:
                break
            writer.write(chunk)
            await writer.drain()
    reading.cancel()
