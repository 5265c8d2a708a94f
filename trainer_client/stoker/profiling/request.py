"""Checks the arguments of a profile."""

import functools
import math
import os
from dataclasses import dataclass
from typing import Any

from stoker.extension import LoaderControl, options_of
from stoker.loader import Loader
from stoker_protocol import arguments, sources
from stoker_protocol.arguments import show
from stoker_protocol.limits import MAX_BATCH_SIZE, MAX_WORKERS
from stoker_protocol.steps.description import plan_of
from stoker_protocol.system import machine
from stoker_worker.profiling.survey import is_builder, is_loader

_MAX_SAMPLES = 1_000_000


@dataclass(kw_only=True)
class Request:
    """The arguments as given, and then as checked."""

    source: Any
    batch_size: int | None
    samples: int
    seconds: float
    timeout: float
    step_time: float | None
    trace: Any
    cluster: Any
    workers: Any
    collate: Any
    worker_init: Any
    env: Any

    def __post_init__(self) -> None:
        if is_loader(self.source):
            self._open_up(self.source)
        self._check_source()
        if self.batch_size is not None:
            self.batch_size = arguments.integer("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        self.samples = arguments.integer("samples", self.samples, 1, _MAX_SAMPLES)
        self.seconds = arguments.seconds("seconds", self.seconds)
        self.timeout = arguments.seconds("timeout", self.timeout)
        if self.step_time is not None:
            self.step_time = arguments.seconds("step_time", self.step_time)
            if not 1e-9 <= self.step_time < math.inf:
                raise ValueError(f"step_time must be the seconds that a step takes, not {self.step_time}")
        self._check_cluster()
        if self.trace is not None and not isinstance(self.trace, str | os.PathLike):
            raise TypeError(f"trace must be the path of a file, not {show(self.trace)}")

    @property
    def name(self) -> str:
        return self.source if isinstance(self.source, str) else sources.name_of(self.source)

    @property
    def named_modules(self) -> tuple[str, ...]:
        """Those that only a "module:name" refers to."""
        given = (sources.callback_of(self.source), self.collate)
        return tuple(text.partition(":")[0] for text in given if isinstance(text, str) and ":" in text)

    def _open_up(self, loader: Any) -> None:
        """Takes what a Loader, or torch's DataLoader, loads, and how it makes batches of that."""
        if isinstance(loader, Loader):
            given: Any = LoaderControl(loader).options
            self.source, self.collate, self.env = given.given_source, given.collate, self.env or given.env
            self.worker_init = self.worker_init or given.worker_init
        else:
            given, self.source = loader, loader.dataset
            stock = getattr(loader.collate_fn, "__module__", "") == "torch.utils.data._utils.collate"
            self.collate = "stack" if stock else loader.collate_fn
            if loader.worker_init_fn and not self.worker_init:
                self.worker_init = functools.partial(loader.worker_init_fn, 0)
        if given.batch_sampler is None:
            self.batch_size = given.batch_size
        else:
            self.batch_size = getattr(given.batch_sampler, "batch_size", self.batch_size)

    def _check_source(self) -> None:
        if isinstance(self.source, str):
            _check_name("source", self.source)
        elif not isinstance(self.source, sources.Factory) and not is_builder(self.source):
            sources.describe(self.source, measure=False)
        named = isinstance(self.collate, str) and ":" in self.collate
        if named:
            _check_name("collate", self.collate)
        self.env = sources.job_of((), "stack" if named else self.collate, self.worker_init, self.env).env
        plan = plan_of(self.source)
        if self.batch_size is None and self.collate != "stack" and not (plan and plan.sources[0].batches):
            raise ValueError("collate conflicts with batch_size=None, which yields items as they are")

    def _check_cluster(self) -> None:
        if address := self.cluster if self.cluster is not None else os.environ.get("STOKER_ADDRESS"):
            self.cluster = options_of("cluster", address, timeout=min(10, self.timeout))
        elif self.cluster is not None:
            raise ValueError("cluster must not be empty")
        if self.workers is None:
            self.workers = 0 if self.cluster else min(MAX_WORKERS, machine.core_share())
        self.workers = arguments.integer("workers", self.workers, 0 if self.cluster else 1, MAX_WORKERS)


def _check_name(name: str, target: str) -> None:
    try:
        sources.Factory(target)
    except ValueError:
        raise ValueError(f"{name} must be module:name, as in data.images:Crops, not {show(target)}") from None
