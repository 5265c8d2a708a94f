"""Names a job for a cluster, and packs it: at once or, if it has a key, only when a worker lacks it."""

import argparse
import enum
import functools
import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stoker_protocol import holdings, imported, origins, user_code
from stoker_protocol.arrays import IMMUTABLE
from stoker_protocol.channel import Channel
from stoker_protocol.culprit import culprit
from stoker_protocol.faults import fault_of
from stoker_protocol.messages import Broken, Fault, Manifest, Offer, Shipment
from stoker_protocol.pickling import JobPickler
from stoker_protocol.shipment import Pickled, digest_of
from stoker_protocol.sources import Callback, Factory, Job, Streams, callback_of, name_of


def offer(
    receiver: Channel[Any], job: Job, key: str | None, ship: Sequence[str]
) -> Callable[[], None] | None:
    """Sends an Offer and, without a key, the Shipment. With one, returns the function that answers a Pack."""
    job = replace(job, source=_by_name(job.source))
    try:
        pickled = Pickled(job) if key is None else None
        modules = set(ship)
        parts = {
            "collate": _digest(job.collate, modules, job.source),
            "worker_init": _digest(job.worker_init, modules, job.source),
        }
        if job.caching:
            parts["cache"] = _digest([job.caching.then, job.caching.memory], modules, job.source)
        if job.env:
            parts["env"] = digest_of([ascii(sorted(job.env.items())).encode()])
        if pickled:
            parts["source"] = pickled.source_digest
            modules |= pickled.modules
        else:
            parts["key"] = _digest(key, modules, None)
            parts["source's code"] = _digest(_code_of(job.source), modules, job.source, code_only=True)
        if isinstance(job.source, Factory) and isinstance(job.source.target, str):
            modules.add(job.source.target.partition(":")[0])
        files = user_code.files_for(modules)
    except Exception as error:
        receiver.send(Broken(unshippable(job, error)))
        return None
    code = {name: digest_of([content]) for name, content in files.items()}
    manifest = Manifest(name_of(job.source), parts, code, imported.libraries(), variables_for(job.source))
    receiver.send(Offer(manifest, job.env))

    def pack() -> None:
        try:
            whole = pickled or Pickled(job)
            # The pickle of a keyed source may need modules that the bounded search did not come across.
            fd = whole.write(user_code.files_for(whole.modules - modules) | files)
        except Exception as error:
            receiver.send(Broken(unshippable(job, error)))
            return
        with open(fd, "rb"):
            receiver.send(Shipment(whole.digest), fds=[fd])

    return pack() if pickled else pack  # type: ignore[func-returns-value]


def unshippable(job: Job, error: Exception) -> Fault:
    if isinstance(error, user_code.TooMuchCode):
        return Fault(f"cannot be shipped: {error}")
    blame = culprit(job)
    fault = fault_of(error, f"cannot be pickled, because of {blame}:" if blame else "cannot be shipped:")
    if blame:
        fault.summary += ". Leave that out in __getstate__, or build the source with stoker.Factory"
    return fault


def variables_for(source: Any) -> dict[str, str]:
    """A Factory sets up in the worker alone, so only its modules' constants should be the trainer's."""
    variables = imported.variables()
    if not isinstance(source, Factory):
        return variables
    return {name: digest for name, digest in variables.items() if name.rpartition(".")[2].isupper()}


def _by_name(source: Any) -> Any:
    """A Factory is the same job whether its target is given by name or not, and whatever its `length`."""
    if not isinstance(source, Factory):
        return source
    target = source.target
    module, name = getattr(target, "__module__", "__main__"), getattr(target, "__qualname__", "")
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is target:
        target = f"{module}:{name}"
    return Factory(target, source.args, source.kwargs)


def _code_of(source: Any) -> list[Any]:
    """What a key does not vouch for: the source's kind, and the classes and functions that it holds."""
    thing = callback_of(source)
    found: list[Any] = [type(source), thing if isinstance(thing, str) else None]
    if isinstance(source, Callback | Streams):
        found.append({name: value for name, value in vars(source).items() if name != "fn"})
    if isinstance(source, Factory):
        found += [source.args, source.kwargs]
    held = holdings.walk({"source": source}, into_large=True)
    return found + [
        value
        for _, value in held
        if isinstance(value, type | types.FunctionType)
        and (value is thing or origins.is_users(value.__module__))
    ]


def _digest(value: Any, modules: set[str], source: Any, *, code_only: bool = False) -> str:
    """Of a pickle that leaves `source` out and, with `code_only`, all data but settings and small arrays."""
    own = callback_of(source)
    left_out = [thing for thing in (source, own) if thing is not None and not isinstance(thing, _CODE)]

    class Pickler(JobPickler):
        def persistent_id(self, part: Any) -> Any:
            if any(part is thing for thing in left_out) or (code_only and _is_data(part, value)):
                return type(part).__name__
            return super().persistent_id(part)

    stream = io.BytesIO()
    pickler = Pickler(stream, {} if code_only else {"collate": value})
    pickler.dump(value)
    modules |= pickler.modules
    return digest_of([stream.getbuffer(), *pickler.buffers])


_CODE = (
    type,
    str,
    types.FunctionType,
    types.ModuleType,
    types.CodeType,
    types.CellType,
    types.BuiltinFunctionType,
)


_SMALL_BYTES = 64 << 10
# What scripts keep their settings in, and what the pickles of those are made of.
_SETTINGS = (
    *(os.PathLike, argparse.Namespace, types.SimpleNamespace, enum.Enum, range),
    *(np.generic, np.dtype, pickle.PickleBuffer, functools.cached_property, type(functools.cache(id))),
)


def _is_data(part: Any, root: Any) -> bool:
    if type(part) in (list, tuple, dict, set, frozenset):
        return len(part) > holdings.MAX_ITEMS and part is not root
    if type(part) is np.ndarray:
        return bool(part.nbytes > _SMALL_BYTES or part.dtype.hasobject)
    if isinstance(part, _SETTINGS):
        return False
    wrappers = (staticmethod, classmethod, property)
    ours = type(part).__module__ == JobPickler.__module__
    return not (type(part) in IMMUTABLE or isinstance(part, _CODE + wrappers) or ours)
