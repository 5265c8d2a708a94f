"""Writes to shared memory that is not mapped here."""

import os


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    """It leaves the descriptor's own offset alone, which other processes share."""
    view = memoryview(data)
    while len(view):
        count = os.pwrite(fd, view, offset)
        view, offset = view[count:], offset + count
