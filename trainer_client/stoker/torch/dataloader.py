"""The public DataLoader."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

from msgspec.structs import replace
from torch.utils import data

from stoker.cluster import Cluster
from stoker.extension import options_of, output_for
from stoker.logs import log
from stoker.torch import datapipes, generators, samplers, state
from stoker.torch.bookmark import Bookmark
from stoker.torch.epoch_loader import EpochLoader, rank_and_world
from stoker.torch.iterator import EpochIterator
from stoker.torch.loader_factory import LoaderFactory
from stoker.torch.state import Origin
from stoker_protocol import arguments
from stoker_protocol.sources import Cached
from stoker_protocol.steps.description import goes_by_windows

_PICKLED = ("_cluster", "_device", "_place", "_restored", "_skip")
_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(data.DataLoader[_Sample]):  # type: ignore[misc]
    """torch's DataLoader, with its arguments, its order and its types, on Stoker's workers.

    docs/torch.md lists the differences. With `num_workers=0`, an IterableDataset has global generators of its
    own, and a sample's GPU tensor is pickled.

    Args:
        cluster: A Cluster or an address; by default `STOKER_ADDRESS`, else workers on this machine.
        device: Where the batches' tensors are to lie. Copies to a GPU run a step ahead.
        key: Your name for this exact dataset. On a cluster its job is then warm without a look at its
            content.
    """

    cluster: Any = None
    device: Any = None
    key: Any = None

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
        key: str | None = None,
    ) -> None:
        if isinstance(dataset, Cached):
            raise TypeError(
                "a stoker.Cached needs stoker.Loader(..., to='torch'), whose workers last from epoch to epoch"
            )
        if goes_by_windows(dataset):
            raise TypeError(
                "this stoker.Pipeline sets its own order, so it needs stoker.Loader(..., to='torch')"
            )
        given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        ours = {name: given.pop(name) for name in ("cluster", "device", "key")}
        self._loaders = LoaderFactory(cluster, device, None if key is None else arguments.text("key", key))
        # Lightning rebuilds a loader from these. A subclass may have its own use for the names.
        self.__dict__.update({name: value for name, value in ours.items() if value is not None})
        if cluster is not None and not isinstance(cluster, Cluster):
            options_of("cluster", cluster)
        if device is not None:
            output_for("torch", device)
        if isinstance(dataset, data.IterDataPipe) and shuffle is not None:
            datapipes.set_shuffle(dataset, given.pop("shuffle"))
        del given["in_order"]  # which torch has had only since 2.6
        super().__init__(**given)
        self.in_order = in_order
        self._bookmark = Bookmark()
        self._iterator: EpochLoader | None = None  # Lightning sets this to None to stop persistent workers

    def __iter__(self) -> EpochIterator:
        """With persistent workers there is one iterator, which this starts anew, as under torch."""
        if self._iterator and self._iterator.control.closed:
            self._iterator = None
        epoch: EpochIterator | None = self._iterator.epoch() if self._iterator else None
        if epoch:
            epoch.open()
            return epoch
        return EpochIterator(self, self._bookmark, self._loaders)

    def state_dict(self) -> dict[str, Any]:
        """A JSON-safe record of the batches that you have taken, and of how their epoch was shuffled."""
        origin, place, own = self._origin(), self._bookmark.place, samplers.own_generators(self)
        # Without workers, a RandomSampler makes one more draw, but only if the loop asks past the last batch.
        may_draw = not self.num_workers and own and place.sampler_epoch is None
        if origin.streams is None and place.count and place.count == origin.batches and not may_draw:
            place = replace(place, over=True)
        if self._bookmark.restored:
            generators.restore(own, self._bookmark.restored)
        return state.save(origin, rank_and_world()[0], place, generators.encoded(own))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next `iter()` go on from there. Raises StateError for another DataLoader's state."""
        self._bookmark.load(*state.load(state_dict, self._origin(), rank_and_world()[0]))

    def stats(self) -> dict[str, Any]:
        """Those of `stoker.Loader`. Before the first `iter()` there are only `name` and `epoch`."""
        own = {"name": type(datapipes.unwrapped(self.dataset)).__name__, "epoch": self._bookmark.place.epoch}
        return self._loaders.stats() | own

    def close(self) -> None:
        """Stops the workers now rather than when it is collected. The next `iter()` starts new ones."""
        self._loaders.close()
        self._iterator = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings and the place, and nothing that runs."""
        loaders, mark = self._loaders, self._bookmark
        kept = (loaders.cluster, loaders.device, mark.place, mark.restored, mark.skip)
        others = {name: value for name, value in vars(self).items() if name not in ("_loaders", "_bookmark")}
        return others | dict(zip(_PICKLED, kept, strict=True), _iterator=None, _job_key=loaders.key)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        cluster, device, *mark = (attributes[name] for name in _PICKLED)
        others = {name: value for name, value in attributes.items() if name not in _PICKLED}
        loaders = LoaderFactory(cluster, device, others.pop("_job_key", None))
        self.__dict__.update(others, _loaders=loaders, _bookmark=Bookmark(*mark))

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
        if not self._loaders.address:
            super().check_worker_number_rationality()

    def _origin(self) -> Origin:
        dataset, batches = datapipes.unwrapped(self.dataset), None
        streams = max(1, self.num_workers) if isinstance(dataset, data.IterableDataset) else None
        with contextlib.suppress(TypeError, NotImplementedError):
            batches = None if streams else len(self)
        size = getattr(self.batch_sampler, "batch_size", None)
        size = size if type(size) is int else None
        return Origin(type(dataset).__name__, batches, size, streams, rank_and_world()[1])
