"""The base of everything that is sent."""

from msgspec import Struct


class Record(Struct, array_like=True, tag=True, gc=False):
    """Records form trees, so the cycle collector can skip them."""
