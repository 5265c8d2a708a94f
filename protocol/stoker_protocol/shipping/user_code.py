"""Finds the user's own modules that a job needs, and reads them."""

import importlib.machinery
import importlib.util
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from stoker_protocol.inspection import origins

MAX_BYTES = 256 << 20
MAX_FILES = 10_000

_CODE = (".py", ".so")
_RESOURCES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".txt")
_MAX_RESOURCE = 1 << 20
_MAX_ENTRIES = 2000  # a folder with more is data
_NEVER = {"__main__", *origins.EVERYWHERE}
# Far quicker than parsing, and a false match only ships one module more.
_IMPORT = re.compile(
    rb"(?:^|[;:])[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import\b|import[ \t]+([\w., \t]+))", re.M
)


class TooMuchCode(Exception):
    pass


def files_for(modules: Iterable[str]) -> dict[str, bytes]:
    """By path below the import root: those of `modules` that are the user's, and all that they import."""
    files: dict[str, bytes] = {}
    waiting = {name.partition(".")[0] for name in modules}
    seen = set(_NEVER)
    size = 0
    while waiting := waiting - seen:
        top = waiting.pop()
        seen.add(top)
        for name, path in _paths_of(top):
            content = files[name] = path.read_bytes()
            size += len(content)
            if size > MAX_BYTES or len(files) > MAX_FILES:
                raise TooMuchCode(
                    f"with {top!r}, its code is over {MAX_BYTES >> 20} MiB or {MAX_FILES:,} files. "
                    "Install that package on the trainer and the workers instead"
                )
            if name.endswith(".py"):
                waiting.update(_imported_by(content))
    return dict(sorted(files.items()))


def exists(module: str) -> bool:
    return _spec_of(module.partition(".")[0]) is not None


def _imported_by(content: bytes) -> Iterator[str]:
    lines = [line for line in content.split(b"\n") if b"import" in line]
    for source, names in _IMPORT.findall(b"\n".join(lines)):
        for name in (source or names).decode().split(","):
            if words := name.replace(".", " ").split():
                yield words[0]


def _spec_of(top: str) -> importlib.machinery.ModuleSpec | None:
    """Finding a top-level module runs none of it."""
    try:
        return importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None


def _paths_of(top: str) -> Iterator[tuple[str, Path]]:
    spec = _spec_of(top)
    if spec is None:
        return
    if spec.submodule_search_locations is not None:
        for folder in map(Path, spec.submodule_search_locations):
            if folder.is_dir() and not origins.is_installed(folder):
                yield from _package_paths(top, folder, resources=spec.has_location)
    elif (
        spec.has_location
        and spec.origin
        and (path := Path(spec.origin)).is_file()
        and not origins.is_installed(path)
    ):
        yield top + (".py" if path.suffix == ".py" else path.name[path.name.index(".") :]), path


def _package_paths(name: str, folder: Path, *, resources: bool, depth: int = 0) -> Iterator[tuple[str, Path]]:
    """Without an __init__.py, the folder may just share its name with a module, and gives only code."""
    with os.scandir(folder) as listing:
        entries = [entry for _, entry in zip(range(_MAX_ENTRIES + 1), listing, strict=False)]
    if depth > 16 or (len(entries) > _MAX_ENTRIES and not (folder / "__init__.py").exists()):
        return
    for entry in entries if len(entries) <= _MAX_ENTRIES else os.scandir(folder):
        if entry.name.startswith(".") or entry.name == "__pycache__" or not entry.name.isprintable():
            continue
        if entry.is_dir():
            if resources or entry.name.isidentifier():
                yield from _package_paths(
                    f"{name}/{entry.name}", Path(entry), resources=resources, depth=depth + 1
                )
        elif entry.is_file() and (
            entry.name.endswith(_CODE)
            or (resources and entry.name.endswith(_RESOURCES) and entry.stat().st_size <= _MAX_RESOURCE)
        ):
            yield f"{name}/{entry.name}", Path(entry)
