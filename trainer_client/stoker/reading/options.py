"""Checks a Loader's arguments, and fills in the automatic ones."""

import math
import numbers
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from stoker.cluster import options_of
from stoker.launch import start_method
from stoker.launch.cluster_options import ClusterOptions
from stoker.launch.start_method import Start
from stoker.outputs import output_for
from stoker.outputs.base import Batching, Output
from stoker.reading import ranks
from stoker.receiver.messages import Settings
from stoker_protocol import arguments, sources
from stoker_protocol.adapting import Adapter
from stoker_protocol.arguments import show
from stoker_protocol.inspection import traits
from stoker_protocol.limits import MAX_BATCH_SIZE, MAX_PRIORITY, MAX_WORKERS, MIN_PRIORITY
from stoker_protocol.messages.orders import Recipe
from stoker_protocol.printable import label
from stoker_protocol.shipping.job_offer import variables_for
from stoker_protocol.steps.description import goes_by_windows, plan_of
from stoker_protocol.system import launchers, machine, run_name

_MAX_DEFAULT_MEMORY = 4 << 30
_Value = TypeVar("_Value")


@dataclass(frozen=True, kw_only=True)
class Options:
    """A Loader's arguments once `checked` has passed them. The Loader's docstring describes them."""

    given_source: Any
    source: Any  # without a Cached around it
    batch_size: int | None
    shuffle: bool
    seed: int
    drop_last: bool
    sampler: Iterable[Any] | None
    batch_sampler: Iterable[Iterable[Any]] | None
    steps: float | None
    shard: tuple[int, int] | None
    follows_launcher: bool  # shard="auto"
    unsharded: ranks.Unsharded
    even: bool
    collate: str | Callable[[Any], Any]
    to: str
    output: Output
    cluster: ClusterOptions | None
    workers: int
    memory: int
    given_sizes: tuple[Any, Any]  # `workers` and `memory` as given, since their defaults follow the ranks
    start: str
    prefetch: int | None
    key: str | None
    name: str
    env: dict[str, str]
    worker_init: Callable[[], object] | None
    sample_timeout: float | None
    on_error: str
    max_errors: int
    share: bool
    priority: float

    @property
    def rank(self) -> int:
        return self.shard[0] if self.shard else 0

    @property
    def world(self) -> int:
        return self.shard[1] if self.shard else 1

    def settings(self, length: int | None, start: Start) -> Settings:
        rank = self.rank + self.unsharded.rank
        # Where the user has not asked for a fresh interpreter, in which modules are as their files say.
        compared = (self.share or start.preferred) and start.method == "spawn" and not self.cluster
        return Settings(
            recipe=Recipe(
                self.seed, self.shuffle, self.batch_size, rank, self.on_error, self.shard is not None
            ),
            drop_last=self.drop_last,
            rank=self.rank,
            world=self.world,
            unsharded_ranks=self.unsharded.world,
            even=self.even,
            has_steps=self.steps is not None,
            sampled=self.sampled,
            supplied=self.supplied,
            length=length,
            workers=self.workers or 1,
            prefetch=1 if self.inline else self.prefetch,
            memory=self.memory,
            largest_batch=machine.largest_batch(),
            sample_timeout=self.sample_timeout,
            name=self.name.encode(errors="backslashreplace").decode(),
            one_lap=isinstance(self.source, sources.AdaptedStreams),
            share=self.share and not self.inline,
            in_order=not (isinstance(thing := sources.callback_of(self.source), Adapter) and thing.any_order),
            cached=self.given_source is not self.source,
            windowed=goes_by_windows(self.source),
            inline=self.inline,
            max_errors=self.max_errors,
            run_name=label(run_name.of_this_process()),
            priority=self.priority,
            variables=variables_for(self.source) if compared else {},
        )

    def for_new_rank(self) -> "Options | None":
        """A copy, if `shard="auto"` has come to mean another rank since construction."""
        if not self.follows_launcher:
            return None
        try:
            shard = ranks.of_shard("auto", self.output.ranks())
        except ValueError:
            if self.world > 1:  # the launcher is taking its variables away
                return None
            raise
        if shard == self.shard or (shard[1] == 1 and not launchers.of_torch()):
            return None
        workers, memory = _workers(self.given_sizes[0], self.cluster), _memory(self.given_sizes[1])
        return _with_fitting_samplers(replace(self, shard=shard, workers=workers, memory=memory))

    def sampler_with_epochs(self) -> Any:
        """The sampler that has `set_epoch`, if any: perhaps the one inside a batch sampler."""
        found = (self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None))
        return next((each for each in found if callable(getattr(each, "set_epoch", None))), None)

    def job(self) -> sources.Job:
        return sources.job_of(self.given_source, self.collate, self.worker_init, self.env)

    def choose_start(self) -> Start:
        """Before each snapshot, since the trainer's threads come and go."""
        return start_method.choose(self.start if self.workers else "fork", self.job())

    @property
    def inline(self) -> bool:
        return not self.workers and not self.cluster

    @property
    def transport(self) -> str:
        """Until a worker has the job."""
        if not self.cluster or self.cluster.settings.address.startswith(("ipc:", "node")):
            return "shm"
        return "ucx" if self.cluster.settings.transport == "ucx" else "zmq"

    @property
    def sampled(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    @property
    def supplied(self) -> bool:
        """Whether the trainer draws the keys."""
        return self.sampled or isinstance(self.source, sources.Map)

    @property
    def batching(self) -> Batching:
        size = self.batch_size if self.batch_sampler is None else None
        return Batching(size, self.drop_last, self.collate, self.shard)


def checked(given: Any) -> Options:
    """`given` has a Loader's arguments as its attributes."""
    job = sources.job_of(given.source, given.collate, given.worker_init, given.env)
    plan = plan_of(given.source)
    if given.batch_size is None and job.collate != "stack" and not (plan and plan.sources[0].batches):
        raise ValueError("collate conflicts with batch_size=None, which yields items as they are")
    output, cluster = output_for(given.to, given.device), _cluster(given.cluster)
    source, share = sources.uncached(given.source), arguments.flag("share", given.share)
    start = arguments.choice("start", given.start, ("auto", "fork", "spawn"))
    endless = isinstance(given.steps, float) and given.steps == math.inf
    timeout = _optional(arguments.seconds, "sample_timeout", given.sample_timeout)
    options = Options(
        given_source=given.source,
        source=source,
        batch_size=_optional(arguments.integer, "batch_size", given.batch_size, 1, MAX_BATCH_SIZE),
        shuffle=arguments.flag("shuffle", given.shuffle),
        seed=arguments.integer("seed", given.seed, 0, 2**64 - 1),
        drop_last=arguments.flag("drop_last", given.drop_last),
        sampler=given.sampler,
        batch_sampler=given.batch_sampler,
        steps=math.inf if endless else _optional(arguments.integer, "steps", given.steps, 1),
        shard=None if given.shard is None else ranks.of_shard(given.shard, output.ranks()),
        follows_launcher=ranks.is_auto(given.shard),
        unsharded=ranks.without_shard(output.ranks()) if given.shard is None else ranks.Unsharded(),
        even=arguments.flag("even", given.even),
        collate=job.collate,
        to=given.to,
        output=output,
        cluster=cluster,
        workers=_workers(given.workers, cluster),
        memory=_memory(given.memory),
        given_sizes=(given.workers, given.memory),
        # Only their pickles can show that two loaders without a key have the same job.
        start="spawn" if share and start == "auto" and given.key is None else start,
        prefetch=_optional(arguments.integer, "prefetch", given.prefetch, 1),
        key=_optional(arguments.text, "key", given.key),
        name=sources.name_of(source) if given.name is None else arguments.text("name", given.name),
        env=job.env,
        worker_init=given.worker_init,
        sample_timeout=None if timeout == math.inf else timeout,
        on_error=arguments.choice("on_error", given.on_error, ("raise", "skip", "replace")),
        max_errors=arguments.integer("max_errors", given.max_errors, 0),
        share=share,
        priority=_priority(given.priority),
    )
    return _with_fitting_samplers(options)


def _optional(check: Callable[..., _Value], name: str, value: Any, *bounds: int) -> _Value | None:
    return None if value is None else check(name, value, *bounds)


def _with_fitting_samplers(options: Options) -> Options:
    for name, sampler in (("sampler", options.sampler), ("batch_sampler", options.batch_sampler)):
        if sampler is None:
            continue
        if isinstance(sampler, str | bytes) or not traits.is_iterable(sampler):
            raise TypeError(f"{name} must be an iterable of keys, not {show(sampler)}")
        if options.shuffle:
            raise ValueError(f"shuffle=True conflicts with {name}, which sets the order itself")
        replicas = getattr(getattr(sampler, "sampler", sampler), "num_replicas", 1)
        if options.world > 1 and isinstance(replicas, int) and replicas > 1:
            raise ValueError(f"{name} shards for itself, so shard would drop samples: leave one of them out")
    given = {"sampler": options.sampler is not None, "batch_size": options.batch_size != 1}
    for name, conflicts in (given | {"drop_last": options.drop_last}).items():
        if conflicts and options.batch_sampler is not None:
            raise ValueError(f"{name} conflicts with batch_sampler, which makes the batches itself")
    return options


def _workers(workers: Any, cluster: ClusterOptions | None) -> int:
    if workers is None:
        return 0 if cluster else min(MAX_WORKERS, machine.core_share())
    return arguments.integer("workers", workers, 0, MAX_WORKERS)


def _memory(memory: Any) -> int:
    if memory is None:
        memory = min(_MAX_DEFAULT_MEMORY, machine.memory_share())
    elif isinstance(memory, float) and memory.is_integer():
        memory = int(memory)  # as in 2e9
    return min(arguments.integer("memory", memory, 1), machine.largest_ring())


def _cluster(cluster: Any) -> ClusterOptions | None:
    if cluster is not None:
        return options_of("cluster", cluster)
    return options_of("STOKER_ADDRESS", address) if (address := os.environ.get("STOKER_ADDRESS")) else None


def _priority(priority: Any) -> float:
    if isinstance(priority, bool) or not isinstance(priority, numbers.Real):
        raise TypeError(f"priority must be a number, not {arguments.show(priority)}")
    if not MIN_PRIORITY <= float(priority) <= MAX_PRIORITY:
        raise ValueError(f"priority must be from {MIN_PRIORITY} to {MAX_PRIORITY}, not {priority}")
    return float(priority)
