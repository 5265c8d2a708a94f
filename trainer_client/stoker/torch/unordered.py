"""Keeps an epoch's place where batches come out of order, so that a resumed one gives the rest once."""

from stoker.torch.state import Place
from stoker_protocol.limits import MAX_BATCH_SIZE
from stoker_protocol.messages.orders import Order, Read


class Unordered:
    """For one run through an epoch, from `place.batches` on. `batched` says whether positions count
    batches."""

    def __init__(self, place: Place, *, batched: bool) -> None:
        self._place = place
        self._stride = MAX_BATCH_SIZE if batched else 1

    def is_new(self, order: Order) -> bool:
        """False for a batch that was taken before the state was saved."""
        place = self._place
        if isinstance(order, Read):
            return order.stream >= len(place.by_stream) or order.start >= place.by_stream[order.stream]
        position = order.start // self._stride
        return position >= place.batches and position not in place.ahead

    def note(self, order: Order) -> None:
        """The last batch stays apart from `batches`, so that a framework can take it back."""
        place = self._place
        place.digest = 0
        if isinstance(order, Read):
            counts = [*place.by_stream, *[0] * (order.stream + 1 - len(place.by_stream))]
            counts[order.stream] = order.start + 1
            place.by_stream, place.last = counts, order.stream
            return
        ahead, batches = set(place.ahead), place.batches
        while batches in ahead:
            ahead.remove(batches)
            batches += 1
        place.last = order.start // self._stride
        place.batches, place.ahead = batches, sorted([*ahead, place.last])
