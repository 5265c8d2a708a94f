"""Tells the user's code which lap it is in."""

from collections.abc import Iterable
from typing import Any, TypeGuard

import numpy as np

from stoker_protocol.adapting import Adapter
from stoker_protocol.arrays import Array
from stoker_protocol.inspection import epoch_owners, traits
from stoker_protocol.shipping import shared_objects
from stoker_worker.executor.copying import Unfit
from stoker_worker.executor.job_setup import Prepared


class Epochs:
    """Each executor sees its own sequence of laps, so `set_epoch(n)` must come to the same after any.

    The usual one that does not shuffles a list or an array in place. Those are put back before each call.
    """

    def __init__(self, owners: list[Any], source: Any, length: int | None) -> None:
        self._owners, self._source, self._length = owners, source, length
        self._orders = [(owner, name, held.copy()) for owner in self._owners for name, held in _orders(owner)]
        self._told = False

    def tell(self, lap: int) -> bool:
        """Whether anything was there to be told."""
        for owner, name, original in self._orders if self._told else ():
            held = vars(owner).get(name)
            if _is_order(held) and len(held) == len(original):  # one that has grown is a log
                held[:] = original
        self._told = True
        for owner in self._owners:
            owner.set_epoch(lap)
        source, length = self._source, self._length
        if self._owners and length is not None and hasattr(source, "__len__") and len(source) != length:
            raise Unfit(
                f"cannot be made: set_epoch({lap}) changed the length from {length} to {len(source)}. "
                "Use a sampler, or change the source in the trainer and call refresh()"
            )
        return bool(self._owners)


def unshare(prepared: Prepared) -> None:
    """Gives an executor its own copy of an epoch that is kept in shared memory, or `set_epoch` would change
    it under the others, which may be in another lap. It is done in place, since transforms may hold it
    too."""
    for holder in _shared_holders(prepared):
        if traits.is_synchronized(holder):
            holder._obj = type(holder._obj).from_buffer_copy(holder._obj)
        else:
            holder.data = holder.clone()


def reads_shared_state(prepared: Prepared, held: Iterable[tuple[str, Any]]) -> bool:
    """Apart from what `unshare` takes care of. An adapter's loader makes no epoch ahead anyway."""
    if isinstance(prepared.roots()["source"], Adapter):
        return False
    holders = _shared_holders(prepared)
    return any(
        shared_objects.holds_state(value) and not any(value is each for each in holders) for _, value in held
    )


def left_untold(prepared: Prepared) -> bool:
    """Whether the source has a `set_epoch` that is not called, since its samples are cached."""
    return bool(_untold(prepared))


def _untold(prepared: Prepared) -> list[Any]:
    """Also where `then` or the collate is their method: a miss would see the epoch, and a hit would not."""
    return epoch_owners.of(prepared.roots()["source"]) if prepared.job.caching else []


def told(prepared: Prepared) -> list[Any]:
    untold = set(map(id, _untold(prepared)))
    return [owner for owner in epoch_owners.among(prepared.roots().values()) if id(owner) not in untold]


def _shared_holders(prepared: Prepared) -> list[Any]:
    return [
        holder
        for owner in told(prepared)
        for holder in epoch_owners.holders_in(owner)
        if traits.is_synchronized(holder) or shared_objects.is_shared_tensor(holder)
    ]


def _orders(owner: Any) -> list[tuple[str, list[Any] | Array]]:
    return [(name, held) for name, held in epoch_owners.attributes_of(owner).items() if _is_order(held)]


def _is_order(value: Any) -> TypeGuard[list[Any] | Array]:
    return type(value) is list or (type(value) is np.ndarray and value.ndim == 1 and value.flags.writeable)
