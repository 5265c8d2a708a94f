"""The user's objects that have a `set_epoch`, and where they keep what it tells them."""

import contextlib
import inspect
import operator
import re
from collections.abc import Iterable
from typing import Any

from stoker_protocol.inspection.bytecode import all_names, assigned_names
from stoker_protocol.inspection.traits import is_synchronized, wrapped_by

_EPOCH = re.compile(
    r"_*((cur|curr|current|shared)_)?epoch(_?(id|idx|index|num|number|value))?", re.IGNORECASE
)


def of(thing: Any) -> list[Any]:
    thing = thing.__self__ if inspect.ismethod(thing) else thing
    if callable(getattr(thing, "set_epoch", None)):
        return [thing]
    if type(thing).__module__ == "stoker_protocol.pipeline":  # any other tells each source of its own laps
        return of_pipeline_source(thing._plan.sources[0]) if thing._plan.indexed else []
    return [owner for inner in wrapped_by(thing) for owner in of(inner)]


def of_pipeline_source(source: Any) -> list[Any]:
    return among([source.origin, *(getattr(step, "fn", None) for step in source.steps)])


def among(things: Iterable[Any]) -> list[Any]:
    return list({id(owner): owner for thing in things for owner in of(thing)}.values())


def attributes_of(owner: Any) -> dict[str, Any]:
    """Those that its `set_epoch`, or a method which that calls, names."""
    return _held(owner, {name for method in _methods(owner) for name in all_names(method)})


def assigned_in(owner: Any) -> dict[str, Any]:
    """Of those, the ones that it assigns to."""
    return _held(owner, {name for method in _methods(owner) for name in assigned_names(method)})


def holders_in(owner: Any) -> list[Any]:
    """Of those, the ones whose name says that they are the epoch."""
    return [value for name, value in attributes_of(owner).items() if _EPOCH.fullmatch(name)]


def numbers_in(owner: Any) -> list[int]:
    numbers = []
    for value in holders_in(owner):
        with contextlib.suppress(TypeError, AttributeError):
            # Without its lock, which an executor may hold.
            plain = value.get_obj().value if is_synchronized(value) else value
            numbers.append(operator.index(plain))
    return numbers


def _methods(owner: Any) -> list[Any]:
    first = getattr(type(owner), "set_epoch", None)
    if not inspect.isfunction(first):
        return []
    return [
        first,
        *filter(inspect.isfunction, (getattr(type(owner), name, None) for name in all_names(first))),
    ]


def _held(owner: Any, names: set[str]) -> dict[str, Any]:
    attributes = getattr(owner, "__dict__", {})
    return {name: attributes[name] for name in sorted(names) if name in attributes}
