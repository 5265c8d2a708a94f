"""Whether a job's workers start from a fork of the trainer, or from a fresh interpreter."""

import os
import re
import sys
import types
from typing import Any, NamedTuple

from stoker_protocol.determinism import object_walk
from stoker_protocol.inspection import origins
from stoker_protocol.inspection.bytecode import imported_names
from stoker_protocol.sources import Factory, Job
from stoker_protocol.system import native_threads

# Libraries that hang or abort in a fork once they have threads, and what the files of those are called.
_NEED_THEIR_THREADS = {
    "polars": re.compile("polars"),
    "av": re.compile(r"^av[.:/]|\blibav"),
    "tensorstore": re.compile("tensorstore|^ts_pool"),
    "duckdb": re.compile("duckdb"),
}
# It aborts in a fork if it has ever had a thread, and its idle ones end after 20 seconds.
_REMEMBERS_ITS_THREADS = "tensorstore"
# The trainer's own, which no sample calls.
_OF_THE_TRAINER = re.compile("cuda|nccl|nvidia|gloo|zmq|ZMQ|uc[spx]|mpi|pmix|pt_")


class Start(NamedTuple):
    method: str  # "fork", "spawn" or "cluster"
    may_fork: bool = True  # to take the snapshot, or else the trainer itself pickles the job
    # Set for a spawn that Stoker has chosen, where a fork must do for a job that cannot be pickled: why it
    # was chosen.
    preferred: str | None = None


def choose(asked: str, job: Job) -> Start:
    """`asked` is a method, or "auto"."""
    if asked == "fork":
        return Start("fork")
    method = "spawn" if asked == "auto" else asked
    if not fork_is_safe():
        return Start(method, may_fork=False)
    threads = _threads_needed_by(job)
    if asked != "auto" or (job.env.get("CUDA_VISIBLE_DEVICES") and _cuda_has_started()):
        return Start(method, may_fork=not threads)
    if threads:
        return Start(
            method, False, f"the trainer has threads of {threads}, which a fork may wait for for ever"
        )
    if chosen := global_method():
        return Start(method, False, f"multiprocessing's start method is {chosen}")
    return Start("fork")


def fork_is_safe() -> bool:
    """JAX's runtime has threads whose locks a fork would find held. Importing JAX starts none."""
    distributed = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return not (
        getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
        or getattr(distributed, "client", None)
    )


def global_method() -> str | None:
    """What `multiprocessing.set_start_method` has chosen, unless that is a fork or Python's own default."""
    if (multiprocessing := sys.modules.get("multiprocessing")) is None:
        return None
    chosen: str | None = multiprocessing.get_start_method(allow_none=True)
    return None if chosen in ("fork", multiprocessing.get_all_start_methods()[0]) else chosen


def advice_on(thread_ids: set[int]) -> str:
    """For a long wait on a fork that was made beside these threads."""
    lost = [
        each
        for each in native_threads.lost_in_a_fork(thread_ids)
        if not _OF_THE_TRAINER.search(" ".join(each))
    ]
    return (
        ". It runs in a fork of the trainer, which lacks the threads of "
        f"{native_threads.described(lost)}. If it "
        'calls that library, it may wait for ever: pass start="spawn", with a stoker.Factory if the source '
        "cannot be pickled, or build the loader before the trainer uses that library"
        if lost
        else ""
    )


def _threads_needed_by(job: Job) -> str | None:
    loaded = {name: pattern for name, pattern in _NEED_THEIR_THREADS.items() if name in sys.modules}
    threads = native_threads.lost_in_a_fork(native_threads.ids()) if loaded else []
    own = {
        name: [each for each in threads if any(map(pattern.search, each))] for name, pattern in loaded.items()
    }
    started = {name for name, found in own.items() if found or name == _REMEMBERS_ITS_THREADS}
    if started and not (isinstance(job.source, Factory) and isinstance(job.source.target, str)):
        held = object_walk.walk(job.all_roots(), into_large=True)
        started &= {package for _, value in held for package in _packages_behind(value)}
    return "; ".join(native_threads.described(own[name]) or name for name in sorted(started)) or None


def _packages_behind(value: Any) -> list[str]:
    cls = type(value)
    names = [cls.__module__]
    if issubclass(cls, types.ModuleType):
        names = [value.__name__]
    elif issubclass(cls, type | types.FunctionType | types.BuiltinFunctionType):
        names = [value.__module__]
        if cls is types.FunctionType and origins.is_users(value.__module__):
            names += imported_names(value.__code__)
    return [str(name).partition(".")[0].lstrip("_") for name in names]


def _cuda_has_started() -> bool:
    """It cannot start again in a fork. Even asking whether there is a GPU starts the driver, which then
    holds this device open."""
    cuda = sys.modules.get("torch.cuda")
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return bool(cuda and cuda.is_initialized()) or "/dev/nvidia-uvm" in links
