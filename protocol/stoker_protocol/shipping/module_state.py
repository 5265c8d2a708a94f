"""Makes a fresh interpreter see the user's modules as a fork would, as far as a job's code reads them.

A script may have set `config.MEAN`, which an import alone does not repeat.
"""

import contextlib
import enum
import inspect
import io
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from stoker_protocol.determinism import object_walk
from stoker_protocol.inspection import origins
from stoker_protocol.inspection.bytecode import all_names, global_names
from stoker_protocol.shipping import shared_objects
from stoker_protocol.shipping.pickler import JobPickler

Variable = tuple[Any, str, Any]  # a module or a class, a name, and its value


class WithVariables:
    """Unpickles as `value`, once the variables have been set."""

    def __init__(self, variables: list[Variable], value: Any) -> None:
        self._variables = variables
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _second, (_Assignments(self._variables), self._value)


def read_by(roots: dict[str, Any]) -> list[Variable]:
    """Those that can be pickled. Any other is as its module makes it."""
    held = [value for _, value in object_walk.walk(roots, into_large=True)]
    found = {(id(owner), name): (owner, name, vars(owner)[name]) for owner, name in _names(held)}
    with shared_objects.passing():
        return [each for each in found.values() if _is_setting(*each) and _pickles(each[2])]


def unimportable(modules: Iterable[str]) -> str | None:
    """One of the user's that was loaded by its path."""
    for name in sorted(filter(origins.is_users, set(modules) & sys.modules.keys() - {"__main__"})):
        path = getattr(sys.modules.get(name.rpartition(".")[0]), "__path__", None)
        if not any(finder.find_spec(name, path) for finder in sys.meta_path if hasattr(finder, "find_spec")):
            return name
    return None


def _names(held: list[Any]) -> Iterator[tuple[Any, str]]:
    for value in held:
        cls = type(value)
        if issubclass(cls, type) and _is_imported(value.__module__) and not issubclass(value, enum.Enum):
            yield from ((value, name) for name in vars(value) if "<locals>" not in value.__qualname__)
        elif cls is types.FunctionType and origins.is_users(value.__module__):
            names = global_names(value)
            if _is_imported(value.__module__) and vars(sys.modules[value.__module__]) is value.__globals__:
                yield from ((sys.modules[value.__module__], name) for name in names)
            for module in (value.__globals__[name] for name in names):
                if type(module) is types.ModuleType and _is_imported(module.__name__):
                    yield from ((module, name) for name in sorted(all_names(value) & vars(module).keys()))


def _is_imported(module: Any) -> bool:
    return module != "__main__" and module in sys.modules and origins.is_users(module)


def _is_setting(owner: Any, name: str, value: Any) -> bool:
    """Not a definition, nor a sentinel, whose identity is all that it has."""
    if name.startswith(("__", "_abc_")) or type(value) is object or inspect.ismodule(value):
        return False
    if isinstance(owner, type):
        return not hasattr(type(value), "__get__") and not isinstance(value, type)
    return getattr(value, "__name__", None) != name or getattr(value, "__module__", None) == "__main__"


def _pickles(value: Any) -> bool:
    with contextlib.suppress(Exception):
        JobPickler(io.BytesIO()).dump(value)
        return True
    return False


class _Assignments:
    def __init__(self, variables: list[Variable]) -> None:
        self._variables = variables

    def __reduce__(self) -> tuple[Any, ...]:
        return _assign, (self._variables,)


def _assign(variables: list[Variable]) -> None:
    for owner, name, value in variables:
        setattr(owner, name, value)


def _second(_: None, value: Any) -> Any:
    return value
