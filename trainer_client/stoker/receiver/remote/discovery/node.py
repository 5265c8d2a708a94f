"""`node`: the worker that this machine's trainers share. Whoever misses it first starts it."""

import os
import subprocess
import threading
import time
from pathlib import Path

from stoker.receiver.messages import NodeWorker
from stoker.receiver.remote.discovery.base import Finding
from stoker.receiver.remote.transports.base import Problem
from stoker_protocol.errors import ClusterError
from stoker_protocol.net import node_files
from stoker_protocol.net.addresses import Endpoint

_POLL_SECONDS = 0.02  # while another trainer's worker starts, or the last one ends
_RETRY_SECONDS = 5.0
_LOOK_SECONDS = 1.0
_SILENT_DEATHS = 3
_LINES_SHOWN = 5


class NodeFinder:
    def __init__(self, worker: NodeWorker) -> None:
        self._worker = worker
        self._socket = Path(worker.folder, f"{worker.name}.sock")
        self._missing = self._closed = False
        self._pause: float | None = 0.0
        self._woken = threading.Event()

    def next(self) -> Finding:
        self._woken.wait(self._pause)
        self._woken.clear()
        try:
            return Finding(None) if self._closed else self._find()
        except (OSError, ClusterError) as error:
            self._pause = _RETRY_SECONDS
            return Finding([], Problem(f"its worker could not be started: {error}", "failed"))

    def look_again(self) -> None:
        """Call it when the worker is lost."""
        self._woken.set()

    def close(self) -> None:
        self._closed = True
        self._woken.set()

    def _find(self) -> Finding:
        node_files.check(self._socket.parent)
        deaths = 0
        while not self._closed and node_files.listener(self._socket) is None:
            if not self._missing:
                self._missing, self._pause = True, 0.0
                log = node_files.log_of(self._socket)
                return Finding([], Problem(f"its worker is starting, with its log in {log}"))
            if (lock := node_files.lock(self._socket)) is None:
                time.sleep(_POLL_SECONDS)
            elif not self._start(lock) and (deaths := deaths + 1) == _SILENT_DEATHS:
                raise ClusterError(f"it ended {deaths} times without a word, as when memory runs out")
        self._missing, self._pause = False, 0.0 if self._closed else None
        return Finding([Endpoint(str(self._socket))])

    def _start(self, lock: int) -> bool:
        """Takes over `lock`. False if the worker was killed on its way, and ClusterError if it failed."""
        worker, said = self._worker, b""
        try:
            os.ftruncate(lock, 0)
            said = subprocess.run(
                [*worker.command, self._socket, str(lock)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[lock],
                cwd=worker.cwd,
                env=dict(worker.variables),
                start_new_session=True,
            ).stdout
        finally:
            if node_files.LISTENING not in said:
                node_files.remove(self._socket, lock)
            os.close(lock)
        if said and node_files.LISTENING not in said:
            lines = said.decode(errors="replace").strip().splitlines()[-_LINES_SHOWN:]
            raise ClusterError("\n".join(lines)[-2000:])
        return bool(said)


class RunningFinder:
    """All of this user's that run now."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._pause = 0.0
        self._closed = threading.Event()

    def next(self) -> Finding:
        if self._closed.wait(self._pause):
            return Finding(None)
        self._pause = _LOOK_SECONDS
        try:
            endpoints = [Endpoint(str(path)) for path in node_files.running(self._folder)]
        except (OSError, ClusterError) as error:
            return Finding([], Problem(str(error)))
        none = Problem('no worker of yours runs on this machine. A loader with cluster="node" starts one')
        return Finding(endpoints, None if endpoints else none)

    def close(self) -> None:
        self._closed.set()
