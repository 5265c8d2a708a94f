"""The soak's workers and trainers."""

import importlib.util
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class WorkerRole:
    scheme: Literal["tcp", "ipc"]
    mortal: bool  # the others live through the run, so that a leak in them has time to show


@dataclass(frozen=True)
class TrainerRole:
    workload: str
    workers: tuple[str, ...] = ()
    loader: dict[str, Any] = field(default_factory=dict)
    connect: dict[str, Any] = field(default_factory=dict)
    mortal: bool = False  # it is stopped or killed, and a new process resumes from its last saved state
    reopens: bool = False  # now and then it closes its loader, and resumes in a new one


WORKERS = {
    "tcp-1": WorkerRole("tcp", mortal=False),
    "tcp-2": WorkerRole("tcp", mortal=True),
    "tcp-3": WorkerRole("tcp", mortal=True),
    "ipc-1": WorkerRole("ipc", mortal=False),
    "ipc-2": WorkerRole("ipc", mortal=True),
}
POOL = ("tcp-1", "tcp-2", "tcp-3")
SHARE = {"share": True}
TRAINERS = {
    "embedded": TrainerRole("crops", loader={"workers": 2}),
    "embedded-streams": TrainerRole("streams", loader={"workers": 2, "start": "spawn"}, mortal=True),
    "embedded-cached": TrainerRole("partly cached", loader={"workers": 2}),
    "ipc": TrainerRole("padded", ("ipc-1",), reopens=True),
    "ipc-cached": TrainerRole("cached", ("ipc-2",)),
    "tcp": TrainerRole("crops", POOL),
    "tcp-collated": TrainerRole("collated", POOL),
    "tcp-cached": TrainerRole("partly cached", POOL),
    "tcp-streams": TrainerRole("streams", POOL, reopens=True),
    "tcp-and-local": TrainerRole("padded", POOL, loader={"workers": 1}, mortal=True),
    "sweep-1": TrainerRole("crops", POOL, loader=SHARE),
    "sweep-2": TrainerRole("crops", POOL, loader=SHARE, mortal=True),
    "ipc-sweep-1": TrainerRole("collated", ("ipc-1",), loader=SHARE),
    "ipc-sweep-2": TrainerRole("collated", ("ipc-1",), loader=SHARE, reopens=True),
    "encrypted": TrainerRole("padded", POOL, connect={"encrypt": True}),
    "ucx": TrainerRole("crops", POOL, connect={"transport": "ucx"}),
}


def runnable() -> list[str]:
    """The trainers that have what they need on this machine."""
    has_ucx = importlib.util.find_spec("ucxx") is not None
    return [name for name, role in TRAINERS.items() if has_ucx or role.connect.get("transport") != "ucx"]
