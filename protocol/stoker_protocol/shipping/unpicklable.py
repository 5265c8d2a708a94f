"""Finds the attribute that keeps a job from being pickled."""

import contextlib
import functools
import inspect
import itertools
import os
import types
from collections.abc import Iterator
from typing import Any, BinaryIO

from stoker_protocol.arguments import show
from stoker_protocol.arrays import IMMUTABLE
from stoker_protocol.inspection.bytecode import global_names
from stoker_protocol.shipping.pickler import JobPickler
from stoker_protocol.sources import Job

_MAX_DEPTH = 32
_MAX_TRIES = 100_000


def culprit(job: Job) -> str | None:
    """The path to the innermost thing that cannot be pickled, if there is one."""
    path = ""
    chain: list[Any] = [job]
    with open(os.devnull, "wb") as nowhere:
        while len(chain) < _MAX_DEPTH:
            parts = itertools.islice(_parts(chain[-1]), _MAX_TRIES)
            found = next((part for part in parts if not _pickles(part[1], chain, nowhere)), None)
            if found is None:
                break
            path += found[0]
            chain.append(found[1])
    return f"{path.removeprefix('.')} (a {type(chain[-1]).__name__})" if path else None


def _pickles(value: Any, ancestors: list[Any], file: BinaryIO) -> bool:
    """Ancestors count as pickled, or a reference back to one would take the blame."""
    if type(value) in IMMUTABLE:
        return True

    class Pickler(JobPickler):
        def persistent_id(self, part: Any) -> int | None:
            return 0 if any(part is ancestor for ancestor in ancestors) else None

    try:
        Pickler(file).dump(value)
    except Exception:
        return False
    return True


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"[{show(key)}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, types.MethodType):
        yield ".__self__", value.__self__
    elif isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield f".<closure>.{name}", cell.cell_contents
        yield from ((f".<globals>.{name}", value.__globals__[name]) for name in global_names(value))
    elif isinstance(value, type):
        yield from (
            (f".{name}", item) for name, item in vars(value).items() if not inspect.isdatadescriptor(item)
        )
    else:
        with contextlib.suppress(Exception):
            state = value.__getstate__()
            for attributes in state if isinstance(state, tuple) else (state,):
                if isinstance(attributes, dict):
                    yield from ((f".{name}", item) for name, item in attributes.items())
        yield ".__class__", type(value)
