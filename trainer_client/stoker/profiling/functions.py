"""From sampled stacks to the time of each function."""

import os
import sysconfig
from collections import defaultdict
from collections.abc import Iterable

from stoker.profiling.figures import Function
from stoker.profiling.spans import Span
from stoker_protocol.inspection.origins import below_packages
from stoker_worker.profiling.events import Frame, Stack

Stacks = list[tuple[Stack, float]]

_ROWS = 10
_STDLIB = f"/lib/python{sysconfig.get_python_version()}/"  # wherever a worker has it


def stacks_of(spans: Iterable[Span]) -> Stacks:
    """Scaled so that they add up to the spans' own time, which leaves out waiting for a core."""
    spans = list(spans)
    stacks = [entry for span in spans for entry in span.stacks]
    seen = sum(seconds for _, seconds in stacks)
    scale = sum(span.own_seconds for span in spans) / seen if seen else 0.0
    return [(stack, seconds * scale) for stack, seconds in stacks]


def slowest(stacks: Stacks) -> list[Function]:
    """Those with the most time of their own, and then the user's that call them."""
    stacks = _with_one_path_a_file(stacks)
    own: dict[tuple[str, str], float] = defaultdict(float)
    lines: dict[tuple[str, str], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for stack, seconds in stacks:
        for place, line in {frame[:2]: frame.line for frame in stack}.items():
            lines[place][line] += seconds
        if stack:
            own[stack[-1][:2]] += seconds
    floor = sum(seconds for _, seconds in stacks) / 100
    rows = [
        Function(*place, max(spent, key=spent.__getitem__), own[place], sum(spent.values()))
        for place, spent in lines.items()
    ]
    rows.sort(key=lambda row: (-row.self_seconds, -row.seconds))
    rows = [row for row in rows if (row.seconds if is_users(row.file) else row.self_seconds) > floor]
    callers = [row for row in rows[_ROWS:] if is_users(row.file) and row.seconds > 10 * floor]
    return rows[:_ROWS] + callers[: _ROWS // 2]


def culprit(stacks: Stacks) -> str | None:
    """Words for the function of the user's in which most of the time goes, and its hottest line."""
    spent: dict[Frame, float] = defaultdict(float)
    for stack, seconds in _with_one_path_a_file(stacks):
        if stack:
            spent[next((frame for frame in reversed(stack) if is_users(frame.file)), stack[-1])] += seconds
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for frame, seconds in spent.items():
        totals[frame[:2]] += seconds
    worst = max(spent, key=lambda frame: (totals[frame[:2]], spent[frame]), default=None)
    return worst and f"{worst.function} ({os.path.basename(worst.file)}:{worst.line})"


def _with_one_path_a_file(stacks: Stacks) -> Stacks:
    """Machines keep libraries in different places, and a shipped file's path is relative."""
    files = sorted({frame.file for stack, _ in stacks for frame in stack})
    shipped = sorted((file for file in files if not os.path.isabs(file)), key=len, reverse=True)
    first: dict[str, str] = {}
    paths = {}
    for file in files:
        if is_users(file):
            tail = next((each for each in shipped if f"/{file}".endswith(f"/{each}")), file)
        else:
            tail = "library " + (below_packages(file) or file).rpartition(_STDLIB)[2]
        paths[file] = first.setdefault(tail, file)
    if len(first) == len(files):
        return stacks
    return [
        (tuple(frame._replace(file=paths[frame.file]) for frame in stack), seconds)
        for stack, seconds in stacks
    ]


def is_users(file: str) -> bool:
    """It may be a worker's file."""
    return below_packages(file) is None and _STDLIB not in file and "<frozen " not in file
