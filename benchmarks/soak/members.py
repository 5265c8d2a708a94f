"""The workers and trainers that the soak starts, seen from outside."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.pool import LOOPBACK, PATIENCE_SECONDS, send, wait_for
from benchmarks.soak.cast import TRAINERS, WORKERS
from benchmarks.soak.sources import EXECUTOR_NAME

EXECUTORS = 3
_HIT_RATES = ("cache_hit_rate", "share_hit_rate")


class Failure(Exception):
    """A member did what it must not."""


class Member:
    """A process that can be started again. Each life has its own temporary folder, and all share a log."""

    mortal: bool
    process: subprocess.Popen[bytes]

    def __init__(self, name: str, folder: Path, env: dict[str, str]) -> None:
        self.name = name
        self.log = folder / f"{name}.log"
        self.lives = 0
        self._folder = folder
        self._env = env

    def __str__(self) -> str:
        return self.name

    def start(self) -> None:
        raise NotImplementedError

    def _launch(self, *arguments: str, cwd: Path | None = None) -> None:
        self.lives += 1
        self._temporary = self._folder / f"{self.name}.tmp{self.lives}"
        self._temporary.mkdir()
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | self._env | {"TMPDIR": str(self._temporary)},
                cwd=cwd or self._folder,
                start_new_session=True,
            )

    def lines(self) -> list[str]:
        """What this life has logged."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace").split("\n")[:-1]

    def family(self) -> list[psutil.Process]:
        """The process, and then all that descend from it."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                root = psutil.Process(self.process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def executors(self) -> list[psutil.Process]:
        found = []
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() == EXECUTOR_NAME:
                    found.append(process)
        return found

    def check(self) -> None:
        if self.process.poll() is not None:
            raise self._ended("by itself")

    def kill(self) -> None:
        """Only the process itself: what it started has to notice."""
        self.process.kill()
        self.process.wait()

    def stop(self) -> None:
        """SIGTERM, after which it must end well and leave no file."""
        self.process.terminate()
        try:
            self.process.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            send(self.family(), signal.SIGKILL)
            raise Failure(f"{self} still ran {PATIENCE_SECONDS} s after SIGTERM") from None
        if self.process.returncode:
            raise self._ended("after SIGTERM")
        if left := os.listdir(self._temporary):
            raise Failure(f"{self} left the temporary files {left}")

    def _ended(self, when: str) -> Failure:
        last = "".join(self.lines()[-1:])
        return Failure(f"{self} ended {when}, with status {self.process.returncode}: {last}")


class Worker(Member):
    """A replacement listens where the first did."""

    def __init__(self, name: str, folder: Path, env: dict[str, str]) -> None:
        super().__init__(name, folder, env)
        self.mortal = WORKERS[name].mortal
        self._listen = (
            f"tcp://{LOOPBACK}:0" if WORKERS[name].scheme == "tcp" else f"ipc://{folder}/{name}.sock"
        )

    def start(self) -> None:
        self._launch("-m", "stoker", "worker", "--listen", self._listen, "--executors", str(EXECUTORS))

    def address(self) -> str:
        """Waits until it listens."""
        self._listen = wait_for(f"{self} to listen", self._logged_address, 0.05)
        return self._listen

    def _logged_address(self) -> str | None:
        self.check()
        entries = (json.loads(line) for line in self.lines() if line.startswith("{"))
        return next((entry["address"] for entry in entries if entry["event"] == "listening"), None)


class Trainer(Member):
    def __init__(self, name: str, folder: Path, env: dict[str, str], seed: int, address: list[str]) -> None:
        super().__init__(name, folder, env)
        self.mortal = TRAINERS[name].mortal
        self.longest_pause = 0.0  # between two checkpoints
        self._checkpoint = folder / f"{name}.json"
        self._arguments = [name, str(seed), str(time.monotonic()), str(self._checkpoint), *address]
        self._last = 0, time.monotonic()

    def start(self) -> None:
        self._before = self.checked()
        self._launch("-m", "benchmarks.soak.trainer", *self._arguments, cwd=Path(__file__).parents[2])

    def checked(self) -> int:
        """Batches, as of its last checkpoint."""
        return self._saved("place").get("checked", 0)

    def resumes(self) -> int | None:
        """On another number of ranks, if it has several."""
        return self._saved("place").get("resumes")

    def hit_rate(self) -> float | None:
        """Of its last loader, if that caches or shares."""
        stats = self._saved("stats")
        return next((stats[key] for key in _HIT_RATES if stats.get(key) is not None), None)

    def _saved(self, part: str) -> dict[str, Any]:
        return json.loads(self._checkpoint.read_text())[part] if self._checkpoint.exists() else {}

    def is_under_way(self) -> bool:
        """Whether this life has saved a checkpoint."""
        return self.checked() > self._before

    def check(self) -> None:
        super().check()
        checked, now = self.checked(), time.monotonic()
        pause = now - self._last[1]
        self.longest_pause = max(self.longest_pause, pause)
        if checked > self._last[0]:
            self._last = checked, now
        elif pause > PATIENCE_SECONDS:
            raise Failure(f"{self} has hung for {PATIENCE_SECONDS} s, after {checked:,} batches")
