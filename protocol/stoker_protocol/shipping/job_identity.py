"""When two jobs are the same, so that one set-up may serve both. One rule holds here and on a cluster:

- The code counts, as do the collate, `worker_init`, `env`, a Cached's `then`, and a Factory's arguments.
- Without a key, so does all that the source holds.
- A key vouches for what the source holds, and for large values that its code reads. Small ones still count.

All of that counts by its content, as a digest of its pickle.
"""

import argparse
import contextlib
import functools
import io
import os
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from stoker_protocol.adapting import Adapter
from stoker_protocol.arrays import IMMUTABLE, is_tensor
from stoker_protocol.determinism import object_walk
from stoker_protocol.files.description import Files
from stoker_protocol.inspection import origins
from stoker_protocol.inspection.bytecode import all_names, global_names
from stoker_protocol.shipping import shared_objects
from stoker_protocol.shipping.job_file import digest_of
from stoker_protocol.shipping.pickler import JobPickler
from stoker_protocol.sources import Callback, Factory, Job, Streams, callback_of, originals_of
from stoker_protocol.steps.description import Source, plan_of

# The most objects and bytes of a value that a key leaves to count, and of a Factory without a key that is
# worth comparing before a fork.
_SMALL = 2000, 80 << 10
_COMPARABLE = 20_000, 16 << 20
_CONTAINERS = (list, tuple, dict, set, frozenset)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_CODE = (
    *(type, types.FunctionType, types.ModuleType, types.CodeType, types.CellType, types.BuiltinFunctionType),
    *(staticmethod, classmethod, property, functools.cached_property, type(functools.cache(id))),
)


class TooLarge(Exception):
    pass


@dataclass(frozen=True)
class Identity:
    parts: tuple[Any, ...]
    objects: list[Any] = field(compare=False)  # whose ids are in the digests, and must not pass to others


def on_cluster(job: Job, key: str | None, source_digest: str | None, modules: set[str]) -> dict[str, str]:
    """A digest for each part. `source_digest` is the whole pickle's, without a key. It adds to `modules`."""
    parts = _parts(job, key, _Context(job, modules))
    return parts if source_digest is None else parts | {"source": source_digest}


def in_this_process(job: Job, key: str | None, start: str) -> Identity | None:
    """None if it is not worth telling, or cannot be told. A source that a fork takes as it is has no need
    of a template of another's, unless a key says that its set-up is worth sharing."""
    if key is None and not isinstance(job.source, Factory):
        return None
    context = _Context(job, set(), objects=[], trusting=key is not None, limit=None if key else _COMPARABLE)
    try:
        parts = _parts(job, key, context)
        if key is None:
            parts["source"] = context.digest([_arguments_of(job.source), job.source.target])
            parts["process"] = ascii((sorted(os.environ.items()), os.getcwd()))
    except Exception:
        return None
    return Identity((start, *parts.items()), context.objects or [])


def vouched_for(job: Job) -> list[Any]:
    """The objects that a key stands for."""
    thing = callback_of(job.source)
    if isinstance(job.source, Factory):
        return [job.source]
    originals = originals_of(thing) if plan_of(thing) else originals_of(thing)[:1]
    own = [job.source, thing, getattr(thing, "__self__", None), *originals]
    return [each for each in own if each is not None and not isinstance(each, (str, *_CODE))]


def counted_under_key(source: Any) -> tuple[list[Any], list[Any]]:
    """The source's settings, which count in full, and its code, of whose values only the small ones do."""
    thing = callback_of(source)
    settings: list[Any] = [type(source), thing if isinstance(thing, str) else None]
    if isinstance(source, Callback | Streams):
        settings.append({name: value for name, value in vars(source).items() if name != "fn"})
    if isinstance(source, Factory):
        settings += _arguments_of(source)
    if plan := plan_of(thing):
        settings += [plan.schedule, *map(_settings_of, plan.sources)]
    if isinstance(thing, Adapter):
        settings += thing.settings()
    held = object_walk.walk({"source": source, "originals": originals_of(thing)}, into_large=True)
    code: list[Any] = [
        value
        for _, value in held
        if isinstance(value, type | types.FunctionType)
        and (value is thing or origins.is_users(value.__module__))
    ]
    if isinstance(thing, functools.partial) and not isinstance(source, Factory):
        code += [thing.func, thing.args, thing.keywords]
    if plan:  # which function each step has, and the small values that it holds
        code += [getattr(step, "fn", None) for each in plan.sources for step in each.steps]
    if isinstance(thing, types.MethodType):
        code += [type(thing.__self__), thing.__name__]
    return settings, [type(thing), *code]


def _settings_of(source: Source) -> list[Any]:
    """Of a pipeline's source. Its functions count as code, and a key vouches for an indexed source."""
    steps = [(type(step), vars(step) | {"fn": None}) for step in source.steps]
    origin = source.origin
    told = (
        [origin.target, *_arguments_of(origin)]
        if isinstance(origin, Factory)
        else origin
        if isinstance(origin, Files)
        else None
    )
    return [source.name, source.records, source.window_bytes, source.per_round, steps, told]


def _arguments_of(factory: Factory) -> list[Any]:
    """A partial, or an object that can be called, brings more of them."""
    is_code = isinstance(factory.target, (str, *_CODE))
    return [factory.args, factory.kwargs, None if is_code else factory.target]


def _parts(job: Job, key: str | None, context: "_Context") -> dict[str, str]:
    parts = {
        "collate": context.digest(job.collate, seeded=True),
        "worker_init": context.digest(job.worker_init, seeded=True),
    }
    if job.caching:
        parts["cache"] = context.digest([job.caching.then, job.caching.memory], seeded=True)
    if job.env:
        parts["env"] = digest_of([ascii(sorted(job.env.items())).encode()])
    if key is not None:
        settings, code = counted_under_key(job.source)
        parts["key"] = context.digest(key)
        parts["source's arguments"] = context.digest(settings, vouching=False)
        parts["source's code"] = context.digest(code, vouching=True)
    return parts


@dataclass
class _Context:
    """How one job's digests are taken."""

    job: Job
    modules: set[str]
    # For a job of this process, whose fork gets classes and modules as they are now, and objects that have no
    # pickle. Those count by their ids: the last only if a key is `trusting` them to stay as they are.
    objects: list[Any] | None = None
    trusting: bool = False
    limit: tuple[int, int] | None = None
    _small: dict[int, tuple[Any, str]] = field(default_factory=dict)

    @functools.cached_property
    def left_out(self) -> set[int]:
        """Each has its own part, or a key."""
        return set(map(id, vouched_for(self.job)))

    def digest(
        self,
        value: Any,
        *,
        seeded: bool = False,
        vouching: bool = False,
        limit: tuple[int, int] | None = None,
    ) -> str:
        stream = io.BytesIO()
        pickler = _Digester(stream, self, value, seeded, vouching, limit or self.limit)
        pickler.dump(value)
        sections = [stream.getbuffer(), *pickler.buffers]
        if pickler.limit and sum(map(len, sections)) > pickler.limit[1]:
            raise TooLarge
        self.modules |= pickler.modules
        return digest_of(sections)

    def digest_if_small(self, value: Any) -> str:
        """Or else its type, and for settings that hold something large, their small attributes."""
        cls = type(value)
        if id(value) not in self._small:
            self._small[id(value)] = value, cls.__name__
            with contextlib.suppress(Exception):
                try:
                    digest = self.digest(value, seeded=True, limit=_SMALL)
                except Exception:
                    if not (origins.is_users(cls.__module__) or cls in _NAMESPACES):
                        raise
                    digest = self.digest(vars(value), vouching=True)
                self._small[id(value)] = value, digest
        return self._small[id(value)][1]


class _Digester(JobPickler):
    """Its output is never unpickled."""

    def __init__(
        self,
        file: Any,
        context: _Context,
        root: Any,
        seeded: bool,
        vouching: bool,
        limit: tuple[int, int] | None,
    ) -> None:
        super().__init__(file, {"collate": root} if seeded else {})
        self.limit = limit
        self._context = context
        self._left_out = context.left_out
        self._root = root
        self._vouching = vouching
        self._count = 0

    def persistent_id(self, value: Any) -> Any:
        self._count += 1
        if self.limit and self._count > self.limit[0]:
            raise TooLarge
        if id(value) in self._left_out:
            return type(value).__name__
        if self._vouching and value is not self._root and _is_data(value):
            return self._context.digest_if_small(value)
        if self.limit is _SMALL and isinstance(value, type | types.FunctionType):
            return value.__qualname__  # the user's are among the source's code
        return super().persistent_id(value)

    def reducer_override(self, value: Any) -> Any:
        if self._context.objects is None:
            return super().reducer_override(value)
        if value is list:
            return NotImplemented
        if (inside := self._as_a_fork_has_it(value)) is not None:
            return list, (), inside
        try:
            if shared_objects.holds_state(value) or (is_tensor(value) and not value.is_cpu):
                raise TypeError("its content may change, or is far away")
            reduced = super().reducer_override(value)
            if reduced is NotImplemented:
                reducer = self.dispatch_table.get(type(value))
                reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        except Exception:
            if not self._context.trusting:
                raise
            return list, (), [self._same(value)]
        return reduced

    def _same(self, value: Any) -> int:
        assert self._context.objects is not None
        self._context.objects.append(value)
        return id(value)

    def _as_a_fork_has_it(self, value: Any) -> list[Any] | None:
        """For code, and for the user's objects, whose own way to be pickled a fork does not use."""
        cls: Any = type(value)
        if issubclass(cls, type):
            own = vars(value).items() if origins.is_users(value.__module__) else ()
            members = {
                name: part for name, part in own if not name.startswith(("__", "_abc_")) or callable(part)
            }
            return [self._same(value), members, value.__bases__ if members else ()]
        if issubclass(cls, types.ModuleType):
            return [self._same(value)]
        if cls is types.FunctionType:
            return self._inside_function(value)
        if origins.is_users(cls.__module__) and cls.__new__ is object.__new__:
            return [cls, object.__getstate__(value)]
        return None

    def _inside_function(self, function: types.FunctionType) -> list[Any]:
        users = origins.is_users(function.__module__)
        if not users and "<locals>" not in function.__qualname__:
            return [self._same(function)]
        # Globals are arguments too, as in `for split in splits`, or `config.SPLIT = split`. Under a key only
        # a script's are, as on a cluster.
        counted = users and (not self._context.trusting or function.__module__ == "__main__")
        used = [function.__globals__[name] for name in global_names(function)] if counted else []
        for module in _users_modules(list(used)):
            used += [vars(module)[name] for name in sorted(all_names(function) & vars(module).keys())]
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        return [self._same(function.__code__), cells, function.__defaults__, function.__kwdefaults__, used]


def _users_modules(values: Iterable[Any]) -> list[types.ModuleType]:
    return [each for each in values if isinstance(each, types.ModuleType) and origins.is_users(each.__name__)]


def _is_data(value: Any) -> bool:
    cls = type(value)
    if cls in _CONTAINERS:
        return len(value) > object_walk.MAX_ITEMS
    return not (cls in IMMUTABLE or issubclass(cls, _CODE) or cls.__module__ == JobPickler.__module__)
