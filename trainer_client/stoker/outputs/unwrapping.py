"""From a delivery to the user's batch, as views of its slots."""

from typing import Any

from stoker.outputs.leases import Leases
from stoker.receiver.messages import Delivery
from stoker_protocol.arrays import Array
from stoker_protocol.layout import columns_of
from stoker_protocol.messages.tasks import Slot
from stoker_protocol.packing import unpack


class Unreadable(Exception):
    """The trainer cannot unpickle a part of the batch. The reason is its cause."""


def hold(delivery: Delivery, leases: Leases, *, copy_small: bool = True) -> list[Array]:
    """The memory of each of the delivery's slots, which from now on is released by dropping it."""
    rows = delivery.layout.size(delivery.count) if delivery.layout else 0
    return [
        leases.take(slot, rows if slot is delivery.slot else slot.size, copy_small=copy_small)
        for slot in delivery.slots()
    ]


def unwrap(delivery: Delivery, memories: list[Array]) -> Any:
    layout, rest = delivery.layout, iter(memories)
    in_place = None if delivery.slot is None else next(rest)
    try:
        values = [unpack(next(rest) if isinstance(blob, Slot) else blob) for blob in delivery.blobs]
        if layout is None or in_place is None:
            return values[0]
        others = [[item for part in parts for item in part] for parts in zip(*values, strict=True)]
        if delivery.rows:
            order = sorted(range(delivery.count), key=delivery.rows.__getitem__)
            others = [[items[at] for at in order] for items in others]
        return columns_of(layout.spec).batch(in_place, delivery.count, others)
    except Exception as error:
        raise Unreadable from error
