"""Pipelines, as users write them. docs/pipelines.md is their manual."""

import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, Literal

from stoker_protocol import arguments, sources
from stoker_protocol.arguments import show
from stoker_protocol.files import description as files
from stoker_protocol.steps.description import (
    LONE,
    BucketStep,
    FilterStep,
    FlatMapStep,
    MapStep,
    PackStep,
    Plan,
    Planned,
    Source,
    Step,
    is_async,
)

MAX_CONCURRENCY = 4096
MAX_SOURCES = 10_000
_WHOLE = 10**12  # what the weights of a mix add up to, roughly

Weights = Mapping[str, float]


class Pipeline(Planned):
    """A description of items: where records come from, and the steps that they go through.

    It starts from an indexed source or a `Factory` of one, from `read` or from `mix`. Each step returns a new
    one. Give it to a `Loader`, or iterate it to see its unshuffled items.
    """

    def __init__(self, source: Any) -> None:
        if isinstance(source, Planned):
            self._plan = source._plan
            return
        if isinstance(source, str | os.PathLike):
            raise TypeError(f"source must be an indexed source, not {show(source)}: stoker.read takes paths")
        if not isinstance(source, sources.Factory):
            sources.check_pipeline_source(source)
        self._plan = Plan((Source(LONE, source),))

    def map(
        self, fn: Callable[[Any], Any], *, batch: int | None = None, concurrency: int | None = None
    ) -> "Pipeline":
        """One sample to one.

        Args:
            batch: `fn` maps a list of up to so many samples to a list as long.
            concurrency: So many calls are in flight in each executor: threads, or tasks for an `async def`.
                Only `stoker.rng()` is then seeded.
        """
        arguments.function("fn", fn)
        if batch is not None:
            batch = arguments.integer("batch", batch, 1)
        if concurrency is not None:
            concurrency = arguments.integer("concurrency", concurrency, 1, MAX_CONCURRENCY)
        return self._then(MapStep(fn, batch, concurrency or (1 if is_async(fn) else None)))

    def filter(self, fn: Callable[[Any], Any]) -> "Pipeline":
        """Keeps the samples for which `fn` is true."""
        return self._then(FilterStep(_plain_function("fn", fn)))

    def flat_map(self, fn: Callable[[Any], Any]) -> "Pipeline":
        """One sample to any number, which `fn` returns as a list or yields."""
        return self._then(FlatMapStep(_plain_function("fn", fn)))

    def pack(
        self,
        length: int,
        *,
        method: Literal["concat", "best_fit"] = "concat",
        overlong: Literal["split", "truncate", "drop"] | None = None,
        pad: float | Mapping[str, float] = 0,
    ) -> "Pipeline":
        """Packs 1-D arrays or lists of numbers, or mappings of such, into rows of `length`.

        A row is a dict of those fields ("tokens" for a bare array), "positions" and "segments".

        Args:
            method: "concat" joins samples and cuts them at the ends of rows. "best_fit" keeps them whole.
            overlong: What to do with a sample that is longer than a row. "best_fit" raises by default.
            pad: What fills the rest of a row: a number, or one for each field.
        """
        if not all(
            isinstance(each, numbers.Real) for each in (pad.values() if isinstance(pad, Mapping) else [pad])
        ):
            raise TypeError(f"pad must be a number, or map fields to numbers, not {show(pad)}")
        step = PackStep(
            arguments.integer("length", length, 1, 2**31 - 1),
            arguments.choice("method", method, ("concat", "best_fit")),
            None
            if overlong is None
            else arguments.choice("overlong", overlong, ("split", "truncate", "drop")),
            dict(pad) if isinstance(pad, Mapping) else pad,
        )
        return self._then(step)

    def bucket(self, budget: float, *, size: Callable[[Any], float] = len) -> "Pipeline":
        """Makes each item a list of samples of like size, whose count times largest size is within `budget`.

        The loader takes `batch_size=None`, and applies its `collate` to each list.
        """
        if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
            raise TypeError(f"budget must be a number, not {show(budget)}")
        if not 0 < budget < math.inf:
            raise ValueError(f"budget must be above 0, not {budget}")
        return self._then(
            BucketStep(int(budget) if budget == int(budget) else float(budget), _plain_function("size", size))
        )

    def windows(
        self, *, records: int | None = None, bytes: int | None = None, per_round: int | None = None
    ) -> "Pipeline":
        """Sets the sizes by which its sources are cut and shuffled, wherever it stands. A state records them.

        Args:
            records: The most in a window, 1,024 by default. Rows are packed within a window.
            bytes: A window of a file ends early at about this size, by default 16 MiB, or 64 for buckets.
            per_round: The windows whose items are shuffled together, 8 by default.
        """
        given = {"records": (records, 1 << 20), "bytes": (bytes, 1 << 30), "per_round": (per_round, 1024)}
        sizes: dict[str, Any] = {
            name.replace("bytes", "given_bytes"): arguments.integer(name, value, 1, most)
            for name, (value, most) in given.items()
            if value is not None
        }
        return _of(replace(self._plan, sources=tuple(replace(each, **sizes) for each in self._plan.sources)))

    def __iter__(self) -> Iterator[Any]:
        """The unshuffled items, made in this process. Those of a mix never end."""
        from stoker_protocol.steps import serial

        built = [replace(each, origin=sources.built_here(each.origin)) for each in self._plan.sources]
        return serial.items(replace(self._plan, sources=tuple(built)))

    def __len__(self) -> int:
        """Only for an indexed source with maps. A loader's len() counts files too."""
        origin = self._indexed_origin("len()")
        if isinstance(origin, sources.Factory) and origin.length is not None:
            return origin.length
        return len(origin)

    def __getitem__(self, key: Any) -> Any:
        from stoker_protocol.steps import calls, item_steps

        return item_steps.run_alone(self._plan.item_steps, self._indexed_origin("index")[key], calls.Calls())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        each = [f"{source.name}: {', '.join(source.labels())}" for source in self._plan.sources]
        return f"<stoker.Pipeline {'; '.join(each[:5])}{'; ...' * (len(each) > 5)}>"

    def _indexed_origin(self, what: str) -> Any:
        if not self._plan.indexed:
            raise TypeError(
                f"a pipeline that reads files, mixes or changes the count of its samples has no {what}: give "
                "it to a stoker.Loader as its source, or iterate it"
            )
        return self._plan.sources[0].origin

    def _then(self, step: Step) -> "Pipeline":
        longer = tuple(replace(each, steps=(*each.steps, step)) for each in self._plan.sources)
        return _of(replace(self._plan, sources=longer))


def read(
    paths: "str | os.PathLike[str] | Sequence[str | os.PathLike[str]]",
    *,
    format: Literal["parquet", "arrow", "jsonl", "tar"] | None = None,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache: "str | os.PathLike[str] | tuple[str | os.PathLike[str], float] | None" = None,
) -> Pipeline:
    """A pipeline of the records of files, each a dict. The files are listed when a loader starts.

    Args:
        paths: A path, folder, glob or list of such, local or by URL.
        format: By default, what each file's extension says.
        columns: The only fields to read.
        storage_options: For fsspec's client of the store.
        cache: A folder on the workers for what comes from a store, or a folder and its limit in bytes.
    """
    return _of(Plan((Source(LONE, files.checked(paths, format, columns, storage_options, cache)),)))


def mix(sources: Mapping[str, Any], weights: Weights | Sequence[tuple[int, Weights]]) -> Pipeline:
    """Draws from several sources for ever. Later steps run on each by itself, so weights count delivered
    items.

    Args:
        sources: Pipelines or indexed sources, by name.
        weights: One for each name, or a schedule: a list of `(first item, weights)` that starts at 0.
    """
    if not isinstance(sources, Mapping) or not sources:
        raise TypeError(f"sources must map names to pipelines, and have at least one, not {show(sources)}")
    parts: dict[str, tuple[str, Source, Fraction]] = {}  # each with its outer name, and its share of that
    for name, given in sources.items():
        name = arguments.text("each name in sources", name).encode(errors="backslashreplace").decode()
        try:
            plan = Pipeline(given)._plan
        except TypeError as error:
            raise TypeError(f"sources[{show(name)}] cannot be mixed: {error}") from None
        if len(plan.schedule) > 1:
            raise ValueError(
                f"sources[{show(name)}] is a mix with a schedule, which only the outermost can have"
            )
        inner = plan.schedule[0][1] if plan.schedule else (1,)
        for source, weight in zip(plan.sources, inner, strict=True):
            full = f"{name}/{source.name}" if plan.schedule else name
            if full in parts:
                raise ValueError(f"sources has the name {show(full)} twice")
            parts[full] = name, replace(source, name=full), Fraction(weight, sum(inner))
    ordered = [parts[name] for name in sorted(parts)]
    arguments.integer("the number of sources", len(ordered), 1, MAX_SOURCES)
    if len({source.batches for _, source, _ in ordered}) > 1:
        raise ValueError("sources has some that end in bucket and some that do not: call bucket on the mix")
    schedule = []
    for first, shares in _stages(weights, {name for name, _, _ in ordered}):
        exact = [shares[name] * part for name, _, part in ordered]
        schedule.append((first, tuple(max(round(each * _WHOLE), int(each > 0)) for each in exact)))
    return _of(Plan(tuple(source for _, source, _ in ordered), tuple(schedule)))


def _stages(weights: Any, names: set[str]) -> Iterator[tuple[int, dict[str, Fraction]]]:
    stages = [(0, weights)] if isinstance(weights, Mapping) else weights
    if (
        not isinstance(stages, list | tuple)
        or not stages
        or not all(isinstance(each, list | tuple) and len(each) == 2 for each in stages)
    ):
        raise TypeError(
            f"weights must map names to numbers, or be a list of (first item, weights), not {show(weights)}"
        )
    before = -1
    for first, given in stages:
        first = arguments.integer("each first item in weights", first, 0)
        if first <= before or (before < 0 < first):
            raise ValueError(f"the first items in weights must start at 0 and rise, but {first} does not")
        yield first, _shares(given, names)
        before = first


def _shares(weights: Any, names: set[str]) -> dict[str, Fraction]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map names to numbers, not {show(weights)}")
    if unknown := [name for name in weights if name not in names]:
        raise ValueError(f"weights has {show(unknown[0])}, which is not among the sources")
    if missing := sorted(names - weights.keys()):
        raise ValueError(f"weights lacks the source {show(missing[0])}. A weight of 0 leaves it out")
    for name, weight in weights.items():
        if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
            raise TypeError(f"weights[{show(name)}] must be a number, not {show(weight)}")
        if not 0 <= float(weight) < math.inf:
            raise ValueError(f"weights[{show(name)}] must be finite and at least 0, not {weight}")
    exact = {name: Fraction(float(weight)) for name, weight in weights.items()}
    if not (total := sum(exact.values())):
        raise ValueError("weights are all 0")
    return {name: weight / total for name, weight in exact.items()}


def _plain_function(name: str, fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    arguments.function(name, fn)
    if is_async(fn):
        raise TypeError(f"{name} is an async def, which only map takes")
    return fn


def _of(plan: Plan) -> Pipeline:
    pipeline = Pipeline.__new__(Pipeline)
    pipeline._plan = plan
    return pipeline
