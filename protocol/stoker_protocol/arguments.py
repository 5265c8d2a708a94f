"""Checks of users' arguments that name the argument at fault."""

import math
import numbers
import operator
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200


def show(value: object) -> str:
    """A user's value for a message or a log line: short, and on one line."""
    text = _short.repr(value)
    return text if text.isprintable() else text.encode("unicode_escape").decode()


def integer(name: str, value: Any, low: int, high: int = 2**62) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {show(value)}")
    number = operator.index(value)
    if number < low:
        raise ValueError(f"{name} must be at least {low}, not {number}")
    if number > high:
        raise ValueError(f"{name} must be at most {high}, not {number}")
    return number


def seconds(name: str, value: Any, *, zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {show(value)}")
    number = float(value)
    if math.isnan(number) or number < 0 or (number == 0 and not zero):
        raise ValueError(f"{name} must be a positive number of seconds, not {number}")
    return number


def flag(name: str, value: Any) -> bool:
    """Takes NumPy's bools and the 0 or 1 of a command line too, but no "false", which is true."""
    if isinstance(value, numbers.Integral) or type(value).__name__ in ("bool", "bool_"):
        number = int(value)
        if number in (0, 1):
            return bool(number)
    raise TypeError(f"{name} must be True or False, not {show(value)}")


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {show(value)}")
    if not value:
        raise ValueError(f"{name} must not be empty")
    return str(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {show(value)}")
    return str(value)


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {show(value)}")


def environment(env: Any) -> dict[str, str]:
    if not isinstance(env, Mapping):
        raise TypeError(f"env must map names to strings, not {show(env)}")
    for name, value in env.items():
        # The value is not shown: it may be a secret.
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"env must map names to strings, but {show(name)} has a {type(value).__name__}")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env cannot set {show(name)}: it has an empty name, a name with '=', or a NUL")
    return dict(env)
