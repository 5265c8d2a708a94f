"""Runs commands one after another, each within a time limit, and keeps what they print as it comes."""

import contextlib
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import pool, runner
from benchmarks.tree import Tree

GRACE_SECONDS = 3  # for a step that is out of time to report what it has


class Step(NamedTuple):
    name: str
    seconds: float
    command: Sequence[str]
    must_print: str = ""  # a pattern, for a command that also succeeds when it does nothing


def run_all(steps: Sequence[Step], folder: Path, seconds: float) -> bool:
    """Whether all succeeded. Their standard output goes to report.txt, and their errors to log.txt."""
    Tree()  # adopts the orphans of each step, so that they can be ended
    deadline = time.monotonic() + seconds
    report, log = folder / "report.txt", folder / "log.txt"
    outcomes, succeeded = [], True
    for path in report, log:
        path.write_text("")
    for step in steps:
        for path in report, log:
            append(path, f"\n== {step.name}\n")
        started, errors_from, output_from = time.monotonic(), log.stat().st_size, report.stat().st_size
        limit = min(step.seconds, deadline - started)
        problem = execute(step.command, limit, report, log) if limit > 0 else "had no time left"
        output = text_from(report, output_from)
        if not problem and not re.search(step.must_print, output):
            problem = f"did not print {step.must_print!r}"
        succeeded &= not problem
        outcomes.append(
            f"{step.name}: {f'FAILED, {problem}' if problem else 'ok'} ({time.monotonic() - started:.0f} s)"
        )
        append(report, outcomes[-1] + "\n")
        errors = text_from(log, errors_from)[-3000:] if problem else ""
        print(f"\n== {step.name}\n{errors}{output}{outcomes[-1]}", flush=True)
    summary = "\n== summary\n" + "\n".join(outcomes)
    append(report, summary + "\n")
    print(summary)
    return succeeded


def execute(command: Sequence[str], seconds: float, report: Path, log: Path) -> str | None:
    """What went wrong, if anything did. No process of the command's outlives this."""
    env = runner.environment() | {"PYTHONUNBUFFERED": "1"}
    with report.open("ab") as output, log.open("ab") as errors:
        process = subprocess.Popen(
            command, cwd=runner.ROOT, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=errors
        )
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return f"did not finish in {seconds:.0f} s"
    finally:
        end_descendants()
    return f"exited with status {status}" if status else None


def end_descendants() -> None:
    """Again for any that were forked meanwhile, but not for ever: one may be stuck in the GPU's driver."""
    for _ in range(3):
        left = psutil.Process().children(recursive=True)
        pool.send(left, signal.SIGKILL)
        psutil.wait_procs(left, timeout=1)


def append(path: Path, text: str) -> None:
    with path.open("a") as file:
        file.write(text)


def text_from(path: Path, offset: int) -> str:
    return path.read_bytes()[offset:].decode(errors="replace")
