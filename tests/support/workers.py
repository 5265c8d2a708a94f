"""Real `stoker worker` processes, seen from outside: their log, their ports and their children."""

import contextlib
import http.client
import importlib.util
import itertools
import json
import os
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import processes
import psutil
from coordination import PATIENCE, wait_until

TOKEN = secrets.token_urlsafe(32)
STOKER = (sys.executable, "-m", "stoker")
LABELS = itertools.count(1)
# Workers run the Stoker that the tests import, also where another checkout's is installed.
PACKAGES = [
    str(Path(importlib.util.find_spec(name).origin).parent.parent)
    for name in ("stoker", "stoker_protocol", "stoker_worker")
]


def environment(changes):
    """Ours with `changes`, where None removes a variable."""
    return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


def get(port, path):
    """The status and the text of an HTTP request on loopback."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def address_of(*workers):
    if len(workers) == 1:
        return workers[0].address
    return "tcp://" + ",".join(worker.endpoint for worker in workers)


class Worker:
    """A worker in a folder of its own, from where it cannot import the tests' modules.

    `files` are written to that folder, which is on its `PYTHONPATH`. Its jobs find `label` with
    `sources.worker_label`. `listen` is an address, or "tcp" or "ipc" for a fresh one.
    """

    def __init__(self, parent, *flags, listen="tcp", executors=2, env=None, files=None, prefix=()):
        self.label = next(LABELS)
        self.folder = parent / f"worker-{self.label}"
        self.temporary = self.folder / "tmp"
        self.temporary.mkdir(parents=True)
        processes.write_files(self.folder, files or {})
        listen = {"tcp": "tcp://127.0.0.1:0", "ipc": f"ipc://{self.folder}/socket"}.get(listen, listen)
        settings = {
            "STOKER_TOKEN": TOKEN if listen.startswith("tcp") else None,
            "WORKER_LABEL": str(self.label),
            "PYTHONPATH": os.pathsep.join([str(self.folder), *PACKAGES]),
            "TMPDIR": str(self.temporary),
        }
        arguments = ["--listen", listen, "--executors", executors, *flags]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, *STOKER, "worker", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(settings | (env or {})),
                cwd=self.folder,
                start_new_session=True,
            )
        self.pid = self.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        print(f"worker {self.label}:\n{self.log[-5000:]}")  # pytest shows it if the test failed

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def events(self, name):
        lines = (json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{"))
        return [line for line in lines if line["event"] == name]

    def wait_for(self, name, count=1):
        def logged():
            running = processes.alive(self.pid)
            found = self.events(name)
            assert running or len(found) >= count, f"the worker ended before {name!r}:\n{self.log}"
            return len(found) >= count and found

        return wait_until(logged, f"{count} of {name!r} in the worker's log")

    @property
    def listening(self):
        return self.wait_for("listening")[0]

    @property
    def address(self):
        return self.listening["address"]

    @property
    def endpoint(self):
        return self.address.partition("://")[2]

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])

    def status(self, path):
        """The HTTP status of `path` on the metrics port."""
        return get(self.listening["metrics_port"], path)[0]

    def family(self):
        return processes.family(self.pid)

    def peak_memory(self):
        """The most that the server process has ever had resident, in bytes."""
        with open(f"/proc/{self.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    def drain(self):
        self.process.send_signal(signal.SIGTERM)

    def wait(self):
        return self.process.wait(PATIENCE)

    def kill(self):
        """Kill the server alone. What it started has to notice that by itself."""
        if self.process.poll() is None:
            family = self.family()
            self.process.kill()
            self.process.wait()
            for pid in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(pid).resume()
            processes.wait_for_exit(family)


@contextlib.contextmanager
def long_lived(parent, *flags, **options):
    """A worker that serves many tests, so that neither it nor its warm jobs count as a test's leftovers."""
    with Worker(parent, *flags, **options) as worker:
        processes.LONG_LIVED.add(worker.pid)
        try:
            yield worker
        finally:
            processes.LONG_LIVED.remove(worker.pid)
