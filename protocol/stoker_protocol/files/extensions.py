"""What a file's name says of its format and its compression."""

from stoker_protocol.files.description import shown

_FORMATS = {
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("tar", "tgz"), "tar"),
}
_COMPRESSIONS = {"gz": "gzip", "tgz": "gzip", "zst": "zstd", "zstd": "zstd"}


def format_of(path: str) -> str | None:
    *others, last = _extensions(path)
    return _FORMATS.get(last) or (_FORMATS.get(others[-1]) if others and last in _COMPRESSIONS else None)


def compression_of(path: str) -> str | None:
    return _COMPRESSIONS.get(_extensions(path)[-1])


def is_splittable(path: str, format: str) -> bool:
    """Of Arrow's extensions only Feather's rules out a stream, which has no index."""
    if format == "arrow":
        return _extensions(path)[-1] == "feather"
    return format == "parquet" or (format == "jsonl" and not compression_of(path))


def _extensions(path: str) -> list[str]:
    return shown(path).rpartition("/")[2].lower().split(".")[1:] or [""]
