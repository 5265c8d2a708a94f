"""The messages between a trainer's receiver and a `stoker worker`, on the control connection. Frozen."""

import platform
from typing import Annotated

from msgspec import Meta

from stoker_protocol.limits import MAX_BATCH_BYTES, MAX_PRIORITY, MIN_PRIORITY
from stoker_protocol.messages.record import Record
from stoker_protocol.messages.tasks import Done, Manifest, Report, Reuse, Task

VERSIONS = [1]

PING_SECONDS = 0.25
PULSE_SECONDS = 1.0
# What a trainer waits for. It is "setup" while no executor has the job ready.
CAUSES = ("workers", "network", "device", "setup")
# Bytes that a sender may have under way without an acknowledgement.
DATA_WINDOW = 32 << 20
UPLOAD_WINDOW = 8 << 20
DATA_FRAME = 1 << 20
UCX_FRAME = 4 << 20
CHUNK = 240 << 10

Size = Annotated[int, Meta(ge=0, le=MAX_BATCH_BYTES * 2)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]


def python_minor(version: str | None = None) -> str:
    return ".".join((version or platform.python_version()).split(".")[:2])


class Challenge(Record):
    """Worker to trainer, first on `ipc://`, which has no CURVE."""

    nonce: bytes


class UcxEnd(Record):
    """How to reach one end of a UCX link."""

    address: bytes
    hosts: Annotated[tuple[str, ...], Meta(max_length=256)]  # of its TCP ports
    tag: Annotated[int, Meta(ge=0)]  # of the first message for it; they count up
    needs_rdma: bool  # the trainer would rather have ZeroMQ than UCX without a device


class Hello(Record):
    """Trainer to worker."""

    versions: list[int]
    python: str
    name: str
    encrypt: bool = False
    nonce: bytes = b""  # on ipc://
    proofs: tuple[bytes, ...] = ()  # on ipc://, one for each token
    ucx: UcxEnd | None = None


class Welcome(Record):
    """Worker to trainer."""

    version: int
    release: str
    python: str
    name: str
    executors: Annotated[int, Meta(ge=1)]
    data_port: int = 0
    ticket: bytes = b""
    key: bytes = b""  # for AES-GCM, if asked for
    proofs: tuple[bytes, ...] = ()
    ucx: UcxEnd | None = None  # in place of the data port
    no_ucx: str = ""  # why not, if it was asked for
    shares: bool = True  # it heeds Task.share, which a trainer of release 0.1 asks
    compiled: bool | None = None  # it has the compiled loops; release 0.1 does not say
    chains: bool = False  # it heeds Read.chained
    packages: bool = False  # it heeds Manifest.packages and Open.installed, if only by saying why not


class Refusal(Record):
    """Worker to trainer. `reason` goes on a sentence that begins with the worker."""

    reason: str
    kind: str  # "auth", "mismatch", or "later"


class Linked(Record):
    """Worker to trainer: your data connection has arrived."""


class Pulse(Record):
    """A trainer's time since its last Pulse, of which each of `workers` exports an equal share."""

    feed: int
    workers: Annotated[int, Meta(ge=1)]
    seconds: Seconds
    waited: dict[str, Seconds]  # by cause


class Ping(Record):
    """Both ways. A worker's has, for each busy feed, its oldest running task, the row, and the seconds."""

    running: tuple[tuple[int, int, int, float], ...] = ()
    pulse: Pulse | None = None  # a trainer's
    echo: float | None = None  # a trainer's time, which a worker sends back at once, and with nothing else


class Draining(Record):
    """Worker to trainer: running tasks will finish, and all others come back."""


class Loader(Record):
    """Whose a feed is."""

    name: str
    id: int | None = None  # within its trainer; None for a feed that only warms a job
    rank: int | None = None
    run: str = ""  # the same for all ranks of one training run; release 0.1 does not say
    priority: Annotated[float, Meta(ge=MIN_PRIORITY, le=MAX_PRIORITY)] = 1.0


class Open(Record):
    """Trainer to worker; on `ipc://` with the ring, if there is one. Answered by a Ready or a Broken."""

    feed: int
    manifest: Manifest
    max_age: float | None  # since refresh(): an older job is rebuilt
    sample_timeout: Annotated[float, Meta(gt=0)] | None
    loader: Loader | None = None
    installed: tuple[str, ...] = ()  # the top-level modules for which it would answer a Need
    stamps: dict[str, str] = {}  # noqa: RUF012 (a job that has other copies of these packages is rebuilt)


class Platform(Record):
    """What compiled files must fit."""

    machine: str
    abi: str
    libc: str


class Need(Record):
    """A job lacks the distributions that have these modules, and whatever those require."""

    modules: list[str]
    present: list[str]  # the names of the worker's own distributions
    kept: list[str]  # the digests of those that it has been sent
    platform: Platform
    limit: str  # what `Want.most` is called
    versions: dict[str, str] = {}  # noqa: RUF012 (of those that are present)


class Package(Record):
    """One distribution. It lists no files if the worker keeps it."""

    name: str
    version: str
    digest: str  # of its files
    stamp: str  # of its installer's record, which is quicker to compare
    files: list[tuple[str, Size, bool]]  # each one's name and size, and whether it is executable


class Packages(Record):
    """The answer to a Need. The files' bytes lie one after another."""

    modules: list[str]
    packages: list[Package]
    refusal: str = ""
    differing: tuple[str, ...] = ()  # words for the requirements of which the worker has another version


class Want(Record):
    """Worker to trainer: send this feed's job or, given `need`, packages for it."""

    feed: int
    most: int  # bytes
    need: Need | None = None


class Upload(Record):
    """Trainer to worker: Chunks of this many bytes follow."""

    id: int
    size: Size


class Chunk(Record):
    """Trainer to worker."""

    upload: int
    data: bytes


class Stored(Record):
    """Worker to trainer: the bytes of all Chunks so far."""

    total: int


class Ship(Record):
    """Trainer to worker: the job, or `packages`, is in this upload or, on `ipc://`, in the descriptor."""

    feed: int
    upload: int | None
    env: dict[str, str]
    packages: Packages | None = None


class Run(Record):
    """Trainer to worker. Over TCP, the task's slots only say how much room it needs."""

    task: Task
    hold: bool = False  # keep loose samples for the task that collates them
    held: tuple[tuple[int, int], ...] = ()  # for a slot's offset in `parts`, the task whose samples are held
    uploads: tuple[tuple[int, int], ...] = ()  # for any other slot that the task reads, its upload


class Cancel(Record):
    """Trainer to worker: return the feed's tasks that have not begun."""

    feed: int


class Forget(Record):
    """Trainer to worker: drop what is held for batches before this number."""

    feed: int
    before: int


class Close(Record):
    """Trainer to worker."""

    feed: int


class About(Record):
    """Worker to trainer. A Done of loose samples without a blob means that they are held."""

    feed: int
    report: Report


class Sending(Record):
    """Worker to trainer: the next bytes on the data connection are this task's rows, and then its blob."""

    feed: int
    done: Done
    row_bytes: Size
    blob_bytes: Size
    pickle_start: Size
    digest: bytes  # SHA-256 of the blob's header and pickle
    spans: tuple[
        Size, ...
    ] = ()  # over UCX: the bytes come in these parts, without the padding between columns


class Got(Record):
    """Trainer to worker: the bytes read from the data connection so far."""

    total: int


class Inquire(Record):
    """Trainer to worker: list your jobs, after dropping the one that `evict` names."""

    id: int
    evict: Manifest | None = None


class JobStatus(Record):
    name: str
    digest: str
    ready: bool
    age: float
    loaders: int
    memory: int
    preloaded: bool


class LoaderStatus(Record):
    """On one worker, over the last few seconds."""

    trainer: str
    loader: Loader
    sample_rate: float
    byte_rate: float
    executors: float  # busy, on average
    waiting: dict[str, float] | None  # shares of the trainer's time, by cause; None before its first Pulse
    reuse: Reuse | None = None  # since it was opened


class Activity(Record):
    loaders: list[LoaderStatus]
    backlog: int  # tasks
    memory: int  # held by all jobs
    memory_limit: int
    crashes: int  # of executors, timeouts included
    errors: int
    caches: dict[str, int] = {}  # noqa: RUF012 (their bytes, by job's digest)


class Status(Record):
    """Worker to trainer."""

    id: int
    jobs: list[JobStatus]
    evicted: bool
    activity: Activity


ToWorker = Hello | Ping | Open | Upload | Chunk | Ship | Run | Cancel | Forget | Close | Got | Inquire
FromWorker = (
    Challenge | Welcome | Refusal | Linked | Ping | Draining | Want | Stored | About | Sending | Status
)
