"""What a pipeline's tasks name: files, windows and items. They cross the network, so they are frozen."""

import enum

from stoker_protocol.messages.record import Record

# Where a window starts within its block, in numbers that only the format's reader knows. () is the start.
Locator = tuple[int, ...]


class File(Record):
    path: str  # absolute, or a URL
    format: str  # "parquet", "arrow", "jsonl" or "tar"
    size: int
    version: str  # changes with the content: a time or an ETag, or empty if the store tells neither
    splittable: bool  # any range of its bytes makes a block


class Block(Record):
    """The records of a file that begin from byte `start` on and before byte `stop`."""

    file: File
    start: int
    stop: int


class SourceShape(Record):
    """What a planner must know of one of a pipeline's sources."""

    name: str
    indexed: bool  # or else it has files
    length: int | None  # of an indexed one that has been set up
    has_window_steps: bool
    packs: bool  # into rows or buckets, which needs full windows
    has_item_steps: bool
    records: int  # in a window, at most
    window_bytes: int
    per_round: int
    outline: str  # the steps and settings that decide where its items stand


# From this item on, the sources have these weights.
Stage = tuple[int, tuple[int, ...]]


class PipelineShape(Record):
    sources: tuple[SourceShape, ...]  # by name
    schedule: tuple[Stage, ...]  # empty unless it is a mix
    batches: bool  # its items are whole batches


class Window(Record):
    """All that it takes to make a window. That of an indexed source has a range of positions as its block."""

    source: int
    block: Block
    at: Locator
    lap: int  # its source's
    seed: int
    shuffle_seed: int | None  # of an indexed source's positions
    # Its names in a worker's store: as it was read, and with its window steps done. An empty name is for a
    # form that it does not have.
    raw_key: bytes
    key: bytes


class Summary(Record):
    """What reading or making a window has found."""

    records: int
    following: Locator | None  # None at the end of its block
    digest: int  # of its records
    items: int
    size: int  # its bytes in the store
    counts: dict[str, int | float] = {}  # noqa: RUF012 (for stats)
    origins: int = 0  # a digest of which records have given its items


class Known(Record):
    """Several windows of a block in one answer: that which was asked for, and some that follow it."""

    summaries: dict[bytes, Summary]  # by key, or by raw key if it has only been read
    led: bool = False  # from a store that a lower rank of the same run uses too


class Listing(Record):
    files: list[list[File]]  # for each source


class Fetched(Record):
    items: dict[int, bytes]  # packed, by row


class Lease(Record):
    """Tells a store how long to keep windows."""

    run: int  # the same for all ranks of one run
    rank: int
    world: int  # the most ranks that may come to this store
    memory: int
    released: tuple[bytes, ...] = ()  # keys that this rank needs no more


class Crash(Record):
    """A task that has this only names the record at that row, which has crashed its executor too often."""

    row: int
    summary: str
    traceback: str


class Verb(enum.IntEnum):
    LIST = 0  # the files of all sources
    COUNT = 1  # the records of the window's block
    READ = 2
    MAKE = 3


class Chore(Record):
    """The order of a task that serves no one batch."""

    lap: int
    verb: Verb
    lease: Lease
    window: Window | None = None
    read: Summary | None = None  # for making it
    crash: Crash | None = None
    more: int = 0  # windows of its block to read after it

    @property
    def start(self) -> int:
        return 0

    @property
    def rows(self) -> int:
        return 1


class Items(Record):
    """Positions `start` onward of a pipeline's lap, of which it names only those of its task's rows."""

    lap: int
    start: int
    rows: int
    lease: Lease
    windows: list[Window]
    picks: dict[int, tuple[int, int]]  # by row: an index into `windows`, and an item of that
    fetch: bool = False  # only send the items back, for tasks that run their maps elsewhere
    given: dict[int, bytes] = {}  # noqa: RUF012 (what such a task has sent)
    crash: Crash | None = None
    origins: tuple[int, ...] = ()  # of each window, as the planner has been told


# By source: the counts for stats().
Tallies = dict[str, dict[str, int | float]]
