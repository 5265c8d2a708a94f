"""What profiled processes tell the profiler. Times are seconds on the writer's monotonic clock."""

import enum
from typing import NamedTuple

from stoker_protocol.messages.record import Record


class Work(enum.StrEnum):
    """What a span is spent on."""

    FIND = "find"  # from "module:name" to the object
    IMPORT = "import"
    UNPICKLE = "unpickle"
    BUILD = "build"
    KEYS = "keys"
    PICKLE = "pickle"
    WORKER_INIT = "worker_init"
    TASK = "task"
    SET_EPOCH = "set_epoch"
    OPEN = "open"
    WINDOW = "window"  # a pipeline's: reading one, or running its steps
    GROUPED_MAPS = "grouped maps"  # a task's items, up to the last map with `batch` or `concurrency`
    SAMPLE = "sample"
    COLLATE = "collate"


class Frame(NamedTuple):
    function: str
    file: str
    line: int


# The user's frames, outermost first.
Stack = tuple[Frame, ...]
# A sample's key, or those of a call that makes a whole batch.
Label = int | str | list[int | str]


class Began(Record):
    """Opens a span inside the process's innermost open one."""

    pid: int
    at: float
    work: Work
    name: Label
    position: int | None = None  # in the pass, or in the stream
    stream: int | None = None


class Ended(Record):
    """Closes the innermost span. `seconds` leaves out the profiler's own work, and `queued`."""

    pid: int
    at: float
    seconds: float
    cpu: float
    queued: float  # ready to run, and waiting for a core
    count: int
    size: int
    error: str | None


class Ticks(Record):
    """The seconds of the innermost span by stack, since the last of these."""

    pid: int
    at: float
    stacks: list[tuple[Stack, float]]
    latest: Stack
    queued: list[float]  # so far, of each open span, outermost first


class Described(Record):
    """The source as the user has it."""

    pid: int
    kind: str
    name: str
    length: int | None
    streams: int
    factory: bool  # the user has it built on workers already
    endless: bool = False
    bucketed: bool = False


class Defined(Record):
    """The lines of its module that build a named source, which are set-up and not import."""

    pid: int
    module: str
    first: int
    last: int


class Pickling(Record):
    """The source has been pickled, or `problem` says what cut that short."""

    pid: int
    at: float
    modules: list[str]  # that unpickling would import
    problem: str | None = None


class Drawn(Record):
    """A Map's first keys, packed."""

    pid: int
    keys: bytes


class Ragged(Record):
    """The collate refused a batch for this reason."""

    pid: int
    reason: str


class Unpacked(Record):
    """The CPU time that a trainer would spend on unpickling one batch, and on freeing it."""

    pid: int
    seconds: float


class Stepped(Record):
    """The seconds of a pipeline's steps, by label, for so many items of one source."""

    pid: int
    source: str
    in_window: bool
    items: int
    seconds: dict[str, float]


Event = Began | Ended | Ticks | Described | Defined | Pickling | Drawn | Ragged | Unpacked | Stepped
