"""Turns a job as the user gave it into one that is ready to make samples."""

import contextlib
import copy
import functools
import importlib
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from stoker_protocol import sources
from stoker_protocol.adapting import WithRunner
from stoker_protocol.determinism.seeds import derive
from stoker_protocol.files.description import Files
from stoker_protocol.inspection import traits
from stoker_protocol.messages.tasks import Kind, SourceInfo
from stoker_protocol.randomness import sampling
from stoker_protocol.sources import Cached, Callback, Factory, Job, Map, Streams
from stoker_protocol.steps.description import plan_of
from stoker_worker.executor.seeding import fix_globals
from stoker_worker.executor.shared_constants import Constants


@dataclass
class Prepared:
    job: Job
    source: Any  # built and restored; never a Factory
    info: SourceInfo
    make_runner: Callable[[memoryview], Any] | None = (
        None  # from an executor's status page, in place of Runner
    )
    unpickled: bool = False  # or else it is in a fork of the trainer
    # What the template has found in it, unless each executor sets it up:
    broken: list[tuple[str, Any]] = field(default_factory=list)  # see fork_hazards.py
    live: bool | None = None  # see Ready
    constants: Constants = field(default_factory=Constants)  # each executor fills its own

    def roots(self) -> dict[str, Any]:
        """Where to look for what the job holds."""
        return replace(self.job, source=self.source).roots()


def has_set_up(source: Any) -> bool:
    """Whether `prepare` runs more of the user's code for a forked source than `len`."""
    return sources.needs_set_up(source) or traits.restores_state(sources.callback_of(source))


def prepare(job: Job, *, unpickled: bool) -> Prepared:
    prepared = _built(job.with_source(job.source), unpickled)
    prepared.unpickled = unpickled
    if caching := prepared.job.caching:
        sources.check_cacheable(prepared.info)
        prepared.info = structs.replace(prepared.info, whole=False, cached=True, cache_memory=caching.memory)
    return prepared


def _built(job: Job, unpickled: bool) -> Prepared:
    source = job.source
    with fixed_seeds():
        if not isinstance(source, Factory):
            job = job if unpickled else _restored(job)
            source = _with_origins_built(job.source, restore=not unpickled)
            return Prepared(job, source, sources.describe(source))
        while isinstance(source, Factory):
            source = sources.built_by(source, target_of(source))
            if isinstance(source, Cached):
                job, source = replace(job.with_source(source), source=job.source), source.source
        if isinstance(source, WithRunner):
            return replace(_of_built(job, source.source), make_runner=source.make_runner)
        return _of_built(job, source)


def _of_built(job: Job, source: Any) -> Prepared:
    if not isinstance(source, Map):
        source = _with_origins_built(source, restore=False)
        return Prepared(job, source, sources.describe(source))
    # The trainer does not have these keys, so executors look them up by position, or one iterates them.
    keys, name = source.keys, sources.name_of(source)
    if not isinstance(keys, Sized):
        stream = functools.partial(_mapped, keys, source.fn)
        return Prepared(job, Streams(stream, 1), SourceInfo(Kind.STREAMS, name, streams=1))
    listed = keys if isinstance(keys, list | tuple | range) else list(keys)
    return Prepared(job, Map(listed, source.fn), SourceInfo(Kind.INDEXED, name, len(keys)))


def _with_origins_built(source: Any, *, restore: bool) -> Any:
    """A pipeline with what its Factories build. Any other source is returned as it is."""
    if (plan := plan_of(source)) is None:
        return source

    @functools.cache  # an origin that several sources have is built once
    def built(identity: int) -> Any:
        origin = origins[identity]
        if isinstance(origin, Files):
            importlib.import_module("stoker_protocol.files.blocks").preload(origin)
        elif isinstance(origin, Factory):
            target_of(origin)  # first, for the generators that its import brings
            fix_globals()
            return sources.built_here(origin)
        elif restore and traits.restores_state(origin):
            return _restored_copy(origin)
        return origin

    origins = {id(each.origin): each.origin for each in plan.sources}
    source = copy.copy(source)
    source._plan = replace(
        plan, sources=tuple(replace(each, origin=built(id(each.origin))) for each in plan.sources)
    )
    return source


def initialise_executor(job: Job) -> None:
    if job.worker_init is not None:
        with fixed_seeds():
            job.worker_init()


@contextlib.contextmanager
def fixed_seeds() -> Iterator[None]:
    fix_globals()
    with sampling(lambda: derive("set-up")):
        yield


def target_of(factory: Factory) -> Callable[..., Any]:
    target = sources.target_of(factory)
    if isinstance(factory.target, str):
        fix_globals()  # the import may have brought in torch
    return target  # type: ignore[no-any-return]


def _mapped(keys: Any, fn: Callable[[Any], Any], index: int, count: int) -> Iterable[Any]:
    return (fn(key) for key in (keys if traits.is_iterable(keys) else keys()))


def _restored(job: Job) -> Job:
    """Takes the user's object through `__getstate__` and `__setstate__`, with no pickle in between."""
    source, thing = job.source, sources.callback_of(job.source)
    if not traits.restores_state(thing):
        return job
    original = thing.__self__ if inspect.ismethod(thing) else thing
    restored = _restored_copy(original)

    def moved(value: Any) -> Any:
        if inspect.ismethod(value) and value.__self__ is original:
            return types.MethodType(value.__func__, restored)
        return restored if value is original else value

    if isinstance(source, Callback | Map | Streams):
        source = copy.copy(source)
        source.fn = moved(thing)
    caching = job.caching and replace(job.caching, then=moved(job.caching.then))
    return Job(moved(source), moved(job.collate), moved(job.worker_init), job.env, caching)


def _restored_copy(thing: Any) -> Any:
    reduced: list[Any] = [*thing.__reduce_ex__(5), None]
    make, args, state, *items = reduced
    if any(items) or state is None:
        return copy.copy(thing)
    restored = make(*args)
    # `self.__dict__ = state` must not tie the copy to the original.
    restored.__setstate__(dict(state) if type(state) is dict else state)
    return restored
