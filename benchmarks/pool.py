"""Real `stoker worker` processes for the length of a trial."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil

LOOPBACK = "127.0.0.1"
PATIENCE_SECONDS = 60

T = TypeVar("T")


def wait_for(what: str, probe: Callable[[], T | None], interval: float = 0.01) -> T:
    """The first true value that `probe` gives."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE_SECONDS} s for {what}")
        time.sleep(interval)
    return found


class Worker:
    """It runs in an empty folder of its own, so it has only the code that a trainer ships."""

    def __init__(self, folder: Path, command: list[str], token: str) -> None:
        self.folder = folder
        self.log = folder / "log"
        with self.log.open("wb") as log:
            env = os.environ | {"STOKER_TOKEN": token}
            self.process = subprocess.Popen(command, cwd=folder, env=env, stderr=log)

    def address(self) -> str:
        return self.listening()["address"]

    def listening(self) -> dict[str, Any]:
        """Its log's line on where it listens."""
        return wait_for("a worker to listen", self._logged_listening)

    def _logged_listening(self) -> dict[str, Any] | None:
        for line in self.log.read_text().split("\n")[:-1]:
            if line.startswith("{") and (entry := json.loads(line))["event"] == "listening":
                return entry
        if self.process.poll() is not None:
            raise RuntimeError(f"a worker exited with status {self.process.returncode} before it listened")
        return None

    def processes(self) -> list[psutil.Process]:
        """The server, and then all its descendants."""
        server = psutil.Process(self.process.pid)
        return [server, *server.children(recursive=True)]

    def stop(self) -> None:
        """Drain it, so that it removes its files, and copy its log into the trial's."""
        self.process.terminate()
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            send(self.processes(), signal.SIGKILL)
            self.process.wait()
        print(self.log.read_text(), file=sys.stderr)


def send(processes: list[psutil.Process], signal_number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


class Pool(contextlib.ExitStack):
    """Workers that share a random token, and stop when the `with` block ends."""

    def __init__(self) -> None:
        super().__init__()
        self.token = secrets.token_urlsafe(32)

    def start(
        self,
        executors: int,
        host: str | None = LOOPBACK,
        *,
        wrapper: Sequence[str] = (),
        program: Sequence[str] = ("-m", "stoker"),
        flags: Sequence[str] = (),
    ) -> Worker:
        """Start a worker on `host`, or on ipc:// without one, and do not wait for it.

        `program` is what Python runs as the `stoker` command.
        """
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        listen = f"tcp://{host}:0" if host else f"ipc://{folder}/socket"
        flags = ["--listen", listen, "--executors", str(executors), *flags]
        worker = Worker(folder, [*wrapper, sys.executable, *program, "worker", *flags], self.token)
        self.callback(worker.stop)
        return worker

    @contextlib.contextmanager
    def warm_loader(
        self,
        workers: Sequence[Worker],
        source: Any,
        batch_size: int,
        encrypt: bool = False,
        transport: str = "zmq",
        **options: Any,
    ) -> Iterator[Any]:
        """A loader on `workers`, opened once its job is set up on every one of them."""
        import stoker

        with stoker.connect(
            address_of(workers), token=self.token, encrypt=encrypt, transport=transport
        ) as cluster:
            wait_for("all workers to answer", lambda: len(cluster.workers()) == len(workers))
            cluster.warm(source)
            with stoker.Loader(source, batch_size, cluster=cluster, **options) as loader:
                yield loader


def address_of(workers: Sequence[Worker]) -> str:
    """One address for them all, once all listen."""
    first, *others = (worker.address() for worker in workers)
    return ",".join([first, *(other.removeprefix("tcp://") for other in others)])
