"""The messages between the training process and its receiver."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from stoker_protocol.messages.orders import Keys, Mark, Order, Recipe
from stoker_protocol.messages.record import Record
from stoker_protocol.messages.tasks import Blob, Broken, Fault, Form, Layout, Notice, Ready, Reuse, Slot
from stoker_protocol.messages.windows import Locator, Tallies
from stoker_protocol.messages.wire import Status, Welcome


class Settings(Record):
    """A loader's arguments, as far as the receiver needs them."""

    recipe: Recipe
    drop_last: bool
    rank: int
    world: int  # 1 unless `shard` was given
    unsharded_ranks: int  # the size of a multi-rank run that gave no `shard`, else 1
    even: bool
    has_steps: bool
    sampled: bool  # there is a sampler or a batch sampler
    supplied: bool  # the trainer sends keys
    length: int | None  # what the trainer takes the source's length to be
    workers: int
    prefetch: int | None
    memory: int
    largest_batch: int  # bytes
    sample_timeout: float | None
    name: str = ""
    one_lap: bool = False  # a run of streams ends with its lap
    share: bool = False
    cached: bool = False  # as far as the trainer can see
    variables: dict[str, str] = {}  # noqa: RUF012 (of its modules, if `share` has them imported afresh)
    in_order: bool = True
    live: bool = False  # see Ready; the receiver sets it
    windowed: bool = False  # a pipeline that goes by windows, as far as the trainer can see
    inline: bool = False
    max_errors: int = 0
    run_name: str = ""
    priority: float = 1.0

    @property
    def first_window(self) -> int:
        """Batches ahead, until samples have been timed."""
        return self.prefetch or 2 * self.workers + 2


class Tail(Record):
    """The short end of a stream, which follows its mark, and of which `used` items have been delivered."""

    stream: int
    rows: int
    used: int = 0


class SourcePlace(Struct, array_like=True, frozen=True, gc=False):
    """Where one of a pipeline's sources stands: `offset` items into a round."""

    name: str
    lap: int = 0
    round: int = 0
    offset: int = 0
    # As that round began: the turn of the next block to be opened, and each open block's turn and window.
    next_block: int = 0
    lanes: tuple[tuple[int, Locator], ...] = ()
    # What it was like, for a resumed loader to compare: see `pipelines/resuming.py`.
    outline: str = ""
    files: int = 0
    times: tuple[int, ...] = ()
    items: int = 0
    digest: int = 0


class Ahead(Record):
    """Where a stream stands that another rank had read into a later lap. Until that lap it counts as
    ended."""

    stream: int
    lap: int
    mark: Mark
    tail: Tail | None = None


class Cursor(Struct, array_like=True, frozen=True, gc=False):
    """A place between two batches."""

    lap: int = 0
    position: int = 0
    # For streams:
    turn: int = 0  # the next batch is from the first live stream that has at least this index
    marks: dict[int, Mark] = {}
    tails: tuple[Tail, ...] = ()
    # For a sampler or a Map:
    digest: int = 0  # of the lap's first keys
    # For a pipeline, those that it has drawn from. In a mix, `turn` is the laps that all its sources have
    # ended.
    sources: tuple[SourcePlace, ...] = ()
    ahead: tuple[Ahead, ...] = ()  # streams, after a change of world size

    @staticmethod
    def of_streams(lap: int, streams: Iterable[Ahead]) -> "Cursor":
        """In `lap`, with these streams where they stand, and all others at their start."""
        marks, tails, ahead = {}, [], []
        for each in streams:
            if each.lap > lap:
                marks[each.stream] = Mark(ended=True)
                if each != Ahead(each.stream, lap + 1, Mark()):
                    ahead.append(each)
                continue
            if each.mark != Mark():
                marks[each.stream] = each.mark
            if each.tail:
                tails.append(each.tail)
        position = sum(mark.position for mark in marks.values()) + sum(tail.used for tail in tails)
        return Cursor(lap, position, marks=marks, tails=tuple(tails), ahead=tuple(ahead))

    def completed_from(self, before: "Cursor") -> "Cursor":
        """Within a lap of streams, a delivery says only what has changed."""
        marks = dict(before.marks)
        for stream, mark in self.marks.items():
            marks[stream] = mark.completed_from(marks.get(stream, mark))
        return replace(self, marks=marks, ahead=before.ahead)


class OpenJob(Record):
    """Trainer to receiver, with the channel to the job's snapshot."""

    job: int
    fresh: bool
    for_cluster: bool


class CloseJob(Record):
    """Trainer to receiver."""

    job: int


class NodeWorker(Struct, array_like=True, frozen=True, gc=False):
    """The worker of `cluster="node"`, and how to start it. Without a name, all that run in the folder."""

    folder: str
    name: str = ""
    command: tuple[bytes, ...] = ()
    cwd: bytes = b""
    variables: tuple[tuple[bytes, bytes], ...] = ()

    def __repr__(self) -> str:
        return f"NodeWorker({self.folder!r}, {self.name!r})"  # variables may be secrets


class ClusterSettings(Struct, array_like=True, frozen=True, gc=False):
    address: str
    tokens: tuple[str, ...]
    encrypt: bool
    timeout: float
    outage_timeout: float
    transport: str = "auto"
    node: NodeWorker | None = None

    def __repr__(self) -> str:
        return f"ClusterSettings({self.address!r})"  # without the tokens


class Remote(Record):
    """The cluster's part in a feed."""

    cluster: ClusterSettings
    job: int
    fresh: bool


class OpenCluster(Record):
    """Trainer to receiver, with the channel for Answers. Hanging up that channel closes it."""

    id: int
    settings: ClusterSettings


class AdminRequest(Record):
    """Trainer to receiver."""

    cluster: int
    id: int
    verb: str  # "connect", "workers", "glance", "warm" or "evict"
    job: int | None


class WorkerStatus(Record):
    address: str
    welcome: Welcome
    draining: bool
    status: Status
    data_path: str = ""  # how its batches travel, and why


class Answer(Record):
    """Receiver to trainer."""

    id: int
    workers: list[WorkerStatus] = []  # noqa: RUF012
    problems: list[str] = []  # noqa: RUF012
    failure: Broken | None = None


class OpenFeed(Record):
    """Trainer to receiver, with the feed's own channel and its ring. Hanging up that channel closes it."""

    job: int | None  # for executors on this machine
    settings: Settings
    remote: Remote | None


class Seek(Record):
    """Trainer to receiver: drop what was prefetched, and begin a new run of deliveries at `cursor`."""

    run: int
    cursor: Cursor


class Supply(Record):
    """Trainer to receiver: the next batch's keys. Without any, it stands for the end of a lap."""

    keys: Keys | None
    after: Cursor
    repeated: int = 0


class Took(Record):
    """Trainer to receiver: took `count` more deliveries, and let go of the slots at `released`."""

    count: int
    released: list[int]


class Count(Record):
    """Trainer to receiver: how many items has a lap of this pipeline?"""


class Counted(Record):
    """Receiver to trainer, in answer to Count."""

    length: int
    fault: Fault | None = None


class Why(Record):
    """Trainer to receiver: what is the next batch waiting for?"""


class Delivery(Record):
    """Receiver to trainer, in order. Its slots are the trainer's until a Took releases them.

    It ends its lap if `after` is in the next one.
    """

    run: int
    after: Cursor
    form: Form = Form.NOTHING
    order: Order | None = None
    count: int = 0
    size: int = 0
    repeated: int = 0
    layout: Layout | None = None
    slot: Slot | None = None
    blobs: list[Blob] = []  # noqa: RUF012
    fault: Fault | None = None
    forgiven: list[Fault] = []  # noqa: RUF012
    full: bool = False  # nothing more is made until the user takes a batch
    shed: list[int] = []  # noqa: RUF012 (slots that have lost their pages since the last delivery)
    reuse: Reuse | None = None
    rows: tuple[int, ...] = ()  # of the values in the blobs, unless they are in order
    first_item: int = 0  # as in Done
    tallies: Tallies | None = None
    misfit: str = ""  # why the cursor that was sought does not fit the pipeline's files

    def slots(self) -> list[Slot]:
        return [slot for slot in (self.slot, *self.blobs) if isinstance(slot, Slot)]


class Full(Record):
    """Receiver to trainer: the run's last delivery has turned out to be `full`."""

    run: int


class Waiting(Record):
    """Receiver to trainer, in answer to Why: the oldest running task, if there is one."""

    order: Order | None = None
    row: int = 0
    seconds: float = 0.0
    where: str = ""  # the worker that has it; in an outage, what is wrong with each
    outage: bool = False


Control = OpenJob | CloseJob | OpenFeed | OpenCluster | AdminRequest
ToReceiver = Seek | Supply | Took | Why | Count
ToTrainer = Delivery | Ready | Broken | Notice | Full | Waiting | Counted
