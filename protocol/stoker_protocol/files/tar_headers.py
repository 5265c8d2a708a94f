"""Parses the headers of ustar, PAX and GNU archives, in a tenth of the time that `tarfile` takes."""

import zlib
from collections.abc import Iterator
from typing import BinaryIO

from stoker_protocol.files.description import BadFile, quoted
from stoker_protocol.files.streams import refuse_compressed
from stoker_protocol.messages.windows import File

# The offset of its first header, its name and its size
Member = tuple[int, bytes, int]

BLOCK_BYTES = 512
_ZEROS = bytes(BLOCK_BYTES)
_MAX_EXTENDED_BYTES = 1 << 20
_ADLER_MODULUS = 65521
_REGULAR, _EXTENDED, _PAX, _LONG_NAME, _FOLDERS = b"0\x007", b"xXgLKV", b"xX", b"L", b"5D"
_OTHERS = {b"1": "a hard link", b"2": "a symbolic link", b"S": "a sparse file"}


def members(stream: BinaryIO, file: File, offset: int) -> Iterator[Member]:
    """The regular files. Each is yielded with the stream at its content, which may be read or left.

    Reading goes on past the zeros that end an archive, since `cat` may have put another one there.
    """
    first, ended = offset, False
    extended: dict[bytes, bytes] = {}
    while True:
        header = stream.read(BLOCK_BYTES)
        if not offset:
            refuse_compressed(header, file)
        if header == _ZEROS:
            first = offset = offset + BLOCK_BYTES
            ended = True
            continue
        if len(header) < BLOCK_BYTES:
            if ended and not any(header):
                return
            raise EOFError("it ends before the archive does")
        ended, kind = False, header[156:157]
        try:
            size = _checked_size(header)
            if kind in _EXTENDED:
                offset += BLOCK_BYTES + _read_extended(stream, kind, size, extended)
                continue
            if b"size" in extended:
                size = _natural(extended[b"size"], 10)
        except ValueError:
            raise BadFile(f"{quoted(file.path)} has no valid tar header at byte {offset}") from None
        name = extended.get(b"path") or _name(header)
        offset += BLOCK_BYTES
        if b"sparse" in extended:
            kind, name = b"S", extended.get(b"GNU.sparse.name", name)
        if kind in _REGULAR and not name.endswith(b"/"):
            yield first, name, size
        elif kind not in _REGULAR + _FOLDERS:
            what = _OTHERS.get(kind, "not a regular file")
            raise BadFile(f"{decoded(name)!r} in {quoted(file.path)} is {what}, which cannot be read")
        if kind != b"5":
            offset += size + -size % BLOCK_BYTES
        stream.seek(offset)
        first = offset
        extended.clear()


def decoded(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def _checked_size(header: bytes) -> int:
    # The low half of Adler-32 is one more than the sum of the bytes. The checksum's own count as spaces.
    field = header[148:156]
    total = (zlib.adler32(header) & 0xFFFF) - (zlib.adler32(field) & 0xFFFF) + 8 * ord(" ")
    if (total - int(field.strip(b"\0 "), 8)) % _ADLER_MODULUS:
        raise ValueError
    if header[124] == 0x80:
        return int.from_bytes(header[125:136])
    return _natural(header[124:136].strip(b"\0 ") or b"0", 8)


def _natural(digits: bytes, base: int) -> int:
    if not digits.isdigit():
        raise ValueError
    return int(digits, base)


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _read_extended(stream: BinaryIO, kind: bytes, size: int, fields: dict[bytes, bytes]) -> int:
    """Adds what the header says of the next member to `fields`, and returns how many bytes it took."""
    if size > _MAX_EXTENDED_BYTES:
        raise ValueError
    padded = size + -size % BLOCK_BYTES
    content = stream.read(padded)
    if len(content) < padded:
        raise EOFError("it ends within a header")
    if kind == _LONG_NAME:
        fields[b"path"] = content[:size].partition(b"\0")[0]
    start = 0
    while kind in _PAX and start < size:
        space = content.index(b" ", start)
        stop = start + int(content[start:space])
        if not space < stop <= size:
            raise ValueError
        key, _, value = content[space + 1 : stop - 1].partition(b"=")
        if key in (b"path", b"size", b"GNU.sparse.name"):
            fields[key] = value
        if key.startswith(b"GNU.sparse."):
            fields[b"sparse"] = b""
        start = stop
    return padded
