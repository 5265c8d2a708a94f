"""What a user's object can do, judged without calling it."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any


def is_iterable(value: Any) -> bool:
    return isinstance(value, Iterable) or hasattr(type(value), "__getitem__")


def is_one_shot(value: Any) -> bool:
    """Whether it is an iterator that cannot start again. One with its own `__iter__` may reset there."""
    return isinstance(value, Iterator) and not inspect.isfunction(type(value).__iter__)


def is_generator_function(value: Any) -> bool:
    if not callable(value):
        return False
    return any(map(inspect.isgeneratorfunction, (value, inspect.unwrap(value), type(value).__call__)))


def restores_state(thing: Any) -> bool:
    """Whether it may keep its set-up in `__setstate__`. That of a data container only copies the data."""
    method = getattr(type(thing.__self__ if inspect.ismethod(thing) else thing), "__setstate__", None)
    return inspect.isfunction(method) and not method.__module__.startswith(
        ("numpy.", "pandas.", "torch._tensor")
    )


def pickles_plainly(cls: Any) -> bool:
    """Whether all that an object of this class holds is its attributes."""
    return (
        cls.__reduce_ex__ is object.__reduce_ex__
        and cls.__reduce__ is object.__reduce__
        and cls.__new__ is object.__new__
    )


def wrapped_by(source: Any) -> list[Any]:
    """The datasets inside torch's Subset or ConcatDataset, which pass on nothing but keys."""
    if type(source).__module__ != "torch.utils.data.dataset":
        return []
    return [source.dataset] if type(source).__name__ == "Subset" else list(getattr(source, "datasets", ()))


def takes_whole_batches(source: Any) -> bool:
    """A Subset has `__getitems__` whether or not its dataset does."""
    return callable(getattr(source, "__getitems__", None)) and all(
        map(takes_whole_batches, wrapped_by(source))
    )


def is_synchronized(value: Any) -> bool:
    """A `multiprocessing.Value` or `Array`."""
    return issubclass(
        type(value), getattr(sys.modules.get("multiprocessing.sharedctypes"), "SynchronizedBase", ())
    )
