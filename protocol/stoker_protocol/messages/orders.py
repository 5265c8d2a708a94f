"""Orders: what a batch is made of, said in a few numbers.

A lap is one run through the source (the docs' "pass"; Python keeps that word). Without `steps` it is the
epoch. Only the trainer knows about epochs that are cut by `steps`.
"""

import functools

import xxhash
from msgspec import msgpack
from msgspec.structs import replace

from stoker_protocol.messages.record import Record
from stoker_protocol.messages.windows import Chore, Items

MAX_SEGMENTS = 16


class Recipe(Record):
    """The loader's settings that decide a batch's bytes."""

    seed: int
    shuffle: bool
    batch_size: int | None
    rank: int  # goes into seeds where positions count within a rank
    on_error: str
    sharded: bool  # Stoker divides one global order among the ranks, unless the source is a Callback


class Span(Record):
    """Positions `start` onward of the lap's order."""

    lap: int
    start: int
    rows: int


class Keys(Record):
    """Keys from a sampler or a Map, of which the first stands at position `start`."""

    lap: int
    start: int
    rows: int
    packed: bytes  # (the keys, the lap's first keys as replacements)
    buckets: bytes = b""  # for a Cached on a cluster; see buckets.py


class Mark(Record):
    """How far a stream has been read, with what it takes to get there again.

    That is to restore `saved`, or else to open the stream, and then to replay `reads`.
    """

    position: int = 0
    reads: tuple[tuple[int, int], ...] = ()  # (rows, times): seeds follow reads, so a replay repeats them
    digest: int = 0
    saved: str | None = None  # the stream's own state_dict as JSON
    ended: bool = False
    following: int = 0  # with `saved`, in a loaded state: the digest of the item that came next, if known
    saved_digest: int = 0  # stands for `saved` in messages to those who have that already; 0 if not known

    def brief(self) -> "Mark":
        """Without the stream's own state, if a digest stands for that."""
        return replace(self, saved=None) if self.saved_digest else self

    def completed_from(self, earlier: "Mark") -> "Mark":
        """Undoes `brief`, given a mark that has the same state."""
        return replace(self, saved=earlier.saved) if self.saved_digest and self.saved is None else self

    def fingerprint(self) -> int:
        """Never 0."""
        return xxhash.xxh3_64_intdigest(msgpack.encode(self.brief())) >> 1 | 1


class Read(Record):
    """The next items of one stream."""

    lap: int
    rows: int
    stream: int
    mark: Mark
    tail: bool = False  # the stream's short end, read again after a resume: leave it uncollated
    # Its mark has only a position, since the read ahead of it had not ended or the mark is large. It goes on
    # from the stream that is open there, or else does nothing. Its result's mark may be brief.
    chained: bool = False

    @property
    def start(self) -> int:
        return self.mark.position


class Tails(Record):
    """A batch joined from the short ends of streams."""

    lap: int
    start: int
    rows: int


Order = Span | Keys | Read | Tails | Items | Chore


@functools.lru_cache(64)
def segment_bounds(rows: int) -> tuple[int, ...]:
    """The rows at which a batch's segments start, and its end. Seeds follow them, so this cut is frozen."""
    count = min(rows, MAX_SEGMENTS)
    return tuple(i * rows // count for i in range(count + 1))
