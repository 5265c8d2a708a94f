"""The packages that trainers have sent, by content. They outlast their jobs, so that each is sent once."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from stoker_protocol.messages import wire
from stoker_protocol.shipping import distributions, parcels
from stoker_worker.service.file_store import FileStore, Read, Steps, StoredFile, check_name
from stoker_worker.service.log import log


@dataclass(eq=False)
class StoredPackage:
    digest: str
    files: dict[str, StoredFile] = field(default_factory=dict)
    users: int = 1
    used: float = field(default_factory=time.monotonic)

    def has(self, module: str) -> bool:
        path = module.replace(".", "/")
        return any(name.startswith((f"{path}/", f"{path}.")) for name in self.files)

    def leave(self) -> None:
        self.users -= 1
        self.used = time.monotonic()


class PackageStore:
    def __init__(self, files: FileStore, memory: int, *, enabled: bool) -> None:
        self.files = files
        self.enabled = enabled
        # An upload lies in memory until it is on the disk.
        self.most, self._limit = min(
            (parcels.MAX_BYTES, "the limit for shipped packages"),
            (files.limit, "the worker's --disk"),
            (memory // 2, "half of the worker's --memory"),
        )
        self._line: dict[Callable[[], None], None] = {}
        self._packages: list[StoredPackage] = []
        self._offered: dict[str, StoredPackage] = {}  # by digest; without those that are damaged

    def need(self, modules: list[str], first_on_path: list[str]) -> wire.Need:
        present = distributions.installed_in([*first_on_path, *sys.path])
        versions = {name: each.version for name, each in present.items()}
        kept, platform = sorted(self._offered), parcels.this_platform()
        return wire.Need(modules, sorted(present), kept, platform, self._limit, versions)

    def has_turn(self, go_on: Callable[[], None]) -> bool:
        """Jobs fetch one at a time, so that a package is sent once, and only one upload lies in memory."""
        self._line.setdefault(go_on)
        return next(iter(self._line)) == go_on

    def leave_line(self, go_on: Callable[[], None]) -> Callable[[], None] | None:
        """Returns whose turn it has become."""
        first = next(iter(self._line), None) == go_on
        self._line.pop(go_on, None)
        return next(iter(self._line), None) if first else None

    def take(self, digest: str) -> StoredPackage | None:
        """The caller is one of its users until it calls `leave`."""
        package = self._offered.get(digest)
        if package and not all(file.is_at(file.path) for file in package.files.values()):
            del self._offered[digest]
            return None
        if package:
            package.users += 1
        return package

    def add(self, sent: wire.Package, fd: int, start: int) -> Steps[StoredPackage]:
        """As `take`, from the bytes in `fd`."""
        for name, _, _ in sent.files:
            check_name(name)
        if len({name for name, _, _ in sent.files}) < len(sent.files):
            raise ValueError("it lists a file twice")
        package = StoredPackage(sent.digest)
        self._packages.append(package)
        try:
            for name, size, executable in sent.files:
                package.files[name] = yield from self.files.add(_reader_of(fd, start), size, executable)
                start += size
            hashed = ((name, file.sha256, file.executable) for name, file in package.files.items())
            if parcels.digest_of(hashed) != sent.digest:
                raise ValueError("its files do not match their digest")
        except BaseException:
            self.drop(package)
            raise
        self._offered[sent.digest] = package
        size = sum(size for _, size, _ in sent.files)
        log("package_stored", package=sent.name[:200], version=sent.version[:200], bytes=size)
        return package

    def unused(self) -> list[StoredPackage]:
        return [package for package in self._packages if not package.users]

    def drop(self, package: StoredPackage) -> None:
        self._packages.remove(package)
        if self._offered.get(package.digest) is package:
            del self._offered[package.digest]
        while package.files:
            self.files.release(package.files.popitem()[1])


def differing_here(wanted: dict[str, str]) -> list[str]:
    """Of the modules in a manifest's `packages`, those of which this worker has no equal copy."""
    installed = distributions.installed_in(sys.path) if wanted else {}
    return [module for module, stamp in wanted.items() if distributions.stamp_for(module, installed) != stamp]


def _reader_of(fd: int, start: int) -> Read:
    return lambda offset, size: os.pread(fd, size, start + offset)
