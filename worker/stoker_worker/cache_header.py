"""The first words of a cache's file, of which the server writes one. It has no NumPy, and so no `Cache`."""

import struct

from stoker_worker.writing import write_at

WORD = struct.Struct("q")
FREE, HALTED, FIRST_BUCKET = range(3)  # FREE has the offset at which the free space starts


def halt(fd: int, halted: bool) -> None:
    """While it is halted, a cache takes no more samples."""
    write_at(fd, WORD.pack(halted), HALTED * WORD.size)
