"""What a DataLoader keeps from one Loader to the next: the way to its workers, and the running totals."""

import os
import weakref
from typing import Any

import torch

from stoker.cluster import Cluster
from stoker.extension import LoaderControl, ReceiverHold, options_of
from stoker.loader import Loader
from stoker.torch.epoch_loader import EpochLoader, rank_and_world
from stoker_protocol.system import signals


class LoaderFactory:
    def __init__(self, cluster: Cluster | str | None, device: Any, key: str | None) -> None:
        self.cluster = cluster
        self.device = device
        self.key = key
        self._held: Cluster | ReceiverHold | None = None  # so that no later epoch waits for a receiver
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._latest: LoaderControl | None = None
        self._group: Any = None

    @property
    def address(self) -> Cluster | str | None:
        return os.environ.get("STOKER_ADDRESS") if self.cluster is None else self.cluster

    def new(self, owner: torch.utils.data.DataLoader, base_seed: int, *, in_order: bool) -> EpochLoader:
        cluster = self._connected()
        made = EpochLoader(owner, base_seed, cluster, self.device, self.key, in_order)
        if self._held is None and cluster is None and owner.num_workers:
            self._held = ReceiverHold()
        return made

    def use(self, current: EpochLoader) -> None:
        self._loaders.add(current.loader)
        if self._latest and self._latest is not current.control:
            current.control.continue_stats(self._latest)
        self._latest = current.control

    def stats(self) -> dict[str, Any]:
        return self._latest.stats() if self._latest else {}

    def agreed(self, seed: int) -> int:
        """Rank 0's."""
        if rank_and_world()[1] == 1:
            return seed
        self._group = self._group or torch.distributed.new_group(backend="gloo")
        shared = torch.tensor(seed)
        torch.distributed.broadcast(shared, src=0, group=self._group)
        return int(shared)

    def close(self) -> None:
        with signals.deferred():
            while self._loaders:
                self._loaders.pop().close()
            if self._held is not None:
                self._held.close()
            self._held = None

    def _connected(self) -> Cluster | None:
        address = self.address
        if isinstance(address, Cluster):
            return address
        if self._held is None and address:
            self._held = Cluster(options_of("cluster" if self.cluster else "STOKER_ADDRESS", address))
        return self._held if isinstance(self._held, Cluster) else None
