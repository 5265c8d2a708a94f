"""Shipped files on the worker's disk. Each content is stored once, and jobs' folders have hard links to it.

Whatever writes is a generator, so that the server can serve others between its steps.
"""

import contextlib
import errno
import hashlib
import itertools
import os
import shutil
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from stoker_protocol.arguments import show
from stoker_protocol.shipping.distributions import stays_inside
from stoker_protocol.system.loop import Loop
from stoker_worker.service.code_folders import CodeFolders

T = TypeVar("T")
Steps = Generator[None, None, T]
Read = Callable[[int, int], bytes]  # from an offset, so many bytes

_BLOCK = 4096
_PIECE = 4 << 20
_TURN_SECONDS = 0.01
# A job may write to its small settings files, so it has copies of those.
_OWN_COPY_BYTES = 64 << 10


class NoRoom(Exception):
    """Its text says which limit is reached, and the cure."""


@dataclass(eq=False)
class StoredFile:
    path: str
    sha256: str
    executable: bool
    size: int
    written: int = 0  # its time, in ns
    holders: int = 1

    def is_at(self, path: str) -> bool:
        """And unchanged: being read-only does not stop root."""
        try:
            found = os.stat(path)
        except OSError:
            return False
        return (found.st_size, found.st_mtime_ns) == (self.size, self.written)


class FileStore:
    """`evict` drops something that nobody uses, and says whether there was any."""

    def __init__(self, limit: int, evict: Callable[[], bool]) -> None:
        self.limit = limit
        self.used = 0
        self.folders = CodeFolders()
        self._evict = evict
        self._files: dict[tuple[str, bool], StoredFile] = {}
        self._serial = itertools.count()

    def add(self, read: Read, size: int, executable: bool) -> Steps[StoredFile]:
        """The caller holds the result until it calls `release`."""
        digest = hashlib.sha256()
        for start in range(0, size, _PIECE):
            digest.update(read(start, min(_PIECE, size - start)))
            yield
        key = digest.hexdigest(), executable
        if (known := self._files.get(key)) and known.is_at(known.path):
            known.holders += 1
            return known
        self.reserve(size)
        file = StoredFile("", *key, size)
        try:
            file.path = str(self.with_room(self.folders.root) / f"file-{next(self._serial)}")
            yield from self.write(file.path, read, size, 0o555 if executable else 0o444)
            # Earlier than any change could be, however coarse the clock.
            os.utime(file.path, (time.time(), time.time() - 2))
            file.written = os.stat(file.path).st_mtime_ns
        except BaseException:
            self.release(file)
            raise
        self._files[key] = file
        return file

    def release(self, file: StoredFile) -> None:
        file.holders -= 1
        if not file.holders:
            self.used -= on_disk(file.size)
            if self._files.get((file.sha256, file.executable)) is file:
                del self._files[file.sha256, file.executable]
            with contextlib.suppress(OSError):
                os.unlink(file.path)

    def check_fits(self, size: int) -> None:
        """So that nothing is evicted for what could not fit anyway."""
        if size > self.limit:
            raise NoRoom(f"it takes {size / 2**20:,.1f} MiB, and {self._limit_in_words()}. Raise that")

    def reserve(self, size: int) -> int:
        """Returns what it has added to `used`."""
        size = on_disk(size)
        while self.used + size > self.limit:
            if not self._evict():
                raise NoRoom(f"{self._limit_in_words()}, and the jobs in use need more. Raise that")
        self.used += size
        return size

    def with_room(self, action: Callable[[], T]) -> T:
        while True:
            try:
                return action()
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                if not self._evict():
                    raise NoRoom("the worker's disk is full: give its TMPDIR more room") from None

    def write(self, path: str, read: Read, size: int, mode: int) -> Steps[None]:
        fd = self.with_room(lambda: os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
        done = 0

        def write_piece() -> int:
            return os.pwrite(fd, read(done, min(_PIECE, size - done)), done)

        try:
            while done < size:
                if not (written := self.with_room(write_piece)):
                    raise ValueError("a shipped file is shorter than announced")
                done += written
                yield
        finally:
            os.close(fd)

    def _limit_in_words(self) -> str:
        return f"the worker's --disk is {self.limit / 2**20:,.1f} MiB"


class Folder:
    """Shipped files under their names, for one job. It is new, and never gets a symbolic link."""

    def __init__(self, store: FileStore, name: str) -> None:
        self._store = store
        self.path = store.with_room(lambda: store.folders.make(name))
        self._links: dict[str, StoredFile] = {}
        self._copies: set[str] = set()
        self._folders = {str(self.path)}
        self._own_bytes = self._bytecode_bytes = 0

    def add_code(self, files: dict[str, bytes]) -> Steps[None]:
        for name in files:
            check_name(name)
        self._store.check_fits(sum(on_disk(len(content)) for content in files.values()))
        for name, content in files.items():
            read = _reader_of(content)
            if len(content) <= _OWN_COPY_BYTES and not name.endswith((".py", ".so")):
                yield from self._copy(self._place_for(name), read, len(content), 0o644)
                continue
            file = yield from self._store.add(read, len(content), False)
            try:
                yield from self.link(name, file)
            finally:
                self._store.release(file)

    def link(self, name: str, file: StoredFile) -> Steps[None]:
        """Where two distributions have a file of one name, the first stays."""
        target = self._place_for(name)
        if target in self._links or target in self._copies:
            return
        if not file.size:  # or a log of one package would be every other's __init__.py
            yield from self._copy(target, _reader_of(b""), 0, 0o755 if file.executable else 0o644)
            return
        try:
            self._store.with_room(lambda: os.link(file.path, target))
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EMLINK, errno.EOPNOTSUPP, errno.ENOSYS):
                raise
            with open(file.path, "rb") as source:  # this file system has no hard links, or no more
                yield from self._copy(
                    target, lambda at, size: os.pread(source.fileno(), size, at), file.size, 0o555
                )
        else:
            file.holders += 1
            self._links[target] = file
            yield

    def is_intact(self) -> bool:
        return all(file.is_at(path) for path, file in self._links.items()) and all(
            map(os.path.exists, self._copies)
        )

    def count_bytecode(self) -> None:
        """Python writes that as the job imports."""
        size = 0
        for folder in self._folders:
            with contextlib.suppress(OSError), os.scandir(f"{folder}/__pycache__") as entries:
                size += _BLOCK + sum(on_disk(entry.stat().st_size) for entry in entries)
        self._store.used += size - self._bytecode_bytes
        self._bytecode_bytes = size

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        while self._links:
            self._store.release(self._links.popitem()[1])
        self._store.used -= self._own_bytes + self._bytecode_bytes
        self._own_bytes = self._bytecode_bytes = 0

    def _copy(self, target: str, read: Read, size: int, mode: int) -> Steps[None]:
        self._own_bytes += self._store.reserve(size)
        self._copies.add(target)
        yield from self._store.write(target, read, size, mode)

    def _place_for(self, name: str) -> str:
        check_name(name)
        folder = str(self.path)
        for part in name.split("/")[:-1]:
            folder = f"{folder}/{part}"
            if folder not in self._folders:
                self._own_bytes += self._store.reserve(_BLOCK)
                self._store.with_room(Path(folder).mkdir)
                self._folders.add(folder)
        return f"{self.path}/{name}"


class Writing:
    """Runs `steps` on the loop, a few milliseconds at a time. `then` gets why they failed, or ""."""

    def __init__(self, loop: Loop, steps: Steps[None], then: Callable[[str], None]) -> None:
        self._loop = loop
        self._steps: Steps[None] | None = steps
        self._then = then
        loop.soon(self._go_on)

    def cancel(self) -> None:
        steps, self._steps = self._steps, None
        if steps:
            steps.close()

    def _go_on(self) -> None:
        if self._steps is None:
            return
        until, failure = time.monotonic() + _TURN_SECONDS, ""
        try:
            for _ in self._steps:
                if time.monotonic() > until:
                    # A timer that is due already would run before any event.
                    self._loop.later(0.001, self._go_on)
                    return
        except (NoRoom, ValueError) as error:
            failure = str(error)
        except OSError as error:
            failure = f"the worker cannot write it ({error}): check the worker's TMPDIR"
        self._steps = None
        self._then(failure)


def check_name(name: str) -> None:
    if not stays_inside(name):
        raise ValueError(f"the shipped file name {show(name)} would leave the job's folder")


def on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _reader_of(content: bytes) -> Read:
    return lambda start, size: content[start : start + size]
