"""A process that imports torch and one contestant once, and forks each of its trials.

`Host` is the runner's end. Run as a module, this is the process: it answers each line of JSON with one.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from benchmarks import pool, runner
from benchmarks.race import trial
from benchmarks.race.contestants import STOKER
from benchmarks.race.fields import FIELDS, INDEXED, PIPELINES
from benchmarks.race.pipelines import trial as file_trial
from benchmarks.race.pipelines.contestants import ENVIRONMENT, SHARED_IMPORTS
from benchmarks.race.workloads import WORKLOADS
from benchmarks.tree import Tree

TIMEOUT_SECONDS = 120
# Or large samples fault their pages in anew. Stoker's executors see to that by themselves.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}


class Host:
    def __init__(
        self, contestant: str, folder: Path, wrapper: Sequence[str] = (), field: str = INDEXED
    ) -> None:
        """The process works in `folder`."""
        self._log = folder / f"{contestant}.log"
        env = runner.environment() | ({} if contestant == STOKER else KEEP_FREED_MEMORY)
        env |= ENVIRONMENT if field == PIPELINES else {}
        paths = [runner.ROOT, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [*wrapper, sys.executable, "-m", __name__, contestant, field],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=folder,
                env=env,
                process_group=0,
            )

    def ask(self, call: dict[str, Any] | None) -> runner.Values:
        """Run a trial, or with "prepare" only make its files. None waits until the process is ready."""
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(call).encode() + b"\n")
        if not select.select([self._process.stdout], [], [], TIMEOUT_SECONDS)[0]:
            answer = {"error": f"did not finish in {TIMEOUT_SECONDS} s"}
        else:
            answer = json.loads(self._process.stdout.readline() or '{"error": "its process died"}')
        if "error" in answer:
            raise runner.TrialError(answer["error"], self._log.read_text(errors="replace")[-4000:])
        self._log.write_bytes(b"")
        return answer

    def close(self) -> None:
        """The process has adopted its orphans, so none is missed."""
        with contextlib.suppress(psutil.NoSuchProcess):
            host = psutil.Process(self._process.pid)
            end([*host.children(recursive=True), host])
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()


def end(processes: list[psutil.Process]) -> None:
    """Python's resource trackers go last, once they have removed the others' shared memory."""
    trackers = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if "multiprocessing.resource_tracker" in " ".join(process.cmdline()):
                trackers.append(process)
    pool.send([process for process in processes if process not in trackers], signal.SIGKILL)
    pool.send(psutil.wait_procs(trackers, timeout=3)[1], signal.SIGKILL)


def attempt(contestant: ModuleType, call: dict[str, Any], tree: Tree, answer: Callable[[Any], None]) -> None:
    workload = WORKLOADS[call["workload"]]
    if call["quick"]:
        workload = workload.shrunk()
    run = file_trial.run if workload.data else trial.run
    try:
        if call.get("prepare"):
            file_trial.prepare(contestant, call["variant"], workload)
            return answer({})
        with run(contestant, call["variant"], workload, call["seconds"], tree) as values:
            answer(values)
    except Exception as error:
        answer(failure(error))


def attempt_here(contestant: ModuleType, call: dict[str, Any], tree: Tree) -> dict[str, Any]:
    answers: list[dict[str, Any]] = []
    attempt(contestant, call, tree, answers.append)
    return answers[-1]


def failure(error: Exception) -> dict[str, str]:
    traceback.print_exception(error)
    return {"error": traceback.format_exception_only(error)[0].strip().splitlines()[0]}


def attempt_in_fork(contestant: ModuleType, call: dict[str, Any], tree: Tree) -> dict[str, Any]:
    context = multiprocessing.get_context("fork")
    results, sender = context.Pipe(duplex=False)
    process = context.Process(target=attempt, args=(contestant, call, tree, sender.send))
    process.start()
    while not results.poll(0.5) and process.is_alive():
        pass
    answer = results.recv() if results.poll() else {"error": f"exited with status {process.exitcode}"}
    process.join(5)
    _, left = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=1)
    end(left)  # or they would take time and memory from the next trial
    psutil.wait_procs(left, timeout=5)
    return answer


def serve(name: str, field: str) -> None:
    answers = open(os.dup(1), "w", buffering=1)  # noqa: SIM115
    os.dup2(2, 1)  # what the contestant prints goes to the log
    contestant, tree, problem = FIELDS[field][name], Tree(), None
    start = getattr(contestant, "start", None)
    imports = *(SHARED_IMPORTS if field == PIPELINES else ()), *contestant.IMPORTS
    try:
        for module in "torch", *imports:  # a real trainer has torch, which makes forking dearer
            importlib.import_module(module)
        if start:
            start()
    except Exception as error:
        problem = failure(error)
    for call in map(json.loads, sys.stdin):
        answer = problem or (call and (attempt_here if start else attempt_in_fork)(contestant, call, tree))
        print(json.dumps(answer or {}), file=answers)


if __name__ == "__main__":
    try:
        serve(*sys.argv[1:])
    finally:  # the runner has died
        end(psutil.Process().children(recursive=True))
