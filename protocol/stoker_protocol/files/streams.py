"""Opens a file's bytes, wherever they lie, and decompresses them."""

import gzip
import io
from typing import BinaryIO, cast

from stoker_protocol.files.description import BadFile, Files, quoted, scheme_of
from stoker_protocol.files.extensions import compression_of
from stoker_protocol.files.local import LocalFile
from stoker_protocol.files.packages import ZSTD, imported
from stoker_protocol.files.remote import RemoteFile
from stoker_protocol.messages.windows import File

RawFile = LocalFile | RemoteFile

_BUFFER_BYTES = 32 << 10
_MAGIC = {b"\x1f\x8b\x08": ".gz", b"\x28\xb5\x2f\xfd": ".zst"}


def open_raw(files: Files, file: File) -> RawFile:
    return RemoteFile(files, file) if scheme_of(file.path) else LocalFile(file)


def stream_of(raw: RawFile, file: File, offset: int) -> BinaryIO:
    """The decompressed bytes from `offset` on."""
    compression = compression_of(file.path)
    stream: BinaryIO = io.BufferedReader(raw, _BUFFER_BYTES)
    if compression and not file.size:
        raise EOFError("it is empty")
    if compression == "gzip":
        stream = io.BufferedReader(cast(io.RawIOBase, gzip.GzipFile(fileobj=stream)), _BUFFER_BYTES)
    elif compression == "zstd":
        stream = io.BufferedReader(imported(ZSTD, file.path).ZstdFile(stream), _BUFFER_BYTES)
    if offset:
        stream.seek(offset)
    return stream


def refuse_compressed(first_bytes: bytes, file: File) -> None:
    for magic, extension in _MAGIC.items():
        if first_bytes.startswith(magic):
            raise BadFile(f"{quoted(file.path)} is compressed, so its name must end in {extension}")
