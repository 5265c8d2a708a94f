"""A dataset as executors run it: as torch's workers would, with `get_worker_info` and `worker_init_fn`.

Each pass has a 63-bit number, which `set_epoch` brings here and which stands for the epoch's base seed. The
dataset's own `set_epoch` is hidden, since under torch only the user calls that.
"""

import contextlib
import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data._utils import worker as stock

from stoker.extension import Adapter, Verbatim, this_executor
from stoker.torch import collation, datapipes, generators
from stoker.torch.collation import NoSample
from stoker.torch.generators import GLOBALS
from stoker_protocol.arrays import as_array
from stoker_protocol.determinism import object_walk
from stoker_protocol.determinism.seeds import derive
from stoker_protocol.inspection import epoch_owners


@dataclass(frozen=True)
class Workers:
    count: int  # 0 for the trainer's own process
    init_fn: Callable[[int], object] | None
    # None on a cluster, where one warm job serves every epoch and any seed. Else with a token that makes the
    # job unlike any other, whose executors would have had their dataset changed by `init_fn`.
    base_seed: int | None
    token: bytes
    rank: int  # both are for DataPipes
    world: int

    def enter(self, dataset: Any, number: int, lap: int) -> Any:
        """Makes this process worker `number`, and returns its WorkerInfo."""
        seed = (lap if self.base_seed is None else self.base_seed) + number
        generators.seed_globals(seed, derive("numpy", seed), seed)
        if datapipes.is_pipe(dataset):
            datapipes.shard(dataset, max(1, self.count) * self.world, number * self.world + self.rank)
        if not self.count:
            return None
        collation.keep_out_of_shared_memory()
        info = stock._worker_info = stock.WorkerInfo(
            id=number, num_workers=self.count, seed=seed, dataset=dataset
        )
        if self.init_fn is not None:
            self.init_fn(number)
        return info


def _outline(dataset: Any) -> list[Any]:
    """What a key does not vouch for: a trainer calls `set_epoch` on one dataset under one key."""
    owners = [
        value for _, value in object_walk.walk({"dataset": dataset}) if hasattr(type(value), "set_epoch")
    ]
    length = None
    with contextlib.suppress(TypeError, NotImplementedError):
        length = len(dataset)
    return [type(dataset).__qualname__, length, list(map(_set_by_epoch, owners))]


def _set_by_epoch(owner: Any) -> dict[str, Any]:
    """With what its `set_epoch` may change in place."""
    named = epoch_owners.attributes_of(owner).items()
    in_place = {
        name: value for name, value in named if type(value) in (list, dict) or as_array(value) is not None
    }
    return in_place | epoch_owners.assigned_in(owner)


class Indexed(Adapter):
    def __init__(self, dataset: Any, workers: Workers) -> None:
        self.dataset = dataset
        self.name = type(dataset).__name__
        self.workers = workers
        self._entered = not workers.count

    def __getitem__(self, key: Any) -> Any:
        return key if key is NoSample else self.dataset[key]

    def originals(self) -> list[Any]:
        return [self.dataset]

    def settings(self) -> list[Any]:
        return [_outline(self.dataset), self.workers]

    def set_epoch(self, lap: int = 0) -> None:
        if not self._entered:
            self.workers.enter(self.dataset, this_executor.number % self.workers.count, lap)
            self._entered = True


class InBatches(Indexed):
    def __getitems__(self, keys: list[Any]) -> Any:
        return self.dataset.__getitems__(keys)


class Unbatched(Indexed):
    def __init__(
        self, dataset: Any, workers: Workers, convert: Callable[[Any], Any], method: str = "__getitem__"
    ) -> None:
        super().__init__(dataset, workers)
        self.convert = convert
        self.method = method

    def settings(self) -> list[Any]:
        return [*super().settings(), self.convert, self.method]

    def __getitem__(self, key: Any) -> Verbatim:
        return Verbatim(self.convert(getattr(self.dataset, self.method)(key)))


@dataclass
class _Copy:
    """What one of torch's workers has to itself."""

    dataset: Any
    collate: Callable[[Any], Any]
    info: Any
    after_init: dict[str, Any]  # the global generators


class Batches(Adapter):
    """Stream `i` is the batches of torch's worker `i`.

    Workers that shard by shuffling alike rely on their generators, so those run on undisturbed: the global
    ones are put back after Stoker's seeding, and the dataset lies in deques, where Stoker looks for none.
    """

    def __init__(
        self, dataset: Any, workers: Workers, collate: Callable[[Any], Any], size: int | None, drop_last: bool
    ) -> None:
        self.name = type(dataset).__name__
        self._hidden = deque([(dataset, collate, workers)])
        self._size = size
        self._drop_last = drop_last
        self._lap = 0
        self._kept: deque[_Copy] = deque()

    def originals(self) -> list[Any]:
        return list(self._hidden[0])

    def settings(self) -> list[Any]:
        dataset, *others = self._hidden[0]
        return [_outline(dataset), *others, self._size, self._drop_last]

    def set_epoch(self, lap: int) -> None:
        self._lap = lap

    def __call__(self, number: int, count: int) -> Iterator[Verbatim]:
        own = self._open(number)
        items = iter(own.dataset)
        size, full = self._size or 1, True
        while full and (batch := list(itertools.islice(items, size))):
            full = len(batch) == size
            if self._drop_last and not full:
                return
            made = Verbatim(own.collate(batch if self._size else batch[0]))
            del batch
            states = generators.states(GLOBALS)
            yield made
            generators.restore(GLOBALS, states)
            if own.info:
                stock._worker_info = own.info

    def _open(self, number: int) -> _Copy:
        dataset, collate, workers = self._hidden[0]
        own, lap, base_seed = next(iter(self._kept), None), self._lap, workers.base_seed
        if own is None:
            if this_executor.lost_before and base_seed not in (None, lap) and not datapipes.is_pipe(dataset):
                raise RuntimeError(
                    f"persistent worker {number} has died, and its copy of the dataset may have held state "
                    "from earlier epochs. Without persistent_workers, one that dies is replaced"
                )
            if base_seed is None:  # a cluster's executor serves any number of streams
                dataset, collate, workers = copy.deepcopy(self._hidden[0])
            info = workers.enter(dataset, number, lap)
            own = _Copy(dataset, collate, info, generators.states(GLOBALS))
            self._kept.extend([] if base_seed is None else [own])
        generators.restore(GLOBALS, own.after_init)
        if base_seed not in (None, lap):
            generators.reseed_globals((lap - (base_seed or 0)) % 2**63)  # a later epoch of persistent workers
        if datapipes.is_pipe(own.dataset):
            datapipes.seed(own.dataset, lap)
        return own
