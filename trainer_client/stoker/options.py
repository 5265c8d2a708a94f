"""Checks a Loader's arguments, and fills in the automatic ones."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stoker import ranks
from stoker.receiver.messages import Settings
from stoker_protocol import arguments, machine, sources
from stoker_protocol.arguments import show
from stoker_protocol.collate import COLLATES
from stoker_protocol.errors import ClusterError
from stoker_protocol.limits import MAX_BATCH_BYTES, MAX_BATCH_SIZE, MAX_WORKERS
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

    def __post_init__(self) -> None:
        self._check_order()
        self._check_samplers()
        self._check_workers()
        self._check_output()
        self.name = sources.name_of(self.source) if self.name is None else arguments.text("name", self.name)
        self.key = None if self.key is None else arguments.text("key", self.key)
        self.on_error = arguments.choice("on_error", self.on_error, ("raise", "skip", "replace"))
        self.max_errors = arguments.integer("max_errors", self.max_errors, 0)

    def settings(self, length: int | None) -> Settings:
        rank, world = self.shard or (0, 1)
        own_rank, unsharded = self._unsharded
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
            prefetch=self.prefetch if self.workers else 1,
            memory=self.memory,
            largest_batch=min(MAX_BATCH_BYTES, machine.usable_memory()),
            sample_timeout=self.sample_timeout,
        )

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
        self._unsharded = ranks.detected() if self.shard is None else (0, 1)
        self.shard = None if self.shard is None else ranks.of_shard(self.shard)

    def _check_samplers(self) -> None:
        for name, sampler in (("sampler", self.sampler), ("batch_sampler", self.batch_sampler)):
            if sampler is None:
                continue
            if isinstance(sampler, str | bytes) or not sources.is_iterable(sampler):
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
        if self.workers is None:
            self.workers = min(MAX_WORKERS, max(1, machine.usable_cores() // machine.local_ranks()))
        self.workers = arguments.integer("workers", self.workers, 0, MAX_WORKERS)
        self.start = arguments.choice("start", self.start, ("auto", "fork", "spawn"))
        if self.prefetch is not None:
            self.prefetch = arguments.integer("prefetch", self.prefetch, 1)
        if self.memory is None:
            self.memory = min(_MAX_DEFAULT_MEMORY, memory_share())
        elif isinstance(self.memory, float) and self.memory.is_integer():
            self.memory = int(self.memory)  # as in 2e9
        self.memory = arguments.integer("memory", self.memory, 1)
        if self.worker_init is not None:
            arguments.function("worker_init", self.worker_init)
        if self.sample_timeout is not None:
            seconds = arguments.seconds("sample_timeout", self.sample_timeout)
            self.sample_timeout = seconds if math.isfinite(seconds) else None
        self.env = _environment({} if self.env is None else self.env)
        if self.cluster is not None and not isinstance(self.cluster, str):
            raise TypeError(f"cluster must be an address, not {show(self.cluster)}")
        if address := self.cluster or os.environ.get("STOKER_ADDRESS"):
            raise ClusterError(
                f"cluster {show(address)} cannot be used: this release runs workers on this machine only. "
                "Leave out cluster and unset STOKER_ADDRESS"
            )

    def _check_output(self) -> None:
        if not callable(self.collate):
            self.collate = arguments.choice("collate", self.collate, COLLATES)
        if self.batch_size is None and self.collate != "stack":
            raise ValueError("collate conflicts with batch_size=None, which yields items as they are")
        if arguments.choice("to", self.to, ("numpy", "torch", "jax", "cupy")) != "numpy":
            raise ValueError(f'to={self.to!r} is not in this release: use to="numpy"')
        if self.device is not None and str(self.device) != "cpu":
            raise ValueError(f'device={show(self.device)} conflicts with to="numpy", which stays on the host')


def memory_share() -> int:
    """A quarter of this rank's share of the machine's memory."""
    return machine.usable_memory() // (4 * machine.local_ranks())


def _environment(env: Any) -> dict[str, str]:
    if not isinstance(env, Mapping):
        raise TypeError(f"env must map names to strings, not {show(env)}")
    for name, value in env.items():
        # The value is not shown: it may be a secret.
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"env must map names to strings, but {show(name)} has a {type(value).__name__}")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env cannot set {show(name)}: it has an empty name, a name with '=', or a NUL")
    return dict(env)
