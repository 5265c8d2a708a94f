"""Small objects, and two ways to fetch one over HTTP that keep their connections."""

import functools
import http.client
import threading
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from benchmarks.corpus import cache

COUNT, BYTES = 64, 4096
_local = threading.local()


def folder() -> Path:
    """Each byte of an object is its name."""

    def write(into: Path) -> None:
        for number in range(COUNT):
            (into / str(number)).write_bytes(bytes([number]) * BYTES)

    return cache.folder(f"objects-{COUNT}-{BYTES}", write)


def on_a_thread(url: str, key: int) -> tuple[np.ndarray, int]:
    if not hasattr(_local, "connection"):
        _local.connection = http.client.HTTPConnection(urlsplit(url).netloc)
    _local.connection.request("GET", f"/{key % COUNT}")
    return np.frombuffer(_local.connection.getresponse().read(), np.uint8), key


async def as_a_task(url: str, key: int) -> tuple[np.ndarray, int]:
    async with _session().get(f"{url}/{key % COUNT}") as response:
        return np.frombuffer(await response.read(), np.uint8), key


@functools.cache
def _session() -> Any:
    import aiohttp

    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
