"""The user's objects that have a `set_epoch`, and where they keep what it tells them."""

import contextlib
import inspect
import operator
from collections.abc import Iterable
from typing import Any

from stoker_protocol import shared_objects
from stoker_protocol.code import all_names
from stoker_protocol.traits import wrapped_by


def of(thing: Any) -> list[Any]:
    thing = thing.__self__ if inspect.ismethod(thing) else thing
    if callable(getattr(thing, "set_epoch", None)):
        return [thing]
    return [owner for inner in wrapped_by(thing) for owner in of(inner)]


def among(things: Iterable[Any]) -> list[Any]:
    return list({id(owner): owner for thing in things for owner in of(thing)}.values())


def attributes_of(owner: Any) -> dict[str, Any]:
    """Those that its `set_epoch`, or a method which that calls, names."""
    names = {"set_epoch"}
    for _ in range(2):
        methods = [getattr(type(owner), name, None) for name in names]
        names = names.union(*(all_names(method) for method in methods if inspect.isfunction(method)))
    attributes = getattr(owner, "__dict__", {})
    return {name: attributes[name] for name in sorted(names) if name in attributes}


def holders_in(owner: Any) -> list[Any]:
    """Of those, the ones that are named for the epoch."""
    return [value for name, value in attributes_of(owner).items() if "epoch" in name.lower()]


def numbers_in(owner: Any) -> list[int]:
    numbers = []
    for value in holders_in(owner):
        with contextlib.suppress(TypeError, AttributeError):
            # Without its lock, which an executor may hold.
            plain = value.get_obj().value if shared_objects.is_synchronized(value) else value
            numbers.append(operator.index(plain))
    return numbers
