"""Checks a Loader's arguments, and fills in the automatic ones."""

import copy
import math
import os
from dataclasses import dataclass
from typing import Any

from stoker import ranks, start_method
from stoker.cluster import Cluster
from stoker.outputs import output_for
from stoker.receiver.messages import Settings
from stoker.target import target_of
from stoker_protocol import arguments, launchers, machine, sources, traits
from stoker_protocol.adapting import Adapter
from stoker_protocol.arguments import show
from stoker_protocol.limits import MAX_BATCH_SIZE, MAX_WORKERS
from stoker_protocol.offering import variables_for
from stoker_protocol.orders import Recipe

_MAX_DEFAULT_MEMORY = 4 << 30


@dataclass(kw_only=True)
class Options:
    """The arguments as given, and then as checked."""

    source: Any
    batch_size: int | None
    shuffle: bool
    seed: int
    drop_last: bool
    sampler: Any
    batch_sampler: Any
    steps: float | None
    shard: Any
    even: bool
    collate: Any
    to: str
    device: Any
    cluster: Any
    workers: Any
    start: str
    prefetch: int | None
    memory: Any
    key: str | None
    name: Any
    env: Any
    worker_init: Any
    sample_timeout: float | None
    on_error: str
    max_errors: int
    share: bool

    def __post_init__(self) -> None:
        self.given_source, self.source = self.source, sources.uncached(self.source)
        self.follows_launcher = ranks.is_auto(self.shard)
        self._given_sizes = self.workers, self.memory
        self._check_output()
        self._check_order()
        self._check_samplers()
        self._check_cluster()
        self._check_workers()
        self.name = sources.name_of(self.source) if self.name is None else arguments.text("name", self.name)
        self.key = None if self.key is None else arguments.text("key", self.key)
        self.on_error = arguments.choice("on_error", self.on_error, ("raise", "skip", "replace"))
        self.max_errors = arguments.integer("max_errors", self.max_errors, 0)
        self.share = arguments.flag("share", self.share)
        if self.share and self.start == "auto" and self.key is None:
            self.start = "spawn"  # only their pickles can show that two loaders have the same job

    def settings(self, length: int | None) -> Settings:
        rank, world = self.shard or (0, 1)
        own_rank, unsharded, _ = self.unsharded
        return Settings(
            recipe=Recipe(
                self.seed,
                self.shuffle,
                self.batch_size,
                rank + own_rank,
                self.on_error,
                self.shard is not None,
            ),
            drop_last=self.drop_last,
            rank=rank,
            world=world,
            unsharded_ranks=unsharded,
            even=self.even,
            has_steps=self.steps is not None,
            sampled=self.sampled,
            supplied=self.sampled or isinstance(self.source, sources.Map),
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
            variables=variables_for(self.source) if self._compares_variables else {},
        )

    def for_new_rank(self) -> "Options | None":
        """A copy, if `shard="auto"` has come to mean another rank since construction."""
        if not self.follows_launcher:
            return None
        try:
            shard = ranks.of_shard("auto", self.output.ranks())
        except ValueError:
            if self.shard[1] > 1:  # the launcher is taking its variables away
                return None
            raise
        if shard == self.shard or (shard[1] == 1 and not launchers.of_torch()):
            return None
        moved = copy.copy(self)
        moved.shard, (moved.workers, moved.memory) = shard, self._given_sizes
        moved._check_samplers()
        moved._check_workers()
        return moved

    def sampler_with_epochs(self) -> Any:
        """The sampler that has `set_epoch`, if any: perhaps the one inside a batch sampler."""
        found = (self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None))
        return next((each for each in found if callable(getattr(each, "set_epoch", None))), None)

    def job(self) -> sources.Job:
        return sources.job_of(self.given_source, self.collate, self.worker_init, self.env)

    def choose_start(self) -> None:
        """Before each snapshot, since the trainer's threads come and go."""
        self.local_start = start_method.choose(self.start if self.workers else "fork", self.job())

    @property
    def _compares_variables(self) -> bool:
        """Where the user has not asked for a fresh interpreter, in which modules are as their files say."""
        unasked = self.share or self.local_start.preferred is not None
        return unasked and self.local_start.method == "spawn" and not self.cluster

    @property
    def inline(self) -> bool:
        return not self.workers and not self.cluster

    @property
    def transport(self) -> str:
        """Until a worker has the job."""
        if not self.cluster or self.cluster.settings.address.startswith("ipc:"):
            return "shm"
        return "ucx" if self.cluster.settings.transport == "ucx" else "zmq"

    @property
    def sampled(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    def _check_order(self) -> None:
        if self.batch_size is not None:
            self.batch_size = arguments.integer("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        self.shuffle = arguments.flag("shuffle", self.shuffle)
        self.seed = arguments.integer("seed", self.seed, 0, 2**64 - 1)
        self.drop_last = arguments.flag("drop_last", self.drop_last)
        self.even = arguments.flag("even", self.even)
        if self.steps is not None and not (isinstance(self.steps, float) and self.steps == math.inf):
            self.steps = arguments.integer("steps", self.steps, 1)
        self.unsharded = ranks.without_shard(self.output.ranks()) if self.shard is None else ranks.Unsharded()
        self.shard = None if self.shard is None else ranks.of_shard(self.shard, self.output.ranks())

    def _check_samplers(self) -> None:
        for name, sampler in (("sampler", self.sampler), ("batch_sampler", self.batch_sampler)):
            if sampler is None:
                continue
            if isinstance(sampler, str | bytes) or not traits.is_iterable(sampler):
                raise TypeError(f"{name} must be an iterable of keys, not {show(sampler)}")
            if self.shuffle:
                raise ValueError(f"shuffle=True conflicts with {name}, which sets the order itself")
            replicas = getattr(getattr(sampler, "sampler", sampler), "num_replicas", 1)
            if self.shard and self.shard[1] > 1 and isinstance(replicas, int) and replicas > 1:
                raise ValueError(
                    f"{name} shards for itself, so shard would drop samples: leave one of them out"
                )
        if self.batch_sampler is not None:
            given = {"sampler": self.sampler is not None, "batch_size": self.batch_size != 1}
            for name, conflicts in (given | {"drop_last": self.drop_last}).items():
                if conflicts:
                    raise ValueError(f"{name} conflicts with batch_sampler, which makes the batches itself")

    def _check_workers(self) -> None:
        if self.workers is None and self.cluster:
            self.workers = 0
        elif self.workers is None:
            self.workers = min(MAX_WORKERS, machine.core_share())
        self.workers = arguments.integer("workers", self.workers, 0, MAX_WORKERS)
        self.start = arguments.choice("start", self.start, ("auto", "fork", "spawn"))
        if self.prefetch is not None:
            self.prefetch = arguments.integer("prefetch", self.prefetch, 1)
        if self.memory is None:
            self.memory = min(_MAX_DEFAULT_MEMORY, machine.memory_share())
        elif isinstance(self.memory, float) and self.memory.is_integer():
            self.memory = int(self.memory)  # as in 2e9
        self.memory = min(arguments.integer("memory", self.memory, 1), machine.largest_ring())
        if self.sample_timeout is not None:
            seconds = arguments.seconds("sample_timeout", self.sample_timeout)
            self.sample_timeout = seconds if math.isfinite(seconds) else None

    def _check_cluster(self) -> None:
        if isinstance(self.cluster, Cluster):
            self.cluster = self.cluster._open_target()
        elif self.cluster is not None:
            self.cluster = target_of("cluster", self.cluster)
        elif address := os.environ.get("STOKER_ADDRESS"):
            self.cluster = target_of("STOKER_ADDRESS", address)

    def _check_output(self) -> None:
        job = self.job()
        self.collate, self.env = job.collate, job.env
        if self.batch_size is None and self.collate != "stack":
            raise ValueError("collate conflicts with batch_size=None, which yields items as they are")
        self.output = output_for(self.to, self.device)
