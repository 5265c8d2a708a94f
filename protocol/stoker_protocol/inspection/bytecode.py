"""The names that a function's code uses."""

import dis
import functools
import types
from collections.abc import Iterator


def global_names(function: types.FunctionType) -> list[str]:
    """The globals that a function reads: those that go along when it is pickled by value."""
    return [name for name in _read(function.__code__) if name in function.__globals__]


def all_names(function: types.FunctionType) -> set[str]:
    """Attributes as well."""
    return {name for code in _nested(function.__code__) for name in code.co_names}


def assigned_names(function: types.FunctionType) -> set[str]:
    """The attributes that it assigns to."""
    steps = (step for code in _nested(function.__code__) for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


@functools.lru_cache(4096)
def _read(outer: types.CodeType) -> list[str]:
    steps = (step for code in _nested(outer) for step in dis.get_instructions(code))
    return sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def imported_names(code: types.CodeType) -> list[str]:
    """The modules that it imports when it runs."""
    return [
        step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME" and step.argval
    ]
