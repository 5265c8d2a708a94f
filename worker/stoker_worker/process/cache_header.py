"""A cache's file and its first words, as the server sees them. It has no NumPy, and so no `Cache`."""

import logging
import os
import struct

from stoker_protocol.messages.tasks import Notice
from stoker_protocol.ring import memfd
from stoker_protocol.ring.memfd import write_at
from stoker_protocol.system import machine

WORD = struct.Struct("q")
FREE, HALTED, FIRST_BUCKET = range(3)  # FREE has the offset at which the free space starts


def create(room: int) -> int:
    """A sparse file, whose size is the most that its cache may take."""
    return memfd.create("cache", min(room, machine.largest_file()))


def shortfall(asked: int | None, room: int) -> Notice | None:
    most = min(room, machine.largest_file())
    reason = "for the memory that there is" if most == room else "by `ulimit -f`"
    text = f"its cache is limited to {most >> 20:,} MiB, {reason}"
    return Notice(logging.WARNING, text) if (asked or 0) > most else None


def used_bytes(fd: int) -> int:
    return memfd.used_bytes(fd, *WORD.unpack(os.pread(fd, WORD.size, FREE * WORD.size)))


def halt(fd: int, halted: bool) -> None:
    """While it is halted, a cache takes no more samples."""
    write_at(fd, WORD.pack(halted), HALTED * WORD.size)
