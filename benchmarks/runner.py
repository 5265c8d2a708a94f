"""Runs trials, each in a fresh interpreter, and takes their medians."""

import compileall
import contextlib
import importlib.util
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

Values = dict[str, float]
Trial = Callable[..., Values]

ROOT = Path(__file__).parent.parent
TIMEOUT_SECONDS = 600
# With these, trials would compile Stoker at each start, or send the local rows to the user's cluster.
WITHHELD = ("PYTHONDONTWRITEBYTECODE", "STOKER_ADDRESS", "STOKER_TOKEN", "STOKER_TOKEN_FILE")


class TrialError(Exception):
    """A trial crashed or hung. `output` is what it printed."""

    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


class UnavailableError(Exception):
    """This machine cannot measure the row."""


class Runner:
    def __init__(self, repeats: int, quick: bool) -> None:
        self.repeats = repeats
        self.quick = quick
        self.trials: list[dict[str, Any]] = []

    def compare(
        self,
        trial: Trial,
        contestants: Sequence[str],
        *,
        once: Collection[str] = (),
        wrapper: Sequence[str] = (),
        **arguments: Any,
    ) -> dict[str, Values]:
        """The medians of `trial(contestant, **arguments)` for each contestant.

        Contestants take turns, and each round starts with the next one, so that a machine whose speed drifts
        favours none. Those in `once` run in the first round only. Rows that ask for the same trials share
        them.
        """
        for repeat in range(self.repeats):
            first = repeat % len(contestants)
            for name in [*contestants[first:], *contestants[:first]]:
                if len(self._results(trial, name, arguments)) < (1 if name in once else repeat + 1):
                    self.run(trial, name, wrapper=wrapper, **arguments)
        return {name: medians(self._results(trial, name, arguments)) for name in contestants}

    def run(self, trial: Trial, contestant: str, *, wrapper: Sequence[str] = (), **arguments: Any) -> Values:
        """One trial. `wrapper` is a command that runs the rest of its command line."""
        call = describe_call(trial, contestant, arguments)
        with tempfile.TemporaryDirectory() as folder:
            result, log = Path(folder, "result"), Path(folder, "log")
            command = [*wrapper, sys.executable, "-m", "benchmarks.trial", json.dumps(call), str(result)]
            if problem := execute(command, log):
                raise TrialError(f"{contestant} {problem}", log.read_text(errors="replace"))
            values = json.loads(result.read_text())
        self.trials.append({"call": call, "values": values})
        summary = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
        print(f"  {contestant}: {summary}", file=sys.stderr)
        return values

    def _results(self, trial: Trial, contestant: str, arguments: dict[str, Any]) -> list[Values]:
        call = describe_call(trial, contestant, arguments)
        return [each["values"] for each in self.trials if each["call"] == call]


def describe_call(trial: Trial, contestant: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"trial": f"{trial.__module__}:{trial.__name__}", "contestant": contestant, **arguments}


def medians(results: list[Values]) -> Values:
    return {name: statistics.median(values[name] for values in results) for name in results[0]}


def compile_stoker() -> None:
    """Cache the bytecode, as pip does for an installed wheel, so that the first trial does not pay for it."""
    for package in "stoker", "stoker_protocol", "stoker_worker":
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            compileall.compile_dir(Path(spec.origin).parent, quiet=2)


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in WITHHELD}


def execute(command: list[str], log: Path) -> str | None:
    """Run `command` and say what went wrong, if anything did. Its process group does not outlive it."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment(), stdout=output, stderr=output, process_group=0
        )
    try:
        status = process.wait(TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"did not finish in {TIMEOUT_SECONDS} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"exited with status {status}" if status else None
