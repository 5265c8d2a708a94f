"""The hash behind every seed. It needs no NumPy, so the receiver can follow the shuffle too."""

import struct
from collections.abc import Callable

import xxhash


def derive(purpose: str, *numbers: int) -> int:
    """64 bits from integers of up to 64 bits each. Users' batches follow them, so this is frozen."""
    return xxhash.xxh64_intdigest(purpose.encode() + struct.pack(f"<{len(numbers)}Q", *numbers))


def deriver(*numbers: int) -> Callable[[str, int], int]:
    """A quicker `derive`, for a purpose and one number that follows these."""
    head, digest = struct.pack(f"<{len(numbers)}Q", *numbers), xxhash.xxh64_intdigest
    return lambda purpose, last: digest(purpose.encode() + head + last.to_bytes(8, "little"))
