"""The public DataLoader."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from msgspec.structs import replace
from torch.utils import data

from stoker import runtime
from stoker.cluster import Cluster, target_of
from stoker.loader import Loader
from stoker.logs import log
from stoker.outputs.to_torch import device_of
from stoker.reader import Reader
from stoker.torch import datapipes, generators, state
from stoker.torch.crew import Crew, rank_and_world
from stoker.torch.epoch import Epoch
from stoker.torch.state import Origin, Place
from stoker_protocol.sources import Cached

_MAX_NESTING = 8  # of samplers


class DataLoader(data.DataLoader):  # type: ignore[misc]
    """torch's DataLoader, with its arguments, its order and its types, on Stoker's workers.

    docs/torch.md lists the differences.

    Args:
        cluster: A Cluster or an address; by default `STOKER_ADDRESS`, else workers on this machine.
        device: Where the batches' tensors are to lie. Copies to a GPU run a step ahead.
    """

    cluster: Any = None
    device: Any = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        cluster: Cluster | str | None = None,
        device: Any = None,
    ) -> None:
        if isinstance(dataset, Cached):
            raise TypeError(
                "a stoker.Cached needs stoker.Loader(..., to='torch'), whose workers last from epoch to epoch"
            )
        given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        ours = {name: given.pop(name) for name in ("cluster", "device")}
        self._cluster, self._device = cluster, device
        # Lightning rebuilds a loader from these. A subclass may have its own use for the names.
        self.__dict__.update({name: value for name, value in ours.items() if value is not None})
        if cluster is not None and not isinstance(cluster, Cluster):
            target_of("cluster", cluster)
        if device is not None:
            device_of(device)
        if isinstance(dataset, data.IterDataPipe) and shuffle is not None:
            datapipes.set_shuffle(dataset, given.pop("shuffle"))
        if in_order:
            del given["in_order"]  # which torch has had only since 2.6
        super().__init__(**given)
        self._place = Place()  # of the last epoch that gave a batch, or from a state
        self._restored: dict[str, Any] | None = None  # the state's generators, until a batch has been taken
        self._skip = 0  # batches, at the start of the next epoch
        self._seed_and_age: Callable[[], tuple[int, int]] | None = None  # in place of torch's draw
        self._on_load: Callable[[int], None] | None = None  # tells a framework the epoch that comes next
        self._iterator: Crew | None = None  # Lightning sets this to None to stop persistent workers
        self._advanced: weakref.ref[Epoch] | None = None  # the iterator that gave the last batch
        self._latest: Reader | None = None
        self._held: Cluster | runtime.Hold | None = None  # so that no later epoch waits for a receiver
        self._group: Any = None
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()

    def __iter__(self) -> Epoch:
        """With persistent workers there is one iterator, which this starts anew, as under torch."""
        if epoch := self._iterator and self._iterator.epoch and self._iterator.epoch():
            epoch.open()
            return epoch
        return Epoch(self)

    def state_dict(self) -> dict[str, Any]:
        """A JSON-safe record of the batches that you have taken, and of how their epoch was shuffled."""
        origin, place = self._origin(), self._place
        # Without workers, a RandomSampler makes one more draw, but only if the loop asks past the last batch.
        may_draw = not self.num_workers and self._generators() and place.sampler_epoch is None
        if origin.streams is None and place.batches and place.batches == origin.batches and not may_draw:
            place = replace(place, over=True)
        if self._restored:
            generators.restore(self._generators(), self._restored)
        return state.save(origin, rank_and_world()[0], place, generators.encoded(self._generators()))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next `iter()` go on from there. Raises StateError for another DataLoader's state."""
        self._place, self._restored = state.load(state_dict, self._origin(), rank_and_world()[0])
        if self._on_load:
            self._on_load(self._next_epoch())

    def stats(self) -> dict[str, Any]:
        """Those of `stoker.Loader`. Before the first `iter()` there are only `name` and `epoch`."""
        own = {"name": type(datapipes.unwrapped(self.dataset)).__name__, "epoch": self._place.epoch}
        return (self._latest.stats() if self._latest else {}) | own

    def close(self) -> None:
        """Stops the workers now rather than when it is collected. The next `iter()` starts new ones."""
        while self._loaders:
            self._loaders.pop().close()
        if self._held is not None:
            self._held.close()
        self._iterator = self._held = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        running = (
            "_iterator",
            "_latest",
            "_held",
            "_group",
            "_seed_and_age",
            "_on_load",
            "_advanced",
            "_loaders",
        )
        return vars(self) | dict.fromkeys(running)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes, _loaders=weakref.WeakSet())

    def __getattr__(self, name: str) -> Any:
        if name == "_is_accelerate_prepared":
            advice = "use stoker.torch.prepare(accelerator, loader) to keep Stoker's"
            log(
                logging.WARNING,
                self._origin().dataset,
                f"Accelerate swaps it for torch's DataLoader: {advice}",
            )
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def check_worker_number_rationality(self) -> None:
        if self._cluster is None and not os.environ.get("STOKER_ADDRESS"):
            super().check_worker_number_rationality()

    # The rest is for its epochs.

    def _connected(self) -> Cluster | None:
        if isinstance(self._cluster, Cluster):
            return self._cluster
        if self._held is None:
            if address := self._cluster or os.environ.get("STOKER_ADDRESS"):
                self._held = Cluster(target_of("cluster" if self._cluster else "STOKER_ADDRESS", address))
            elif self.num_workers:
                self._held = runtime.Hold()
        return self._held if isinstance(self._held, Cluster) else None

    def _next_epoch(self) -> int:
        place = self._place
        return place.epoch + (place.base_seed is not None and (place.over or self._restored is None))

    def _origin(self) -> Origin:
        dataset, batches = datapipes.unwrapped(self.dataset), None
        streams = max(1, self.num_workers) if isinstance(dataset, data.IterableDataset) else None
        with contextlib.suppress(TypeError, NotImplementedError):
            batches = None if streams else len(self)
        size = getattr(self.batch_sampler, "batch_size", None)
        size = size if type(size) is int else None
        return Origin(type(dataset).__name__, batches, size, streams, rank_and_world()[1])

    def _samplers(self) -> list[Any]:
        """From the outermost in."""
        found = [self._index_sampler]
        for sampler in found:
            for name in ("batch_sampler", "sampler") if len(found) < _MAX_NESTING else ():
                found += [inner] if (inner := getattr(sampler, name, None)) is not None else []
        return found

    def _generators(self) -> dict[str, generators.Generator]:
        owners = {"loader": self} | {f"sampler {depth}": each for depth, each in enumerate(self._samplers())}
        return generators.held_by(owners)

    def _sampler_epoch(self) -> int | None:
        epochs = (getattr(each, "epoch", None) for each in self._samplers() if hasattr(each, "set_epoch"))
        return next((epoch for epoch in epochs if type(epoch) is int), None)

    def _set_sampler_epoch(self, epoch: int) -> None:
        for sampler in self._samplers():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def _agreed(self, seed: int) -> int:
        """Rank 0's."""
        if rank_and_world()[1] == 1:
            return seed
        self._group = self._group or torch.distributed.new_group(backend="gloo")
        shared = torch.tensor(seed)
        torch.distributed.broadcast(shared, src=0, group=self._group)
        return int(shared)
