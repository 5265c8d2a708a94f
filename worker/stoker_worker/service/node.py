"""The worker of `cluster="node"`: serves the whole machine, whichever rank started it, and ends when idle.

Until it listens, its output goes to the receiver that started it, which reports a failure.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

from stoker_protocol.errors import ClusterError
from stoker_protocol.limits import MAX_WORKERS
from stoker_protocol.net import node_files
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.system import compiled_loops, machine, syscalls
from stoker_worker.process import priority
from stoker_worker.service import code_folders
from stoker_worker.service.log import logged
from stoker_worker.service.main import Config, Service

_LOG_BYTES = 1 << 20
_UPKEEP_SECONDS = 0.25
_FIRST_TRAINER_SECONDS = 2.0  # however short the idle time, whoever started it gets so long to connect
_JOB_IDLE_SECONDS = 600.0
_DRAIN_SECONDS = 5.0


def serve(socket_path: str, log_fd: int, idle_seconds: float) -> None:
    """`log_fd` holds the worker's lock."""
    syscalls.name_thread("stoker-node")
    os.set_inheritable(log_fd, False)
    os.environ.update(priority.defaults(os.environ))
    _unbind()
    machine.allow_all_descriptors()
    config = Config(
        listen=[Endpoint(socket_path)],
        executors=min(MAX_WORKERS, machine.usable_cores()),
        data_port=0,
        metrics_port=None,
        preload=[],
        memory=machine.usable_memory() * 4 // 5,
        idle_seconds=max(idle_seconds, _JOB_IDLE_SECONDS),
        drain_seconds=_DRAIN_SECONDS,
        compiled=compiled_loops.why_missing() is None,
    )
    path = Path(socket_path)
    with contextlib.ExitStack() as closing:
        closing.callback(code_folders.remove_stale)
        closing.callback(node_files.remove_stale, path.parent)
        closing.callback(node_files.remove, path, log_fd)
        try:
            with open(log_fd, "a", closefd=False) as file, contextlib.redirect_stderr(file):
                service = Service(config, closing)
        except ClusterError as error:
            sys.exit(str(error))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        with contextlib.suppress(BrokenPipeError):  # that rank has died meanwhile
            os.write(1, node_files.LISTENING)
        os.dup2(log_fd, 1)
        os.dup2(log_fd, 2)
        _Upkeep(service, path, log_fd, idle_seconds).run()
        service.serve()


def _unbind() -> None:
    """From the cores and the NUMA node of one rank. The kernel keeps it within its cgroup."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    syscalls.reset_memory_policy()


class _Upkeep:
    def __init__(self, service: Service, socket_path: Path, log_fd: int, idle_seconds: float) -> None:
        self._service = service
        self._socket_path = socket_path
        self._log_fd = log_fd
        self._idle_seconds = idle_seconds
        self._end_at = time.monotonic() + max(idle_seconds, _FIRST_TRAINER_SECONDS)
        self._departures = 0

    def run(self) -> None:
        service, now = self._service, time.monotonic()
        if service.has_trainers or self._departures != logged["trainer_left"]:
            self._end_at, self._departures = now + self._idle_seconds, logged["trainer_left"]
        elif now >= self._end_at:
            service.drain(reason="idle")
            return
        if not (self._socket_path.exists() and node_files.is_in_place(self._socket_path, self._log_fd)):
            service.drain(reason="its files were removed")  # so that its trainers start one that can be found
            return
        service.later(_UPKEEP_SECONDS, self.run)
        with contextlib.suppress(OSError):
            self._trim_log()

    def _trim_log(self) -> None:
        """In place, since the file is the lock too."""
        size = os.fstat(self._log_fd).st_size
        if size > _LOG_BYTES:
            newest = os.pread(self._log_fd, _LOG_BYTES // 2, size - _LOG_BYTES // 2)
            os.ftruncate(self._log_fd, 0)
            os.write(self._log_fd, newest.partition(b"\n")[2])
