"""The Loader behind a DataLoader: for one epoch, or for all of them with `persistent_workers`."""

import logging
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from stoker.cluster import Cluster
from stoker.extension import AdaptedStreams, LoaderControl, fork_is_safe, global_method
from stoker.loader import Loader
from stoker.logs import log
from stoker.torch import collation, datapipes, sources
from stoker.torch.sampler_keys import SamplerKeys
from stoker_protocol.determinism import object_walk
from stoker_protocol.inspection.traits import takes_whole_batches
from stoker_protocol.system.launchers import of_torch

_STOCK_PREFETCH_FACTOR = 2


def rank_and_world() -> tuple[int, int]:
    return of_torch() or (0, 1)


class EpochLoader:
    """Its workers end when it is collected."""

    def __init__(
        self,
        owner: DataLoader,
        base_seed: int,
        cluster: Cluster | None,
        device: Any,
        key: str | None,
        in_order: bool,
    ) -> None:
        self.base_seed = base_seed
        self.age = 0  # epochs before the one that it has begun last
        self.epoch: Callable[[], Any] = lambda: None  # a weak reference to the last iterator that it served
        self.keys = SamplerKeys(on_demand=not owner.num_workers and not cluster)
        dataset, (rank, world) = datapipes.unwrapped(owner.dataset), rank_and_world()
        piped = datapipes.is_pipe(dataset)
        workers = sources.Workers(
            max(1, owner.num_workers) if cluster else owner.num_workers,
            owner.worker_init_fn,
            base_seed=None if cluster else base_seed,
            token=b"" if cluster else os.urandom(16),
            rank=rank if piped else 0,
            world=world if piped else 1,
        )
        factor, function = owner.prefetch_factor, collation.function_for(owner.collate_fn)
        options: dict[str, Any] = {
            "seed": rank,
            "shard": (0, 1),
            "to": "torch",
            "device": device,
            "cluster": cluster,
            "workers": 0 if cluster else owner.num_workers,
            "start": _start(owner.multiprocessing_context),
            "key": key if cluster else None,  # here, each snapshot is a new job, as under torch
            "prefetch": factor * workers.count if factor and factor != _STOCK_PREFETCH_FACTOR else None,
        }
        self.in_place = False
        any_order = self.any_order = not in_order and bool(owner.num_workers or cluster)
        if isinstance(dataset, IterableDataset):
            batches = sources.Batches(dataset, workers, function, owner.batch_size, owner.drop_last)
            batches.any_order = any_order
            source: Any = AdaptedStreams(batches, max(1, workers.count), exclusive=not cluster)
            ranks = {"RANK": str(rank), "WORLD_SIZE": str(world)} if cluster and world > 1 else None
            options |= {"batch_size": None, "env": ranks}
        else:
            source = self._indexed(owner, dataset, workers, function, options)
            source.any_order = any_order
            if owner.worker_init_fn and not cluster:  # there, the seed comes only with the first task
                options["worker_init"] = source.set_epoch
        self.loader = Loader(source, **options)
        self.control = LoaderControl(self.loader)
        if owner.persistent_workers and cluster:
            _warn_of_shared_tensors(dataset)

    def _shutdown_workers(self) -> None:
        """As on torch's iterator, where programs call it to end persistent workers."""
        self.loader.close()

    def _indexed(
        self,
        owner: DataLoader,
        dataset: Any,
        workers: sources.Workers,
        function: Any,
        options: dict[str, Any],
    ) -> sources.Indexed:
        if owner.batch_sampler is None:
            options |= {"batch_size": None, "sampler": self.keys}
            return sources.Unbatched(dataset, workers, function)
        whole = takes_whole_batches(dataset)
        if whole and type(owner.batch_sampler) is not BatchSampler:  # its batches need not be lists
            options |= {"batch_size": None, "sampler": self.keys}
            return sources.Unbatched(dataset, workers, function, "__getitems__")
        self.in_place = not whole and collation.is_stock(owner.collate_fn)
        collate = collation.DefaultCollate() if self.in_place else collation.Collate(function)
        options |= {"batch_sampler": self.keys, "collate": collate}
        self.keys.for_empty = [collation.NoSample]
        return (sources.InBatches if whole else sources.Indexed)(dataset, workers)


def _start(context: Any) -> str:
    if context is None:
        return "auto"
    if context.get_start_method() != "fork":
        return "spawn"
    # "auto" keeps clear of native threads, but would follow the global method that this context overrides.
    return "fork" if global_method() and fork_is_safe() else "auto"


def _warn_of_shared_tensors(dataset: Any) -> None:
    for path, held in object_walk.walk({"dataset": dataset}):
        if isinstance(held, torch.Tensor) and held.is_cpu and held.is_shared():
            text = "is in shared memory, but a cluster's workers get a copy, and see no change to it"
            log(logging.WARNING, type(dataset).__name__, f"{path} {text}. Leave persistent_workers off")
            return
