"""What a Pipeline holds. These names travel in pickles, and seeds follow the names of their attributes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stoker_protocol.files.description import Files
from stoker_protocol.messages.windows import PipelineShape, SourceShape, Stage

LONE = "source"  # the name of a source that is in no mix
READING = "0 read"  # the label before those of the steps


@dataclass(frozen=True)
class MapStep:
    fn: Callable[[Any], Any]
    batch: int | None = None
    concurrency: int | None = None

    @property
    def is_plain(self) -> bool:
        return not self.batch and not self.concurrency


@dataclass(frozen=True)
class FilterStep:
    fn: Callable[[Any], Any]


@dataclass(frozen=True)
class FlatMapStep:
    fn: Callable[[Any], Any]


@dataclass(frozen=True)
class PackStep:
    length: int
    method: str
    overlong: str | None
    pad: Any  # a number, or a dict of them


@dataclass(frozen=True)
class BucketStep:
    budget: float
    fn: Callable[[Any], Any]  # gives a sample's size


Step = MapStep | FilterStep | FlatMapStep | PackStep | BucketStep
_VERBS = {
    MapStep: "map",
    FilterStep: "filter",
    FlatMapStep: "flat_map",
    PackStep: "pack",
    BucketStep: "bucket",
}


@dataclass(frozen=True)
class Source:
    name: str
    origin: Any  # Files, an indexed source, or until set-up a Factory of one
    steps: tuple[Step, ...] = ()
    records: int = 1024
    given_bytes: int | None = None
    per_round: int = 8

    @property
    def window_bytes(self) -> int:
        """Buckets need a few hundred samples to choose from, and those are often recordings."""
        return self.given_bytes or (64 if self.batches else 16) << 20

    @property
    def window_steps(self) -> tuple[Step, ...]:
        """Up to the last that changes the count."""
        return self.steps[: len(self.steps) - len(self.item_steps)]

    @property
    def item_steps(self) -> tuple[MapStep, ...]:
        maps: list[MapStep] = []
        for step in reversed(self.steps):
            if not isinstance(step, MapStep):
                break
            maps.insert(0, step)
        return tuple(maps)

    @property
    def batches(self) -> bool:
        """Whether its items are whole batches."""
        last = [step for step in self.steps if not isinstance(step, MapStep | FilterStep)][-1:]
        return bool(last) and isinstance(last[0], BucketStep)

    def labels(self) -> list[str]:
        """Of reading and of each step, as in "2 map(tokenize)"."""
        named = [f"{_VERBS[type(step)]}({_argument(step)})" for step in self.steps]
        return [READING, *(f"{number} {text}" for number, text in enumerate(named, 1))]

    def shape(self, length: int | None) -> SourceShape:
        steps = self.window_steps
        sizes = f"windows(records={self.records}, bytes={self.window_bytes}, per_round={self.per_round})"
        indexed = not isinstance(self.origin, Files)
        outline = [sizes] * bool(steps or not indexed) + [
            _outline(each) for each in steps if not isinstance(each, MapStep)
        ]
        return SourceShape(
            name=self.name,
            indexed=indexed,
            length=length,
            has_window_steps=bool(steps),
            packs=any(isinstance(step, PackStep | BucketStep) for step in steps),
            has_item_steps=bool(self.item_steps),
            records=self.records,
            window_bytes=self.window_bytes,
            per_round=self.per_round,
            outline=".".join(outline),
        )


@dataclass(frozen=True)
class Plan:
    sources: tuple[Source, ...]  # by name
    schedule: tuple[Stage, ...] = ()  # for a mix

    @property
    def indexed(self) -> bool:
        """Whether it is an indexed source itself, and needs no windows."""
        first = self.sources[0]
        return not (self.schedule or isinstance(first.origin, Files) or first.window_steps)

    @property
    def item_steps(self) -> list[MapStep]:
        return [step for source in self.sources for step in source.item_steps]

    def shape(self, lengths: list[int | None]) -> PipelineShape:
        shapes = tuple(map(Source.shape, self.sources, lengths))
        return PipelineShape(shapes, self.schedule, self.sources[0].batches)


class Planned:
    """The base of `Pipeline`, for the modules below it."""

    _plan: Plan


def plan_of(source: Any) -> Plan | None:
    return source._plan if isinstance(source, Planned) else None


def goes_by_windows(source: Any) -> bool:
    return isinstance(source, Planned) and not source._plan.indexed


def is_async(fn: Any) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def _argument(step: Step) -> str:
    if isinstance(step, PackStep | BucketStep):
        return str(step.length if isinstance(step, PackStep) else step.budget)
    fn = getattr(step.fn, "func", step.fn)
    return str(getattr(fn, "__name__", type(fn).__name__))


def _outline(step: Step) -> str:
    if isinstance(step, PackStep):
        return f"pack({step.length}, method={step.method!r}, overlong={step.overlong!r})"
    return f"{_VERBS[type(step)]}({step.budget if isinstance(step, BucketStep) else ''})"
