"""Tells the receiver, which cannot read a sampler's keys, where a Cached keeps their samples."""

import contextlib
from typing import Any

from stoker.supplier import Supplier
from stoker_protocol.buckets import packed_buckets
from stoker_protocol.naming import Nameless, name_of_key
from stoker_protocol.orders import Keys


class BucketingSupplier(Supplier):
    def _order(self, lap: int, position: int, own: list[Any]) -> Keys:
        order = super()._order(lap, position, own)
        with contextlib.suppress(Nameless):  # the executor reports it, at its turn
            order.buckets = packed_buckets(map(name_of_key, own[0] if self._batched else own))
        return order
