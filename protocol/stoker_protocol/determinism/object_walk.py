"""A bounded walk over what the user's code holds, to find generators and things that do not survive a fork.

An object's path names it in seeds, so the walk must find the same paths in a fork, after a pickle and inline.
"""

import contextlib
import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker_protocol.arrays import IMMUTABLE
from stoker_protocol.inspection.bytecode import all_names, global_names

MAX_DEPTH = 12
MAX_OBJECTS = 20_000
MAX_ITEMS = 256
DATA = frozenset({list, tuple, dict, np.ndarray})  # most of what a walk finds

# Whose objects lead to the whole process, or hold only data.
_CLOSED = frozenset(
    {"logging", "threading", "multiprocessing", "concurrent", "asyncio", "typing", "numpy", "pandas"}
    | {"_pytest", "unittest", "IPython", "ipykernel", "zmq", "tqdm", "random", "socket", "weakref"}
)
# Whose classes and functions keep no generator of their own, and would use up the walk.
_LIBRARIES = _CLOSED.union(
    sys.stdlib_module_names,
    {"stoker", "stoker_protocol", "stoker_worker", "pytest", "hypothesis", "psutil", "PIL", "cv2", "h5py"},
    {"torch", "torchvision", "torchaudio", "jax", "tensorflow", "scipy", "sklearn", "skimage", "pyarrow"},
    {"datasets", "transformers", "tokenizers", "pydantic", "boto3", "botocore", "fsspec", "requests"},
)


def walk(roots: dict[str, Any], *, into_large: bool = False) -> Iterator[tuple[str, Any]]:
    """Each object once, by its shortest path. It runs none of the user's code.

    With `into_large`, it looks at the first items of a large container rather than at none.
    """
    queue = deque((name, value, 0) for name, value in roots.items())
    seen = {id(value): value for value in roots.values()}
    while queue:
        path, value, depth = queue.popleft()
        yield path, value
        if depth == MAX_DEPTH:
            continue
        for step, child in _children(value, into_large):
            if type(child) not in IMMUTABLE and id(child) not in seen and len(seen) < MAX_OBJECTS:
                seen[id(child)] = child
                queue.append((path + step, child, depth + 1))


def _children(value: Any, into_large: bool) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    if cls is np.ndarray:
        return
    if issubclass(cls, list | tuple | dict):
        base: Any = next(base for base in (list, tuple, dict) if issubclass(cls, base))
        if into_large or base.__len__(value) <= MAX_ITEMS:
            items = dict.values(value) if base is dict else base.__iter__(value)
            yield from (
                (f"[{number}]", item) for number, item in enumerate(list(itertools.islice(items, MAX_ITEMS)))
            )
    if cls is types.FunctionType:
        yield from _function_children(value)
    elif cls is types.MethodType:
        yield from ((".__self__", value.__self__), (".__func__", value.__func__))
    elif cls is types.BuiltinMethodType:
        yield ".__self__", value.__self__
    elif issubclass(cls, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif cls in (staticmethod, classmethod):
        yield ".__func__", value.__func__
    elif cls is property:
        yield ".fget", value.fget
    elif issubclass(cls, type):
        if _may_hold_generators(value.__module__):
            yield from ((f".{name}", item) for name, item in sorted(vars(value).items()))
            yield from ((f".{base.__name__}", base) for base in value.__bases__)
    elif cls is not types.ModuleType and str(cls.__module__).partition(".")[0] not in _CLOSED:
        yield from _attributes(value)
        yield ".__class__", cls


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        held = object.__getattribute__(value, "__dict__")
        if len(held) <= MAX_OBJECTS:
            found.update((name, item) for name, item in held.items() if type(name) is str)
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            for name, member in vars(base).items():
                if type(member) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        found[name] = member.__get__(value)
    return ((f".{name}", found[name]) for name in sorted(found))


def _function_children(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            yield f".{name}", cell.cell_contents
    yield from ((f".defaults[{number}]", item) for number, item in enumerate(function.__defaults__ or ()))
    yield from ((f".{name}", item) for name, item in sorted((function.__kwdefaults__ or {}).items()))
    if _may_hold_generators(function.__module__):
        for name in global_names(function):
            held = function.__globals__[name]
            yield f".{name}", held
            if type(held) is types.ModuleType and _may_hold_generators(held.__name__):
                used = sorted(all_names(function) & vars(held).keys())
                yield from ((f".{name}.{attribute}", vars(held)[attribute]) for attribute in used)


def _may_hold_generators(module: object) -> bool:
    """The user's package counts whether or not it is installed, or installing it would change batches."""
    return not isinstance(module, str) or module == "__main__" or module.partition(".")[0] not in _LIBRARIES
