"""The kinds of source, as users write them."""

import copy
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, NoReturn

from stoker_protocol import arguments
from stoker_protocol.adapting import Adapter
from stoker_protocol.files.description import Files
from stoker_protocol.inspection.traits import (
    is_generator_function,
    is_iterable,
    restores_state,
    takes_whole_batches,
)
from stoker_protocol.limits import MAX_RETRIES, MAX_STREAMS
from stoker_protocol.messages.tasks import Kind, SourceInfo
from stoker_protocol.steps.description import Plan, plan_of

COLLATES = ("stack", "pad", "list", "concat")


class SampleInfo(NamedTuple):
    """Which sample a Callback is asked for. The fields are DALI's, and count from 0."""

    idx_in_epoch: int
    idx_in_batch: int
    iteration: int
    epoch_idx: int


class BatchInfo(NamedTuple):
    """Which batch a Callback with `batch=True` is asked for."""

    iteration: int
    epoch_idx: int


class Callback:
    """`fn(SampleInfo)` gives a sample or, with `batch=True`, `fn(BatchInfo)` a batch.

    `StopIteration` ends the epoch, as do `length` calls.
    """

    def __init__(self, fn: Callable[[Any], Any], *, batch: bool = False, length: int | None = None) -> None:
        arguments.function("fn", fn)
        self.fn = fn
        self.batch = arguments.flag("batch", batch)
        self.length = None if length is None else arguments.integer("length", length, 0)


class Map:
    """Iterates cheap `keys` in the trainer, and runs `fn(key)` on all executors."""

    def __init__(self, keys: Iterable[Any] | Callable[[], Iterable[Any]], fn: Callable[[Any], Any]) -> None:
        if not is_iterable(keys) and not is_generator_function(keys):
            raise TypeError(f"keys must be an iterable or a generator function, not {arguments.show(keys)}")
        arguments.function("fn", fn)
        self.keys = keys
        self.fn = fn


class Streams:
    """`count` streams `fn(index, count)`, which give a batch each in rotation.

    A lost stream is replayed and checked or, with `resume="state"`, restored from its `state_dict`. That is
    saved after every `save_every` batches of the stream, and those since are replayed. A stream that raises
    is reopened, up to `retries` times for one batch.
    """

    # An instance has these only if they were given, since a job's digest follows its pickle.
    save_every: int | None = None
    retries = 0

    def __init__(
        self,
        fn: Callable[[int, int], Iterable[Any]],
        count: int,
        *,
        resume: Literal["replay", "state"] = "replay",
        save_every: int | None = None,
        retries: int = 0,
    ) -> None:
        arguments.function("fn", fn)
        self.fn = fn
        self.count = arguments.integer("count", count, 1, MAX_STREAMS)
        self.resume = arguments.choice("resume", resume, ("replay", "state"))
        if save_every is not None:
            self.save_every = arguments.integer("save_every", save_every, 1)
            if resume != "state":
                raise ValueError('save_every needs resume="state", since a replayed stream saves no state')
        if retries := arguments.integer("retries", retries, 0, MAX_RETRIES):
            self.retries = retries


class AdaptedStreams(Streams):
    """Streams whose opening has effects, so that none is opened ahead of its lap."""

    def __init__(self, fn: Callable[[int, int], Iterable[Any]], count: int, *, exclusive: bool) -> None:
        super().__init__(fn, count)
        self.exclusive = exclusive  # each needs an executor to itself


class Factory:
    """A source that is built on the worker, by a callable or by `"module:name"`.

    Without `length`, the number of samples, `len(loader)` waits for set-up.
    """

    def __init__(
        self,
        target: Callable[..., Any] | str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        length: int | None = None,
    ) -> None:
        if isinstance(target, str):
            module, _, name = target.partition(":")
            if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
                raise ValueError(f'target must be a callable or "module:name", not {arguments.show(target)}')
        else:
            arguments.function("target", target)
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple or a list, not {arguments.show(args)}")
        if kwargs is not None and not (isinstance(kwargs, Mapping) and all(type(k) is str for k in kwargs)):
            raise TypeError(f"kwargs must map names to values, not {arguments.show(kwargs)}")
        self.target = target
        self.args = tuple(args)
        self.kwargs = dict(kwargs or {})
        self.length = None if length is None else arguments.integer("length", length, 0)


class Cached:
    """Keeps the samples of `source` in the workers' memory, and gives `then(sample)`, computed each time.

    `memory` limits the bytes on each worker; by default it is a quarter of what that has. The source's
    `__getitems__` is not used. Errors in either half follow `on_error`, and are not cached.
    """

    def __init__(
        self, source: Any, then: Callable[[Any], Any] | None = None, *, memory: float | None = None
    ) -> None:
        if isinstance(source, Cached):
            raise TypeError("source is a stoker.Cached already")
        if not isinstance(source, Factory):
            check_cacheable(describe(source, measure=False))
        if then is not None:
            arguments.function("then", then)
        if isinstance(memory, float) and memory.is_integer():
            memory = int(memory)  # as in 2e9
        self.source = source
        self.then = then
        self.memory = None if memory is None else arguments.integer("memory", memory, 1)

    def __len__(self) -> int:
        """For samplers that ask their dataset."""
        return len(self.source)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: Any) -> NoReturn:
        raise TypeError(
            "a stoker.Cached has samples only as the very source of a stoker.Loader: put a Subset or any "
            "other wrapper inside it. To look at a sample, use its .source and .then"
        )


@dataclass
class Caching:
    """What a Cached adds to its source."""

    then: Callable[[Any], Any] | None
    memory: int | None


@dataclass
class Job:
    """All of the user's code that a worker runs for a loader."""

    source: Any
    collate: str | Callable[[list[Any]], Any]
    worker_init: Callable[[], Any] | None
    env: dict[str, str]
    caching: Caching | None = None

    def roots(self) -> dict[str, Any]:
        """Where to look for what it holds. Seeds follow these names."""
        roots = {"source": callback_of(self.source), "collate": self.collate}
        return roots | {"then": self.caching.then} if self.caching else roots

    def all_roots(self) -> dict[str, Any]:
        """With what has no part in seeds."""
        thing = callback_of(self.source)
        others: dict[str, Any] = {"worker_init": self.worker_init, "originals": originals_of(thing)}
        if isinstance(self.source, Factory):
            others |= {"args": self.source.args, "kwargs": self.source.kwargs}
        return self.roots() | others

    def with_source(self, source: Any) -> "Job":
        """A Cached is taken apart, so that everything else sees the kind of source inside it."""
        if not isinstance(source, Cached):
            return replace(self, source=source)
        if self.caching:
            raise TypeError("a stoker.Cached holds a Factory that makes another")
        return replace(self, source=source.source, caching=Caching(source.then, source.memory))


def job_of(source: Any, collate: Any, worker_init: Any, env: Any) -> Job:
    """Checks these arguments of a Loader."""
    if not callable(collate):
        collate = arguments.choice("collate", collate, COLLATES)
    if worker_init is not None:
        arguments.function("worker_init", worker_init)
    job = Job(None, collate, worker_init, arguments.environment({} if env is None else env)).with_source(
        source
    )
    if isinstance(job.source, Map):
        job.source = copy.copy(job.source)
        job.source.keys = ()  # they stay in the trainer
    return job


def uncached(source: Any) -> Any:
    return source.source if isinstance(source, Cached) else source


def check_cacheable(info: SourceInfo) -> None:
    if info.kind is Kind.PIPELINE:
        raise TypeError(
            "stoker.Cached takes a pipeline only if that is an indexed source with maps. stoker.read has a "
            "cache of its own, for files"
        )
    if info.kind in (Kind.CALLBACK, Kind.STREAMS):
        what = "a Callback" if info.kind is Kind.CALLBACK else "a stream"
        raise TypeError(
            f"stoker.Cached needs a key that means the same sample in every epoch, and {what} has none: "
            "give it an object with __getitem__, or a stoker.Map"
        )


def callback_of(source: Any) -> Any:
    """The user's own object inside a source."""
    source = uncached(source)
    if isinstance(source, Factory):
        return source.target
    return source.fn if isinstance(source, Callback | Map | Streams) else source


def origins_of(source: Any) -> list[Any]:
    """The indexed sources and Factories that a pipeline starts from."""
    plan = plan_of(source)
    return [each.origin for each in plan.sources if not isinstance(each.origin, Files)] if plan else []


def needs_set_up(source: Any) -> bool:
    """Whether more of the user's code than `len` must run before its kind and length are certain."""
    return isinstance(source, Factory) or restores_state(source) or any(map(needs_set_up, origins_of(source)))


def check_pipeline_source(source: Any) -> None:
    if isinstance(source, Cached):
        raise TypeError("source is a stoker.Cached, which must be outermost: put the pipeline inside it")
    indexed = not isinstance(source, Callback | Map | Streams) and hasattr(type(source), "__len__")
    if not indexed or describe(source, measure=False).kind is not Kind.INDEXED:
        raise TypeError(
            "source must have __len__ and __getitem__, or be a Factory of such, and "
            f"{arguments.show(source)} is neither. A stream cannot be read again in parts: use stoker.read "
            "for its files, or stoker.Streams"
        )


def target_of(factory: Factory) -> Any:
    if not isinstance(factory.target, str):
        return factory.target
    module, _, name = factory.target.partition(":")
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def built_by(factory: Factory, target: Any) -> Any:
    """A "module:name" may name a Factory, or a source that the import has built."""
    named = not callable(target) and not factory.args and not factory.kwargs
    return target if named else target(*factory.args, **factory.kwargs)


def built_here(origin: Any) -> Any:
    """Of a pipeline."""
    if isinstance(origin, Factory):
        while isinstance(origin, Factory):
            origin = built_by(origin, target_of(origin))
        check_pipeline_source(origin)
    return origin


def originals_of(thing: Any) -> list[Any]:
    if plan_of(thing):
        return origins_of(thing)
    return thing.originals() if isinstance(thing, Adapter) else []


def name_of(source: Any) -> str:
    thing = callback_of(source)
    if plan := plan_of(thing):
        origin = plan.sources[0].origin
        return "mix" if plan.schedule else "read" if isinstance(origin, Files) else name_of(origin)
    if isinstance(uncached(source), Factory) and isinstance(thing, str):
        return thing.partition(":")[2]
    if isinstance(thing, Adapter):
        return thing.name
    # From Python 3.14, a functools.partial is a routine, which has no name.
    named = (inspect.isroutine(thing) or inspect.isclass(thing)) and hasattr(thing, "__name__")
    return str((thing if named else type(thing)).__name__)


def describe(source: Any, *, measure: bool = True) -> SourceInfo:
    """Tells the kind of anything but a Factory. With `measure`, it calls an indexed source's `__len__`."""
    name = name_of(source)
    cls = type(source)
    if isinstance(source, Cached):
        unbuilt = isinstance(source.source, Factory)
        return SourceInfo(Kind.INDEXED, name) if unbuilt else describe(source.source, measure=measure)
    if plan := plan_of(source):
        return _describe_pipeline(plan, name, measure)
    if isinstance(source, Callback):
        return SourceInfo(Kind.CALLBACK, name, source.length, whole=source.batch)
    if isinstance(source, Map):
        return SourceInfo(Kind.MAP, name)
    if isinstance(source, Streams):
        exclusive = isinstance(source, AdaptedStreams) and source.exclusive
        return SourceInfo(Kind.STREAMS, name, streams=source.count, exclusive=exclusive)
    if isinstance(source, str | bytes) or inspect.isclass(source):
        raise TypeError(
            f"source must hold or make samples, and {arguments.show(source)} does not. To build a source on "
            'the worker from a class or from "module:name", wrap it in stoker.Factory'
        )
    sized = hasattr(cls, "__len__")
    # torch's IterableDataset inherits a __getitem__ that only raises.
    streaming = any(base.__name__ == "IterableDataset" for base in cls.__mro__)
    if hasattr(cls, "__getitem__") and not streaming and (sized or not hasattr(cls, "__iter__")):
        length = len(source) if sized and measure else None
        return SourceInfo(Kind.INDEXED, name, length, whole=takes_whole_batches(source))
    if isinstance(source, Iterable) or is_generator_function(source):
        return SourceInfo(Kind.STREAMS, name, streams=1, exclusive=isinstance(source, Iterable))
    raise TypeError(
        f"source must have __len__ and __getitem__, or be iterable or a generator function, and "
        f"{arguments.show(source)} is neither. Wrap a plain function in stoker.Callback, Map or Factory"
    )


def _describe_pipeline(plan: Plan, name: str, measure: bool) -> SourceInfo:
    def length_of(origin: Any) -> int | None:
        if isinstance(origin, Factory):
            return origin.length
        return len(origin) if measure and not isinstance(origin, Files) else None

    lengths, steps = [length_of(source.origin) for source in plan.sources], plan.item_steps
    info = SourceInfo(Kind.INDEXED, name, lengths[0])
    if not plan.indexed:
        info = SourceInfo(Kind.PIPELINE, name, pipeline=plan.shape(lengths))
    info.in_flight = max([(step.concurrency or 0) * (step.batch or 1) for step in steps], default=0)
    info.unsplit = any(step.batch for step in steps)
    return info
