"""The index of a job's file, and the code in it. The server reads these, so nothing here unpickles."""

import os
import struct

import msgspec

FOOTER = struct.Struct("<Q")


def index_of(fd: int) -> list[tuple[int, int]]:
    """Where each section starts, and its size."""
    end = os.fstat(fd).st_size - FOOTER.size
    (start,) = FOOTER.unpack(_read(fd, end, FOOTER.size))
    return msgspec.msgpack.decode(_read(fd, start, end - start), type=list[tuple[int, int]])


def code_in(fd: int) -> dict[str, bytes]:
    """Raises ValueError if the file is damaged."""
    try:
        return msgspec.msgpack.decode(_read(fd, *index_of(fd)[-1]), type=dict[str, bytes])
    except (msgspec.DecodeError, IndexError, RecursionError) as error:
        raise ValueError(f"the job's file is damaged: {error}") from None


def _read(fd: int, start: int, size: int) -> bytes:
    if not 0 <= start <= start + size <= os.fstat(fd).st_size:
        raise ValueError("the job's file is damaged: a section lies outside it")
    return os.pread(fd, size, start)
