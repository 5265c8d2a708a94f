"""What is learnt of a source without running it: its kind, its first keys and its pickle."""

import itertools
import os
import signal
import time
import warnings
from collections.abc import Callable, Sized
from typing import Any

from stoker_protocol import sources
from stoker_protocol.faults import clipped
from stoker_protocol.inspection import traits
from stoker_protocol.sources import Factory, Map
from stoker_protocol.system.exits import cause_of_death
from stoker_worker.process import after_fork, lifetime
from stoker_worker.profiling.events import Described, Pickling, Work
from stoker_worker.profiling.pickles import Scale
from stoker_worker.profiling.recorder import Recorder, headline

_LOOK_ONLY = os.WEXITED | os.WNOHANG | os.WNOWAIT
_POLL_SECONDS = 0.005
_LOADERS = {("stoker.loader", "Loader"), ("torch.utils.data.dataloader", "DataLoader")}


def is_loader(thing: Any) -> bool:
    return any((cls.__module__, cls.__name__) in _LOADERS for cls in type(thing).__mro__)


def is_builder(thing: Any) -> bool:
    """Whether it is a class or function that builds a source, and not one itself."""
    if isinstance(thing, type):
        return True
    return callable(thing) and not traits.is_iterable(thing) and not traits.is_generator_function(thing)


def describe(recorder: Recorder, source: Any, length: int | None, *, factory: bool) -> None:
    info = sources.describe(source, measure=False)
    if isinstance(source, Map):
        length = len(source.keys) if isinstance(source.keys, Sized) else None
    kind = "iterable" if info.streams and not isinstance(source, sources.Streams) else info.kind.value
    shape = bool(info.pipeline and info.pipeline.schedule), info.bucketed
    recorder.pen.write(
        Described(recorder.pid, kind, clipped(info.name), length, info.streams, factory, *shape)
    )


def first_keys(recorder: Recorder, source: Map, count: int, seconds: float) -> list[Any]:
    drawn: list[Any] = []
    deadline = time.monotonic() + seconds
    recorder.begin(Work.KEYS)
    try:
        keys: Any = source.keys
        for key in itertools.islice(keys if traits.is_iterable(keys) else keys(), count):
            drawn.append(key.copy() if type(key) in (dict, list) else key)
            if time.monotonic() > deadline:
                break
    except BaseException as error:
        recorder.end(lambda: (len(drawn), 0), headline(error))
        raise
    recorder.end(lambda: (len(drawn), 0))
    return drawn


def weigh(recorder: Recorder, source: Any) -> None:
    """Pickles what a loader on a cluster would."""
    scale = Scale(recorder)
    scale.weigh(sources.job_of(source, "stack", None, None).source, "source")
    if isinstance(source, Factory) and isinstance(source.target, str):
        scale.modules.add(source.target.partition(":")[0])
    recorder.pen.write(Pickling(recorder.pid, time.monotonic(), sorted(scale.modules)))


def in_fork(body: Callable[[], object], seconds: float) -> str | None:
    """Whatever `body` changes stays in the fork. Returns what became of it, unless it came to its end."""
    offsets = after_fork.read_offsets()

    def child() -> None:
        after_fork.leave_trainer(offsets)
        body()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*\bfork\(\)", DeprecationWarning)
        pid = lifetime.fork(child)
    try:
        deadline = time.monotonic() + seconds
        while not (ended := os.waitid(os.P_PID, pid, _LOOK_ONLY)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    finally:
        os.kill(pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if not ended:
        return f"had not ended after {seconds:g} s"
    return f"ended as its process {cause_of_death(code)}" if code else None
