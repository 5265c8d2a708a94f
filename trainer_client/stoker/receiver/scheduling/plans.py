"""Which batches come next, for every source that is not a stream."""

from collections import deque
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from stoker.receiver.messages import Cursor, Settings, Supply
from stoker.receiver.scheduling import rank_split
from stoker_protocol.messages.orders import Order, Span
from stoker_protocol.messages.tasks import Kind, SourceInfo


class Entry(NamedTuple):
    """A batch to make or, without an order, the end of a lap that no batch has announced."""

    order: Order | None
    after: Cursor
    repeated: int = 0


class Plan(Protocol):
    def seek(self, cursor: Cursor) -> None: ...

    def next(self) -> Entry | None:
        """None if nothing can be planned for now."""


def division(settings: Settings, info: SourceInfo) -> tuple[int, Settings]:
    """The positions in a batch, and the settings to divide them by. A Callback shards for itself."""
    size = settings.recipe.batch_size or 1
    if info.kind is not Kind.CALLBACK:
        return size, settings
    return 1 if info.whole else size, replace(settings, rank=0, world=1)


class Counted:
    """Positions of an indexed source or a Callback, lap after lap. Without a length, a lap never ends."""

    def __init__(self, settings: Settings, info: SourceInfo) -> None:
        self._size, self._settings = division(settings, info)
        self._length = 1 << 62 if info.length is None else info.length
        self._cursor = Cursor()

    def seek(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def next(self) -> Entry:
        lap, position = self._cursor.lap, self._cursor.position
        share = rank_split.share(self._length - position, self._size, self._settings)
        following = position + self._settings.world * self._size
        last = rank_split.ends_lap(self._length - following, self._size, self._settings)
        self._cursor = Cursor(lap + 1) if last else Cursor(lap, following)
        if share is None:
            return Entry(None, self._cursor)
        return Entry(Span(lap, position + share.offset, share.rows), self._cursor, share.repeated)


class Supplied:
    """Keys that the trainer draws from a sampler or a Map."""

    def __init__(self) -> None:
        self._entries: deque[Entry] = deque()

    def supply(self, supply: Supply) -> None:
        self._entries.append(Entry(supply.keys, supply.after, supply.repeated))

    def seek(self, cursor: Cursor) -> None:
        self._entries.clear()

    def next(self) -> Entry | None:
        return self._entries.popleft() if self._entries else None
