"""Tasks, their results, and what is said of a job. They cross the network, so they are frozen."""

import enum
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated

import xxhash
from msgspec import Meta
from msgspec.structs import astuple

from stoker_protocol.messages.orders import Mark, Order, Recipe
from stoker_protocol.messages.record import Record
from stoker_protocol.messages.windows import Fetched, Known, Listing, PipelineShape, Summary, Tallies

# A packed value of up to this many bytes rides in its message instead of a slot.
INLINE_BYTES = 16 << 10
ALIGNMENT = 64

# What an executor is doing when it is not in a numbered row.
IDLE = -1
WHOLE_BATCH = -2
COLLATING = -3
REOPENING = -4


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Slot(Record):
    """A stretch of a ring."""

    offset: int
    size: int


# A packed value (see packing.py), and where it lies.
Blob = bytes | Slot


class Layout(Record):
    """The structure, dtypes and shapes that let rows be written in place. Only executors and the trainer
    read `spec`."""

    spec: bytes
    row_bytes: int
    widths: tuple[int, ...]  # each column's bytes in a row; a column starts at a multiple of ALIGNMENT

    def size(self, rows: int) -> int:
        return rows * self.row_bytes + ALIGNMENT * (len(self.widths) + 1)

    def offsets(self, rows: int) -> list[int]:
        """Where each column starts in a slot of so many rows, and where the last one ends."""
        return list(itertools.accumulate([aligned(rows * width) for width in self.widths], initial=0))


class Form(enum.IntEnum):
    """What a task leaves behind."""

    NOTHING = 0
    ROWS = 1  # rows in the batch's slot; the blob, if any, has the leaves that are not numbers
    SAMPLES = 2  # the blob has keys and samples, still to be collated
    BATCH = 3  # the blob is the finished batch
    UNSPLITTABLE = 4  # the samples cannot leave the executor: the batch must run as one task


class Kind(enum.StrEnum):
    INDEXED = "indexed"
    CALLBACK = "callback"
    MAP = "map"
    STREAMS = "streams"
    PIPELINE = "pipeline"  # one that goes by windows


class SourceInfo(Record):
    """What a trainer must know of a source to plan its batches."""

    kind: Kind
    name: str
    length: int | None = None
    streams: int = 0
    whole: bool = False  # one call makes a whole batch
    exclusive: bool = False  # an iterable object, which may hold its position: one reader to an executor
    cached: bool = False
    cache_memory: int | None = None  # what the user asked for
    pipeline: PipelineShape | None = None
    in_flight: int = 0  # samples that an executor works on at once, under a map's `concurrency`
    unsplit: bool = False  # a map takes lists, which must not follow how a batch is cut into tasks

    @property
    def bucketed(self) -> bool:
        return bool(self.pipeline and self.pipeline.batches)


class Fault(Record):
    """A failure of the user's code. `summary` goes on a sentence that begins with the sample or source."""

    summary: str
    traceback: str = ""
    exception: bytes | None = None  # packed
    row: int = 0
    index: bytes | None = None  # packed; None leaves it to the trainer to look the row up
    origin: str = ""  # in a pipeline, the record and its source, as the beginning of that sentence


class Part(Record):
    """One task's result, as the input of the task that collates the batch."""

    first: int
    stop: int
    form: Form
    blob: Blob | None
    rows: tuple[int, ...] = ()  # of its samples, if its task's were scattered


class Task(Record):
    """Receiver to executor: make rows `first` to `stop` of a batch or, given `parts`, collate those.

    The slots are the task's credit. They are not reused until its Done, Lost or Returned has come.
    """

    id: int
    feed: int
    number: int  # the batch's; the oldest goes first
    recipe: Recipe
    order: Order
    first: int
    stop: int
    layout: Layout | None
    slot: Slot | None  # for rows in `layout`
    spare: Slot | None  # for the blob
    seconds: float | None  # the expected cost
    parts: list[Part] | None = None
    unused: bool = False  # release 0.1 sends a hint here, so the fields behind it must keep their places
    compact: bool = False  # `slot` has only this task's rows, as on a remote worker
    # Rising. If there are any, `first` to `stop` only number the task's samples, and these are their rows.
    rows: tuple[int, ...] = ()
    home: str = ""  # the worker that should run it
    keep: bool = True  # its samples may go into the cache
    share: bool = False  # an equal task's result will do
    # For fair shares of a pool: the executor seconds that its loader has had on all workers, and the
    # expected seconds of its older tasks that are still out.
    had: Annotated[float, Meta(ge=0, le=1e15)] | None = None
    ahead: Annotated[float, Meta(ge=0, le=1e15)] = 0.0
    overlap: int = 0  # an executor works on this many such tasks at once
    affinity: int = 0  # a job's tasks that have the same go to one executor, which keeps a file open for them

    def row_at(self, number: int) -> int:
        """The batch's row for a number from `first` to `stop`, such as an executor's status page has."""
        return self.rows[number - self.first] if self.rows and self.first <= number < self.stop else number

    def stretches(self, layout: Layout) -> Iterator[tuple[int, int, int]]:
        """Where its bytes lie in a slot of only its rows, where they lie in the batch's, and how many."""
        count = self.stop - self.first
        own, whole = layout.offsets(count), layout.offsets(self.order.rows)
        if count == self.order.rows:
            yield 0, 0, whole[-1]
            return
        runs = [(0, self.first, count)]
        if rows := self.rows:
            starts = [at for at in range(count) if not at or rows[at] != rows[at - 1] + 1]
            runs = [(at, rows[at], end - at) for at, end in itertools.pairwise([*starts, count])]
        for column, width in enumerate(layout.widths):
            for at, row, length in runs if width else ():
                yield own[column] + at * width, whole[column] + row * width, length * width


class Reuse(Record):
    """Of a task's or a batch's samples."""

    hits: int = 0  # in the cache
    misses: int = 0
    shared: int = 0  # computed for another loader
    unshared: int = 0  # computed for this one, under share=True

    @staticmethod
    def sum(counts: "Iterable[Reuse | None]") -> "Reuse":
        return Reuse(*map(sum, zip(*map(astuple, filter(None, counts)), strict=True)))


class Done(Record):
    """Executor to receiver. A blob that outgrew the spare slot comes as a descriptor beside it."""

    task: int
    form: Form = Form.NOTHING
    blob: Blob | None = None
    size: int = 0  # the blob's bytes
    count: int = 0  # samples
    ended: bool = False  # the source ran out in this task
    seconds: float = 0.0
    layout: Layout | None = None  # the one seen, if the task's did not fit or it had none
    mark: Mark | None = None
    fault: Fault | None = None
    forgiven: list[Fault] = []  # noqa: RUF012 (msgspec copies it)
    reuse: Reuse | None = None
    python_loops: bool = False  # they took its samples, for want of the compiled ones
    warnings: list[str] = []  # noqa: RUF012
    first_item: int = 0  # a digest, for a read of a stream that resumes by state
    chained_to: int = 0  # the fingerprint of the mark that a chained read found; 0 if it did nothing
    finding: Summary | Known | Listing | Fetched | None = None  # of a pipeline's task that makes no batch
    tallies: Tallies | None = None
    retried: list[str] = []  # noqa: RUF012 (a line for the log, for each error after which a stream was reopened)

    @property
    def spent(self) -> float:
        """The executor's time that its loader pays for: none for a copy of another's result."""
        return 0.0 if self.reuse and self.reuse.shared else self.seconds


class Lost(Record):
    """Server to receiver: the task's executor died, and has been reaped."""

    task: int
    row: int
    how: str
    traceback: str


class Returned(Record):
    """Server to receiver: the task was cancelled before it began."""

    task: int


class Ready(Record):
    """Executor to server, and once on to each receiver: set-up has ended."""

    info: SourceInfo
    # See shipping/imports.py:
    libraries: dict[str, str] = {}  # noqa: RUF012
    variables: dict[str, str] = {}  # noqa: RUF012
    stamps: dict[bytes, int] = {}  # noqa: RUF012
    # The source shares state with the trainer, such as an epoch's number. So no epoch is made ahead.
    live: bool = False
    packages: dict[str, str] = {}  # noqa: RUF012 (the stamps of those that were shipped to it, by name)


class Broken(Record):
    """Snapshot, template or executor to server, and on to the trainer: the job cannot run."""

    fault: Fault
    blame: str = "source"  # or "cluster", or "auth"


class Notice(Record):
    """Anyone to the trainer: a line for its log."""

    level: int
    text: str
    set_up_step: bool = False  # it says what set-up is doing now
    packages: dict[str, str] = {}  # noqa: RUF012 (the stamps of those that the job has just got)


class Manifest(Record, dict=True, gc=True):
    """What tells one job from another on a cluster: a digest for each part and each shipped file."""

    name: str
    parts: dict[str, str]
    code: dict[str, str]
    # The trainer's, to be compared with the worker's. They are no part of the identity.
    libraries: dict[str, str]
    variables: dict[str, str]
    attributes: dict[str, str] = {}  # noqa: RUF012 (nor are these: see attribute_digests.py)
    packages: dict[str, str] = {}  # noqa: RUF012 (a stamp for each installed module in `ship`; `parts` has them too)
    # See authorship.py:
    author: str = ""
    script: dict[str, str] = {}  # noqa: RUF012

    def digest(self) -> str:
        return self._digest

    @functools.cached_property
    def _digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(
            repr((sorted(self.parts.items()), sorted(self.code.items()))).encode()
        )


Result = Done | Lost | Returned
Report = Ready | Broken | Notice | Result
