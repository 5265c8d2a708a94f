"""The messages between a worker's server, a snapshot, a template and its executors.

They never leave a machine, and both ends are of one release, so they may change freely.
"""

from stoker_protocol.messages.record import Record
from stoker_protocol.messages.tasks import Broken, Done, Fault, Manifest, Notice, Ready, Task
from stoker_protocol.messages.windows import Summary


class Lifeline(Record):
    """Snapshot or template to server, with both ends of the pipe that its process group depends on."""


class Launch(Record):
    """How to start a template in a fresh interpreter."""

    path: list[bytes]
    cwd: bytes
    env: dict[bytes, bytes]
    handled: list[int] = []  # noqa: RUF012 (signals that the trainer handles or ignores)
    first: list[bytes] = []  # noqa: RUF012 (folders that come before `path`, for all but Stoker itself)


class Load(Record):
    """Server to a template in a fresh interpreter, with the descriptors of its Shipment."""

    code_folder: bytes  # where shipped code lies. If there is one, the last descriptor is for Lacks
    handled: list[int]  # as in Launch


class Lack(Record):
    """Any process of a job to the server, with a channel for the answer: I cannot find this module."""

    module: str


class Provided(Record):
    """Server to that process: all folders of the job's packages, and why the module is in none."""

    folders: list[bytes]
    refusal: str = ""


class Shipment(Record):
    """Snapshot to server or receiver, with a descriptor of the pickled job, and perhaps a bundle of
    others."""

    digest: str
    launch: Launch | None = None  # a cluster's workers have their own


class Offer(Record):
    """Snapshot to receiver."""

    manifest: Manifest
    env: dict[str, str]
    package_folders: list[bytes]


class Pack(Record):
    """Receiver to snapshot: a worker lacks the job, so send the Shipment."""


class SettingUp(Record):
    """Template to server: the process whose memory to watch."""

    pid: int


class Forkable(Record):
    """Template to server: ask me for executors."""


class Fork(Record):
    """Server to template, with the new executor's channel and status page, and the job's cache."""

    executor: int


class Kill(Record):
    """Server to template: send the executor this signal. See signals.py."""

    executor: int
    signal: int = 9


class Exited(Record):
    """Template to server: the executor has been reaped."""

    executor: int
    code: int  # negative for a signal


class Attach(Record):
    """Server to executor, with the feed's ring."""

    feed: int


class Detach(Record):
    """Server to executor: drop the feed's ring and streams."""

    feed: int


class Kept(Record):
    """Executor to server, with a descriptor unless it is empty: a window that it has just read or made."""

    key: bytes
    replaces: bytes  # the key of what it was made from
    summary: Summary
    forgiven: list[Fault]


class Hold(Record):
    """Server to executor, with a window that its next task needs."""

    key: bytes


class Drop(Record):
    """Server to executor: the window has left the store."""

    key: bytes


class Grown(Record):
    """Executor to server: the memory gained since its fork."""

    size: int


class Spent(Record):
    """Executor to server: only a fresh fork can run my next task, since I have used up an iterator."""


FromTemplate = Lifeline | Shipment | SettingUp | Forkable | Exited | Broken | Notice
ToTemplate = Fork | Kill
FromExecutor = Ready | Broken | Notice | Done | Kept | Grown | Spent
ToExecutor = Task | Attach | Detach | Hold | Drop
