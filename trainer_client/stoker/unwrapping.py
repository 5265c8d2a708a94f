"""From a delivery to the user's batch, as views of its slots."""

from typing import Any

from stoker.leases import Leases
from stoker.receiver.messages import Delivery
from stoker_protocol.layout import columns_of
from stoker_protocol.messages import Slot
from stoker_protocol.packing import unpack


def unwrap(delivery: Delivery, leases: Leases) -> Any:
    # Every slot gets its lease first, so that none is stranded if unpacking raises.
    blobs = [leases.take(blob, blob.size) if isinstance(blob, Slot) else blob for blob in delivery.blobs]
    layout, rows = delivery.layout, delivery.count
    if layout is None or delivery.slot is None:
        return unpack(blobs[0])
    memory = leases.take(delivery.slot, layout.size(rows))
    others = [[item for part in parts for item in part] for parts in zip(*map(unpack, blobs), strict=True)]
    return columns_of(layout.spec).batch(memory, rows, others)
