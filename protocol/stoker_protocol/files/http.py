"""Requests over HTTP, in the session of fsspec's client. Its own reads check neither range nor version."""

import re
from typing import Any

from stoker_protocol.files.description import BadFile, quoted
from stoker_protocol.files.local import Found, changed
from stoker_protocol.messages.windows import File

# Of a server that ignores Range, each piece costs all that comes before it.
MAX_BYTES_WITHOUT_RANGES = 16 << 20

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")


class Refusal(Exception):
    def __init__(self, response: Any) -> None:
        super().__init__(f"HTTP {response.status} {response.reason}")
        self.status = response.status


async def look_up(client: Any, url: str) -> Found | None:
    async with await _request(client, "HEAD", url) as response:
        if response.status in (404, 410):
            return None
        if response.status == 200 and response.content_length is not None:
            return Found(url, response.content_length, _versions(response)[0])
        if response.status not in (200, 400, 403, 405, 501):  # a signed URL allows only GET
            raise Refusal(response)
    async with await _request(client, "GET", url, Range="bytes=0-0") as response:
        if response.status in (404, 410):
            return None
        return Found(url, _extent(response, url)[1], _versions(response)[0])


async def read(client: Any, file: File, start: int, stop: int) -> bytes:
    async with await _request(client, "GET", file.path, Range=f"bytes={start}-{stop - 1}") as response:
        first, size = _extent(response, file.path)
        if (
            size != file.size
            or response.status == 416
            or (file.version and file.version not in _versions(response))
        ):
            raise changed(file)
        if first > start or (first < start and size > MAX_BYTES_WITHOUT_RANGES):
            raise BadFile(f"the server of {quoted(file.path)} does not send the ranges that are asked for")
        data: bytes = await response.content.readexactly(stop - first)
        return data[start - first :]


async def _request(client: Any, method: str, url: str, **headers: str) -> Any:
    options = {"allow_redirects": True, **client.kwargs, "auto_decompress": False}
    options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity", **headers}
    session = await client.set_session()
    return await session.request(method, client.encode_url(url), **options)


def _extent(response: Any, url: str) -> tuple[int, int]:
    """The offset of the body's first byte, and the file's size."""
    if response.status not in (200, 206, 416):
        raise Refusal(response)
    if response.status == 200 and response.content_length is not None:
        return 0, response.content_length
    if response.status != 200 and (
        match := _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    ):
        return int(match[1] or 0), int(match[2])
    raise BadFile(f"the server of {quoted(url)} does not tell its size")


def _versions(response: Any) -> list[str]:
    return [response.headers[name] for name in ("ETag", "Last-Modified") if name in response.headers] or [""]
