"""The arguments of `stoker.read`, and the words in which errors name a file."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from stoker_protocol.arguments import choice, integer, show, text

FORMATS = ("parquet", "arrow", "jsonl", "tar")
DEFAULT_CACHE_BYTES = 10 << 30
MAX_RECORD_BYTES = 256 << 20

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_COLUMNS_SHOWN = 30


class BadFile(Exception):
    """A file cannot be listed or read. The message is a whole clause, with the file's name and the cause."""


@dataclass(frozen=True, repr=False)
class Files:
    paths: tuple[str, ...]
    format: str | None
    columns: tuple[str, ...] | None
    storage_options: dict[str, Any]
    cache: str | None
    cache_bytes: int

    def __repr__(self) -> str:
        options = ", ".join(f"{name!r}: ..." for name in self.storage_options)
        return (
            f"Files(paths={tuple(map(shown, self.paths))}, format={self.format!r}, columns={self.columns}, "
            f"storage_options={{{options}}}, cache={self.cache!r}, cache_bytes={self.cache_bytes})"
        )


def checked(paths: Any, format: Any, columns: Any, storage_options: Any, cache: Any) -> Files:
    return Files(
        _paths(paths),
        None if format is None else choice("format", format, FORMATS),
        None if columns is None else _columns(columns),
        {} if storage_options is None else _options(storage_options),
        *_cache(cache),
    )


def scheme_of(path: str) -> str:
    """Empty for a local path."""
    return match[1].lower() if (match := _URL.match(path)) else ""


def is_http(path: str) -> bool:
    return scheme_of(path) in ("http", "https")


def shown(path: str) -> str:
    """Without a URL's password and query. In a store's URL, a `?` with no `=` after it is a wildcard."""
    if not scheme_of(path):
        return path
    if is_http(path):
        return re.sub(r"://[^/]*@", "://", path.partition("?")[0], count=1)
    return re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", re.sub(r"\?[^/]*=.*", "", path), count=1)


def quoted(path: str) -> str:
    return repr(shown(path))


def too_large(record: str) -> BadFile:
    return BadFile(f"{record} is larger than the {MAX_RECORD_BYTES >> 20} MiB that a record may have")


def lacks_column(subject: str, column: str, present: Iterable[str]) -> BadFile:
    names = list(present)
    listed = ", ".join(map(show, names[:_COLUMNS_SHOWN])) or "none"
    more = f" and {len(names) - _COLUMNS_SHOWN} more" if len(names) > _COLUMNS_SHOWN else ""
    return BadFile(f"{subject} has no column {column!r}: it has {listed}{more}")


def _paths(paths: Any) -> tuple[str, ...]:
    if isinstance(paths, str | os.PathLike):
        return (_path("paths", paths),)
    if isinstance(paths, set | frozenset):
        raise TypeError("paths must have an order, which a set lacks: pass sorted(paths)")
    if isinstance(paths, bytes | Mapping) or not isinstance(paths, Iterable):
        raise TypeError(f"paths must be a path, a URL or a list of them, not {_kind(paths)}")
    entries = tuple(_path(f"paths[{index}]", path) for index, path in enumerate(paths))
    if not entries:
        raise ValueError("paths must not be empty")
    return entries


def _path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a Path, not {_kind(value)}")
    path = text(name, os.fsdecode(value))
    if "\0" in path:
        raise ValueError(f"{name} must not have a NUL in it")
    scheme = scheme_of(path)
    if scheme == "file":
        path = path[len("file://") :]
    elif scheme:
        return scheme + path[len(scheme) :]
    return os.path.abspath(os.path.expanduser(path))


def _columns(columns: Any) -> tuple[str, ...]:
    if isinstance(columns, str | bytes | set | frozenset) or not isinstance(columns, Iterable):
        raise TypeError(f"columns must be a list of names, not {show(columns)}")
    names = tuple(text(f"columns[{index}]", name) for index, name in enumerate(columns))
    if not names:
        raise ValueError("columns must not be empty: pass None for all of them")
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise ValueError(f"columns has {name!r} more than once")
    return names


def _options(options: Any) -> dict[str, Any]:
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise TypeError(f"storage_options must be a dict whose keys are strings, not this {_kind(options)}")
    return dict(options)


def _cache(cache: Any) -> tuple[str | None, int]:
    limit: Any = DEFAULT_CACHE_BYTES
    if cache is None:
        return None, limit
    if isinstance(cache, tuple | list) and len(cache) == 2:
        cache, limit = cache
        if isinstance(limit, float) and limit.is_integer():  # such as 50e9
            limit = int(limit)
    if not isinstance(cache, str | os.PathLike):
        raise TypeError(f"cache must be a folder, or a folder and a limit in bytes, not {show(cache)}")
    folder = _path("cache", cache)
    if scheme_of(folder):
        raise ValueError(f"cache must be a local folder, not {quoted(folder)}")
    return folder, integer("cache's limit in bytes", limit, 1)


def _kind(value: object) -> str:
    """The value itself may hold a secret."""
    return type(value).__name__
