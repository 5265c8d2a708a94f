"""Keeps pieces of stores' files on a local disk, for any number of processes and with no file locks.

Each source has a folder, where a piece's name has its URL, version and range. A pass reads each piece once,
so no eviction could add hits: pieces are admitted until the cache is full. Room is made only from stale
versions, and from sources that have gone unused.

Before it writes, a process claims a share of the room in an empty file whose name has the number of bytes,
and then scans the cache. Of two processes that claim the same room at least one sees the other's claim, and
gives way.
"""

import contextlib
import os
import re
import secrets
import threading
import time
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from stoker_protocol.files.description import Files
from stoker_protocol.messages.windows import File

UNUSED_SECONDS = 3600
_CLAIM_SECONDS = 600  # its owner relies on it for half as long
_SHARES = 64
_PAUSE_SECONDS = 30  # after the cache or the disk was found full

_FOLDER = re.compile(r"stoker-[0-9a-f]{32}")
_PIECE = re.compile(r"([0-9a-f]{32})-([0-9a-f]{16})-\d+-\d+\.piece")
_TEMPORARY = re.compile(r"[0-9a-f]{32}-(\d+)\.(claim|part)")


class _Entry(NamedTuple):
    written: float
    size: int
    path: str


class DiskCache:
    def __init__(self, root: str, source: str, limit: int) -> None:
        self._root, self._limit = root, limit
        self._folder = os.path.join(root, f"stoker-{source}")
        self._lock = threading.Lock()
        self._versions: dict[str, str] = {}  # by URL, of the files that this process has fetched
        self._stored: dict[str, set[str]] = {}  # by URL, as the last scan found them
        self._room = 0  # at the last scan
        self._claim: str | None = None
        self._allowance = 0  # what is left of the claim
        self._claimed_until = self._paused_until = 0.0
        self._has_warned = False

    def get(self, file: File, start: int, stop: int) -> bytes | None:
        path = self._path(file, start, stop)
        with contextlib.suppress(OSError):
            os.utime(self._folder)
        with contextlib.suppress(OSError), open(path, "rb") as piece:
            data = piece.read(stop - start + 1)
            if len(data) == stop - start:
                return data
            os.unlink(path)
        return None

    def put(self, file: File, start: int, data: bytes) -> None:
        url, version = _names(file)
        with self._lock:
            known = {*self._stored.pop(url, ()), self._versions.get(url, version)}
            self._versions[url] = version
            if known != {version}:
                self._claimed_until = self._paused_until = 0.0
            try:
                if self._admits(len(data)):
                    self._write(self._path(file, start, start + len(data)), data)
            except OSError as error:
                self._allowance, self._paused_until = 0, time.monotonic() + _PAUSE_SECONDS
                self._warn(error)
            if self._allowance < len(data):
                self._release()

    def _admits(self, size: int) -> bool:
        now = time.monotonic()
        if size > self._allowance or now > self._claimed_until:
            self._release()
            if size > self._room and now < self._paused_until:
                return False
            self._stake(size, max(size, self._room // _SHARES))
            if size > self._allowance:
                return False
        self._allowance -= size
        return True

    def _stake(self, size: int, claimed: int) -> None:
        self._room = 0
        os.makedirs(self._root, exist_ok=True)
        os.makedirs(self._folder, 0o700, exist_ok=True)
        self._claim = self._temporary(claimed, "claim")
        open(self._claim, "xb").close()
        free = self._scan()
        self._room = max(free + claimed, 0)
        if free >= 0:
            self._allowance, self._claimed_until = claimed, time.monotonic() + _CLAIM_SECONDS / 2
            return
        self._release()
        if size < claimed and size <= self._room:
            self._stake(size, size)
        else:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS

    def _release(self) -> None:
        if self._claim:
            _remove(self._claim)
        self._claim, self._allowance = None, 0

    def _scan(self) -> int:
        """The bytes that are neither used nor claimed, after evicting to keep that from being negative."""
        free, unused = self._limit, []
        self._stored = {}
        with os.scandir(self._root) as entries:
            folders = [each.path for each in entries if _FOLDER.fullmatch(each.name)]
        for folder in folders:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                status = os.stat(folder)
                # Claims come first, since a claim goes only after its pieces have come.
                free -= self._claimed_in(folder)
                pieces = list(self._pieces_in(folder))
                free -= sum(piece.size for piece in pieces)
                if folder != self._folder and time.time() - status.st_mtime > UNUSED_SECONDS:
                    unused.append((folder, status, pieces))
        if free < 0:
            wanted = self._limit // _SHARES
            for piece in sorted(piece for _, _, pieces in unused for piece in pieces):
                if free < wanted and _remove(piece.path):
                    free += piece.size
        for folder, status, _ in unused:  # removing a file is no use of its source
            with contextlib.suppress(OSError):
                os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))
        return free

    def _claimed_in(self, folder: str) -> int:
        claimed = 0
        for match, entry in _entries(folder, _TEMPORARY):
            if time.time() - entry.written > _CLAIM_SECONDS:
                _remove(entry.path)
            elif match[2] == "claim":
                claimed += int(match[1])
        return claimed

    def _pieces_in(self, folder: str) -> Iterator[_Entry]:
        for match, entry in _entries(folder, _PIECE):
            url, version = match.groups()
            if self._versions.get(url, version) == version or not _remove(entry.path):
                self._stored.setdefault(url, set()).add(version)
                yield entry

    def _write(self, path: str, data: bytes) -> None:
        temporary = self._temporary(len(data), "part")
        try:
            with open(temporary, "xb") as piece:
                piece.write(data)
            os.replace(temporary, path)
        except OSError:
            _remove(temporary)
            raise

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Stoker cannot write to the cache {self._root!r} ({error.strerror}), "
                "so it will download again what is not there",
                stacklevel=1,
            )

    def _path(self, file: File, start: int, stop: int) -> str:
        url, version = _names(file)
        return os.path.join(self._folder, f"{url}-{version}-{start}-{stop}.piece")

    def _temporary(self, size: int, kind: str) -> str:
        return os.path.join(self._folder, f"{secrets.token_hex(16)}-{size}.{kind}")


_caches: dict[tuple[object, ...], DiskCache] = {}
os.register_at_fork(after_in_child=_caches.clear)


def cache_of(files: Files) -> DiskCache | None:
    if files.cache is None:
        return None
    key = files.cache, files.cache_bytes, files.paths, files.columns
    if key not in _caches:
        source = xxhash.xxh3_128_hexdigest(ascii((files.paths, files.columns)).encode())
        _caches.setdefault(key, DiskCache(files.cache, source, files.cache_bytes))
    return _caches[key]


def _names(file: File) -> tuple[str, str]:
    url, version = ascii(file.path).encode(), ascii((file.version, file.size)).encode()
    return xxhash.xxh3_128_hexdigest(url), xxhash.xxh3_64_hexdigest(version)


def _entries(folder: str, pattern: re.Pattern[str]) -> Iterator[tuple[re.Match[str], _Entry]]:
    for name in os.listdir(folder):
        if match := pattern.fullmatch(name):
            path = os.path.join(folder, name)
            try:
                status = os.stat(path)
            except FileNotFoundError:
                continue
            yield match, _Entry(status.st_mtime, status.st_size, path)


def _remove(path: str) -> bool:
    """Whether it is gone."""
    try:
        os.unlink(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True
