"""Lists the files of object stores and web servers, and reads ranges of them."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from stoker_protocol.files import http
from stoker_protocol.files.connections import connections, package_of
from stoker_protocol.files.description import Files, is_http
from stoker_protocol.files.local import Found, changed
from stoker_protocol.files.retries import attempted
from stoker_protocol.messages.windows import File

_WORTH_A_LISTING = 64  # names in one folder
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "last_modified", "created")


def look_up(files: Files, urls: list[str]) -> list[Found | None]:
    """Side by side, and in no order."""
    folders = defaultdict(list)
    for url in urls:
        folders[url.rpartition("/")[0]].append(url)
    listed: dict[str, Found] = {}
    for folder, inside in folders.items():
        if len(inside) >= _WORTH_A_LISTING and not is_http(folder):
            with contextlib.suppress(Exception):  # reading may be allowed where listing is not
                entries = connections().client(files, folder).ls(folder, detail=True)
                found = _found_below(files, folder, {entry["name"]: entry for entry in entries})
                listed |= {each.path: each for each in found}
    others = [url for url in urls if url not in listed]
    asked = connections().threads.map(lambda url: _look_up(files, url), others) if others else ()
    return [*(listed[url] for url in urls if url in listed), *asked]


def below(files: Files, folder: str) -> list[Found]:
    entries = attempted(folder, lambda: connections().client(files, folder).find(folder, detail=True))
    return [each for each in _found_below(files, folder, entries) if not each.is_folder]


def matches(files: Files, pattern: str) -> list[Found]:
    def request() -> Any:
        with contextlib.suppress(FileNotFoundError):
            return connections().client(files, pattern).glob(pattern, detail=True)
        return {}

    root = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
    return _found_below(files, root, attempted(pattern, request))


def read(files: Files, file: File, start: int, stop: int, *, once: bool = False) -> bytes:
    """Exactly those bytes, of the version that was listed."""

    def request() -> bytes:
        client = connections().client(files, file.path)
        if is_http(file.path):
            data = connections().run(http.read(client, file, start, stop))
        elif package_of(file.path) == "s3fs":
            data = connections().run(_read_from_s3(client, file, start, stop))
        else:  # fsspec does not say which version it has read, so that takes a second request
            data = client.cat_file(file.path, start=start, end=stop)
            client.invalidate_cache()
            if _found(file.path, client.info(file.path))[1:3] != (file.size, file.version):
                raise changed(file)
        if len(data) != stop - start:
            raise ConnectionError(f"{len(data)} bytes came in place of {stop - start}")
        return data

    return attempted(file.path, request, once=once)


async def _read_from_s3(client: Any, file: File, start: int, stop: int) -> bytes:
    bucket, key, version = client.split_path(file.path)
    wanted = {"Range": f"bytes={start}-{stop - 1}", **({"VersionId": version} if version else {})}
    try:
        response = await client._call_s3("get_object", Bucket=bucket, Key=key, **wanted, **client.req_kw)
    except OSError as error:
        if "InvalidRange" in str(error.__cause__):
            raise changed(file) from None
        raise
    with contextlib.closing(response["Body"]) as body:
        if file.version and _version(response) != file.version:
            raise changed(file)
        data: bytes = await body.read()
    return data


def _look_up(files: Files, url: str) -> Found | None:
    def request() -> Found | None:
        client = connections().client(files, url)
        if is_http(url):
            return connections().run(http.look_up(client, url))
        with contextlib.suppress(FileNotFoundError):
            return _found(url, client.info(url))
        return None

    return attempted(url, request)


def _found_below(files: Files, root: str, entries: Mapping[str, Mapping[str, Any]]) -> list[Found]:
    """With URLs that start as the user's does, which may name an account or a host."""
    prefix = connections().client(files, root)._strip_protocol(root).strip("/")
    tails = {
        name.lstrip("/")[len(prefix) :]: entry for name, entry in entries.items() if not name.endswith("/")
    }
    return [_found(f"{root.rstrip('/')}/{tail.lstrip('/')}", entry) for tail, entry in tails.items() if tail]


def _found(url: str, entry: Mapping[str, Any]) -> Found:
    return Found(url, int(entry.get("size") or 0), _version(entry), entry["type"] == "directory")


def _version(entry: Mapping[str, Any]) -> str:
    """A client may spell it one way in a listing, and another way for a single file."""
    value = next((entry[name] for name in _VERSIONS if entry.get(name)), "")
    return str(value.timestamp() if isinstance(value, datetime) else value).strip('"')
