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
MIX = "mix"  # the workload whose trainer has several ranks
CORPUS = "corpus"  # the folder of its files, beside the checkpoints
# Their number and their batch size, which change with each resume.
MIX_SHAPES = ((3, 4), (2, 5), (4, 2), (1, 9))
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
    "embedded-mix": TrainerRole(MIX, loader={"workers": 2}, mortal=True),
    "ipc-mix": TrainerRole(MIX, ("ipc-1",)),
    "tcp-mix": TrainerRole(MIX, POOL, mortal=True, reopens=True),
}


def runnable() -> list[str]:
    """The trainers that have what they need on this machine."""
    return [name for name, role in TRAINERS.items() if all(map(importlib.util.find_spec, _needs(role)))]


def _needs(role: TrainerRole) -> list[str]:
    return ["ucxx"] * (role.connect.get("transport") == "ucx") + ["pyarrow"] * (role.workload == MIX)
