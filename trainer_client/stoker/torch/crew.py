"""The Loader behind a DataLoader: for one epoch, or for all of them with `persistent_workers`."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset

from stoker.loader import Loader
from stoker.torch import collation, datapipes, sources
from stoker_protocol.sources import AdaptedStreams, takes_whole_batches

if TYPE_CHECKING:
    from stoker.torch.dataloader import DataLoader

_STOCK_PREFETCH_FACTOR = 2


def rank_and_world() -> tuple[int, int]:
    distributed = torch.distributed
    started = distributed.is_available() and distributed.is_initialized()
    return (distributed.get_rank(), distributed.get_world_size()) if started else (0, 1)


class Keys:
    """The Loader's sampler. It gives the iterator that the epoch has opened."""

    def __init__(self) -> None:
        self.opened: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        opened, self.opened = self.opened, None
        if opened is None:
            raise RuntimeError(
                "this epoch was interrupted, and its sampler cannot go back: call iter() again"
            )
        return opened


class Crew:
    """Its workers end when it is collected."""

    def __init__(self, owner: "DataLoader", base_seed: int) -> None:
        self.base_seed = base_seed
        self.age = 0  # epochs before the one that it has begun last
        self.keys = Keys()
        cluster = owner._connected()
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
        context, factor = owner.multiprocessing_context, owner.prefetch_factor
        options: dict[str, Any] = {
            "seed": rank,
            "shard": (0, 1),
            "to": "torch",
            "device": owner.device,
            "cluster": cluster,
            "workers": 0 if cluster else owner.num_workers,
            "start": "auto" if context is None or context.get_start_method() == "fork" else "spawn",
            "prefetch": factor * workers.count if factor and factor != _STOCK_PREFETCH_FACTOR else None,
        }
        self.in_place = False
        if isinstance(dataset, IterableDataset):
            batches = sources.Batches(dataset, workers, owner.collate_fn, owner.batch_size, owner.drop_last)
            source: Any = AdaptedStreams(batches, max(1, workers.count), exclusive=not cluster)
            ranks = {"RANK": str(rank), "WORLD_SIZE": str(world)} if cluster and world > 1 else None
            options |= {"batch_size": None, "env": ranks}
        else:
            source = self._indexed(owner, dataset, workers, options)
            if owner.worker_init_fn and not cluster:  # there, the seed comes only with the first task
                options["worker_init"] = source.set_epoch
        self.loader = Loader(source, **options)

    def _indexed(
        self, owner: "DataLoader", dataset: Any, workers: sources.Workers, options: dict[str, Any]
    ) -> sources.Indexed:
        if owner.batch_sampler is None:
            options |= {"batch_size": None, "sampler": self.keys}
            return sources.Unbatched(dataset, workers, owner.collate_fn)
        whole = takes_whole_batches(dataset)
        self.in_place = not whole and collation.is_stock(owner.collate_fn)
        collate = collation.DefaultCollate() if self.in_place else collation.Collate(owner.collate_fn)
        options |= {"batch_sampler": self.keys, "collate": collate}
        return (sources.InBatches if whole else sources.Indexed)(dataset, workers)
