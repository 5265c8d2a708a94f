"""The hash behind every seed. It needs no NumPy, so the receiver can follow the shuffle too."""

import struct

import xxhash


def derive(purpose: str, *numbers: int) -> int:
    """64 bits from integers of up to 64 bits each. Users' batches follow them, so this is frozen."""
    return xxhash.xxh64_intdigest(purpose.encode() + struct.pack(f"<{len(numbers)}Q", *numbers))
