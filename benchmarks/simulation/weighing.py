"""The memory that the product's objects hold."""

import gc
import sys
from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import astuple


def weigh(*roots: object, without: Collection[object] = ()) -> int:
    """The bytes of all that `roots` lead to, short of code, the simulation's own objects and `without`."""
    seen, total, pending = {id(each) for each in without}, 0, list(roots)
    while pending:
        each = pending.pop()
        if id(each) in seen or callable(each) or type(each).__module__.startswith("benchmarks."):
            continue
        seen.add(id(each))
        total += sys.getsizeof(each)
        pending += astuple(each) if isinstance(each, Struct) else gc.get_referents(each)
    return total
