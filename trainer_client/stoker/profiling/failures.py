"""Puts what ended a profile early into words."""

import re

from stoker.profiling import units
from stoker.profiling.driver import Hung
from stoker.profiling.figures import Error, Source
from stoker.profiling.profile_run import ProfileRun
from stoker.profiling.spans import HERE, Log, Span
from stoker_protocol.arguments import show
from stoker_protocol.errors import ClusterError, SampleError
from stoker_worker.profiling.events import Label, Work

_FINDING = (Work.FIND, Work.IMPORT)
_MACHINERY = re.compile(
    r'^  File "(?:<frozen importlib|'
    r'[^"]*/(?:stoker_(?:worker|protocol)/|importlib/__init__|contextlib\.)).*\n'
    r"(?:    .*\n)*",
    re.MULTILINE,
)
_DOING = {
    Work.IMPORT: "importing {}",
    Work.FIND: "finding {}",
    Work.KEYS: "drawing the Map's keys",
    Work.OPEN: "opening a stream",
    Work.WINDOW: "the work on {!r}",
    Work.GROUPED_MAPS: "a map with batch or concurrency",
    Work.COLLATE: "the collate",
    Work.SET_EPOCH: "set_epoch",
    Work.WORKER_INIT: "worker_init",
}


def error_of(profiled: ProfileRun, source: Source) -> Error | None:
    failure, log, stage = profiled.failure, profiled.log, profiled.stage
    if failure is None:
        return None
    if isinstance(failure, Hung):
        return _hang(failure.span, log, stage, profiled.request.timeout)
    message = str(failure).partition("\n\nOn the worker:")[0].replace("source.args[0].", "")
    message = message.replace(f" of loader {show(profiled.request.name)}", "", 1)
    message = message.replace("pass a sampler", "profile stoker.Map(keys, source.__getitem__)")
    index: Label | None = None
    if isinstance(failure, SampleError):
        index = failure.index
        if source.kind == "map":  # whose keys went by position
            index = next((span.name for span in log.calls(Work.SAMPLE) if span.position == index), index)
            message = message.replace(show(failure.index), show(index), 1)
    elif isinstance(failure, ClusterError):
        stage = "cluster"
    elif stage == "setup" and any(span.error or not span.finished for span in log.spans(Work.FIND)):
        stage = "import"
    traceback = _MACHINERY.sub("", getattr(failure, "remote_traceback", "") + "\n").strip()
    return Error(stage, message, index, traceback if '  File "' in traceback else "")


def _hang(span: Span | None, log: Log, stage: str, timeout: float) -> Error:
    more = "If it is only slow, raise --timeout (timeout= in Python)"
    if span is None:
        what = "set-up does not end" if stage == "setup" else "no sample comes"
        return Error(
            stage, f"{what}, though none of the source's code is running: are the workers busy? {more}"
        )
    index = span.name if span.work is Work.SAMPLE else None
    doing = _DOING.get(span.work, "set-up").format(span.name) if index is None else units.sample(index)
    where = "" if span.process.machine == HERE else f" on {span.process.machine}"
    dump = log.dumps[span.process.machine]
    # Native code that never comes back gives no ticks.
    if dump and span.end - max(span.start, span.heard) > min(0.5, timeout / 4):
        lines = dump[: next((n for n, line in enumerate(dump) if "/stoker_worker/" in line), len(dump))][::-1]
    else:
        lines = [f'  File "{frame.file}", line {frame.line} in {frame.function}' for frame in span.latest]
    stack = _MACHINERY.sub("", "".join(f"{line}\n" for line in lines)).rstrip()
    # Whether a start will ever end cannot be told from outside, and many take minutes.
    cut_short = stage == "setup" and all(each.work is not Work.KEYS for each in span.lineage())
    if cut_short:
        more = (
            "The figures are those so far. To see it through and reach the samples, raise --timeout "
            f"(timeout= in Python), as in --timeout {max(1800, 4 * timeout):.0f}"
        )
    return Error(
        "import" if stage == "setup" and span.work in _FINDING else stage,
        f"{doing} has not ended after {timeout:g} s{where}. {more}",
        index,
        stack and f"Stack (most recent call last):\n{stack}",
        cut_short,
    )
