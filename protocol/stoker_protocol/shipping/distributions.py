"""Reads what installers record of a distribution: its files, and what it requires.

`importlib.metadata` takes longer to import than a warm job takes to start, and has no quick way from a module
to its distribution.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from stoker_protocol.inspection import origins

# What differs between two installations of one wheel.
_INSTALLERS_OWN = (
    "/RECORD",
    "/INSTALLER",
    "/REQUESTED",
    "/direct_url.json",
    "/uv_cache.json",
    "/uv_build.json",
)
_MODULE_ENDING = r"(?:/|\.py,|\.(?:[\w-]+\.)?so,)"


class Distribution(NamedTuple):
    name: str  # normalised
    version: str
    info: Path  # its .dist-info or .egg-info

    def __str__(self) -> str:
        return f"{self.name} {self.version}".rstrip()

    def text(self, name: str) -> str:
        """Of a file in `info`, or empty."""
        try:
            return (self.info / name).read_text("utf-8", "replace")
        except OSError:
            return ""

    def files(self) -> dict[str, str]:
        """With their recorded hashes. Scripts and whatever else lies outside its folder are left out."""
        import csv

        rows = (row for row in csv.reader(self.text("RECORD").splitlines()) if len(row) > 1)
        return {
            name: recorded
            for name, recorded, *_ in sorted(rows)
            if stays_inside(name)
            and "__pycache__/" not in name
            and name.removeprefix(self.info.name) not in _INSTALLERS_OWN
        }

    def stamp(self) -> str:
        """The same wherever one wheel is installed. It reads only files that are newer than the installation,
        which may have been edited."""
        files = self.files()
        with contextlib.suppress(OSError):
            installed_at = (self.info / "RECORD").stat().st_mtime_ns
            for name in files:
                with contextlib.suppress(OSError):
                    if os.stat(path := f"{self.info.parent}/{name}").st_mtime_ns > installed_at:
                        files[name] = _as_recorded(Path(path).read_bytes())
        return xxhash.xxh3_128_hexdigest(ascii((self.version, files)).encode())

    def requires(self) -> Iterator[str]:
        """Without its extras. Other markers are not evaluated: what they rule out is seldom installed."""
        for line in self.text("METADATA").partition("\n\n")[0].splitlines():
            found = re.match(r"Requires-Dist:\s*([\w.-]+)([^;]*;.*\bextra\b)?", line, re.IGNORECASE)
            if found and not found[2]:
                yield normalised(found[1])

    def has(self, module: str) -> bool:
        path, record = module.replace(".", "/"), f"\n{self.text('RECORD')}"
        return f"\n{path}" in record and bool(re.search(f"\n{re.escape(path)}{_MODULE_ENDING}", record))

    @property
    def editable(self) -> bool:
        return bool(re.search(r'"editable":\s*true', self.text("direct_url.json")))


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def stays_inside(name: str) -> bool:
    """Whether a path leads only downwards, in a folder that holds no links."""
    return "\0" not in name and not any(part in ("", ".", "..") for part in name.split("/"))


def package_folders(path: Iterable[object]) -> list[str]:
    """Those of an import path whose modules are not the user's own."""
    folders = (os.path.abspath(entry) for entry in path if isinstance(entry, str))
    return [folder for folder in dict.fromkeys(folders) if origins.below_packages(f"{folder}/") is not None]


def installed_in(folders: Iterable[str]) -> dict[str, Distribution]:
    """By name. An earlier folder's hides a later one's."""
    found: dict[str, Distribution] = {}
    for folder, entry in _entries(folders):
        stem, _, kind = entry.rpartition(".")
        if kind in ("dist-info", "egg-info"):
            name, version, *_ = *stem.split("-"), ""
            found.setdefault(normalised(name), Distribution(normalised(name), version, Path(folder, entry)))
    return found


def modules_in(folders: Iterable[str]) -> list[str]:
    """Their top-level names, by a listing alone."""
    names = {
        entry.partition(".")[0]
        for _, entry in _entries(folders)
        if "." not in entry or entry.endswith((".py", ".so"))
    }
    return sorted(name for name in names - origins.EVERYWHERE if name.isidentifier())


def owners(module: str, installed: dict[str, Distribution]) -> list[Distribution]:
    """Several, for a namespace package."""
    return [each for each in installed.values() if each.has(module)]


def stamp_for(module: str, installed: dict[str, Distribution]) -> str:
    """Empty if no distribution has the module."""
    return " ".join(sorted(each.stamp() for each in owners(module, installed)))


def _as_recorded(content: bytes) -> str:
    import base64
    import hashlib

    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


def _entries(folders: Iterable[str]) -> Iterator[tuple[str, str]]:
    for folder in folders:
        with contextlib.suppress(OSError):
            yield from ((folder, entry) for entry in sorted(os.listdir(folder)))
