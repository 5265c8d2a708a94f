"""A digest of each attribute of a job, by which a worker says why that job is cold. They decide nothing."""

import contextlib
import functools
import io
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from stoker_protocol.arguments import show
from stoker_protocol.determinism import generators
from stoker_protocol.inspection.bytecode import global_names
from stoker_protocol.printable import printable
from stoker_protocol.shipping import job_identity
from stoker_protocol.shipping.differences import PARTIAL
from stoker_protocol.shipping.job_file import digest_of
from stoker_protocol.shipping.pickler import JobPickler
from stoker_protocol.sources import Job

_MOST_PATHS = 200
_MOST_CHILDREN = 40
_MOST_DEPTH = 5
# Of one attribute. They bound what this adds to a warm start.
_MOST_OBJECTS = 500
_MOST_BYTES = 4 << 20


def of(job: Job, *, keyed: bool) -> dict[str, str]:
    roots = {"collate": job.collate, "worker_init": job.worker_init, "then": job.caching and job.caching.then}
    seen = {id(each) for each in job_identity.vouched_for(job)} if keyed else set()
    if keyed:
        _, code = job_identity.counted_under_key(job.source)
        roots |= {each.__name__: each for each in code if isinstance(each, type | types.FunctionType)}
        roots |= {name: value for name, value in job.all_roots().items() if name in ("args", "kwargs")}
    else:
        roots = {"source": job.source} | roots
    queue = deque((name, value, 0) for name, value in roots.items())
    found: dict[str, str] = {}
    while queue:
        path, value, depth = queue.popleft()
        children = list(_children(value)) if depth < _MOST_DEPTH else []
        if id(value) in seen or generators.of(generators.core_of(value)):
            continue
        if children and len(children) + len(queue) + len(found) <= _MOST_PATHS:
            seen.add(id(value))
            queue.extend((path + step, child, depth + 1) for step, child in children)
        elif digest := _digest(value):
            found[printable(path)[:200]] = digest
    return found


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    if cls in (list, tuple, dict):
        items = value.items() if cls is dict else enumerate(value)
        yield from ((f"[{show(key)}]", item) for key, item in items) if len(value) <= _MOST_CHILDREN else ()
    elif cls is functools.partial:
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif cls is types.MethodType:
        yield from (("", value.__self__), (f".{value.__name__}", value.__func__))
    elif cls is types.FunctionType:
        if value.__module__ == "__main__" or "<locals>" in value.__qualname__:  # it travels by value
            yield "", value.__code__
            yield from ((f".{name}", value.__globals__[name]) for name in global_names(value))
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):
                    yield f".{name}", cell.cell_contents
    elif issubclass(cls, type):
        members = vars(value).items() if value.__module__ == "__main__" else ()
        yield from ((f".{name}", part) for name, part in members if name[0] != "_" or callable(part))
    elif (
        not issubclass(cls, types.ModuleType)
        and type(held := getattr(value, "__dict__", None)) is dict
        and held
    ):
        yield from ((f".{name}", part) for name, part in held.items())
        yield ".__class__", cls


def _digest(value: Any) -> str | None:
    """None for what does not travel."""
    stream, count = io.BytesIO(), 0

    class Pickler(JobPickler):
        def persistent_id(self, part: Any) -> Any:
            nonlocal count
            if (count := count + 1) > _MOST_OBJECTS:
                raise job_identity.TooLarge
            return super().persistent_id(part)

    pickler = Pickler(stream)
    try:
        pickler.dump(value)
    except job_identity.TooLarge:
        return f"{PARTIAL}{len(value) if type(value) in (list, tuple, dict, set) else ''}"
    except Exception:
        return None
    sections = [stream.getbuffer(), *pickler.buffers]
    partial = any(len(section) > _MOST_BYTES for section in sections)
    return PARTIAL * partial + digest_of(section[:_MOST_BYTES] for section in sections)[:12]
