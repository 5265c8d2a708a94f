"""Tells the user's code which lap it is in."""

import inspect
from typing import Any, TypeGuard

import numpy as np

from stoker_protocol.arrays import Array
from stoker_protocol.code import all_names
from stoker_protocol.traits import wrapped_by
from stoker_worker.copying import Unfit
from stoker_worker.setup import Prepared


class Epochs:
    """Each executor sees its own sequence of laps, so `set_epoch(n)` must come to the same after any.

    The usual one that does not shuffles a list or an array in place. Those are put back before each call.
    """

    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared
        self._owners = _told(prepared)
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
        source, length = self._prepared.source, self._prepared.info.length
        if self._owners and length is not None and hasattr(source, "__len__") and len(source) != length:
            raise Unfit(
                f"cannot be made: set_epoch({lap}) changed the length from {length} to {len(source)}. "
                "Use a sampler, or change the source in the trainer and call refresh()"
            )
        return bool(self._owners)


def left_untold(prepared: Prepared) -> bool:
    """Whether the source has a `set_epoch` that is not called, since its samples are cached."""
    return bool(_untold(prepared))


def _untold(prepared: Prepared) -> list[Any]:
    """Also where `then` or the collate is their method: a miss would see the epoch, and a hit would not."""
    return _owners(prepared.roots()["source"]) if prepared.job.caching else []


def _told(prepared: Prepared) -> list[Any]:
    owners = {id(owner): owner for root in prepared.roots().values() for owner in _owners(root)}
    untold = set(map(id, _untold(prepared)))
    return [owner for key, owner in owners.items() if key not in untold]


def _owners(thing: Any) -> list[Any]:
    thing = thing.__self__ if inspect.ismethod(thing) else thing
    if callable(getattr(thing, "set_epoch", None)):
        return [thing]
    return [owner for inner in wrapped_by(thing) for owner in _owners(inner)]


def _orders(owner: Any) -> list[tuple[str, list[Any] | Array]]:
    """The sequences that its `set_epoch`, or a method which that calls, names."""
    names = {"set_epoch"}
    for _ in range(2):
        methods = [getattr(type(owner), name, None) for name in names]
        names = names.union(*(all_names(method) for method in methods if inspect.isfunction(method)))
    attributes = getattr(owner, "__dict__", {})
    return [(name, attributes[name]) for name in names if _is_order(attributes.get(name))]


def _is_order(value: Any) -> TypeGuard[list[Any] | Array]:
    return type(value) is list or (type(value) is np.ndarray and value.ndim == 1 and value.flags.writeable)
