"""The workers of `cluster="node"` that one test starts, in a TMPDIR of its own."""

import contextlib
import json
import os
import signal
import tempfile
from pathlib import Path

import processes
import pytest
from coordination import wait_until

from stoker_protocol.net import node_files


class Node:
    def __init__(self, temporary):
        self.temporary = Path(temporary)
        self.folder = node_files.folder()
        assert self.folder.parent == self.temporary

    def pids(self):
        return list(node_files.running(self.folder).values())

    def pid(self):
        """Of the only worker, once it listens."""
        (pid,) = wait_until(self.pids, "the node's worker")
        return pid

    @property
    def log(self):
        (path,) = self.folder.glob("*.log")
        return path

    def events(self, name):
        lines = (json.loads(line) for line in self.log.read_text().split("\n")[:-1] if line.startswith("{"))
        return [line for line in lines if line["event"] == name]

    def kill(self, pid):
        family = processes.family(pid)
        os.kill(pid, signal.SIGKILL)
        processes.wait_for_exit(family)


@pytest.fixture(autouse=True)
def node(monkeypatch):
    """pytest's own folders are too deep for a socket."""
    with tempfile.TemporaryDirectory(prefix="node") as temporary:
        monkeypatch.setenv("TMPDIR", temporary)
        monkeypatch.setenv("STOKER_NODE_IDLE_SECONDS", "30")
        yield (made := Node(temporary))
        for path in made.folder.glob("*.sock"):
            if pid := node_files.listener(path):
                with contextlib.suppress(ProcessLookupError):
                    made.kill(pid)
