"""List or stop your workers of cluster="node" on this machine."""

import argparse
import contextlib
import os
import signal
import time
from pathlib import Path

from stoker_protocol.errors import ClusterError
from stoker_protocol.net import node_files

_PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.02


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stop", action="store_true", help="stop them all; a running trainer starts another")


def run(args: argparse.Namespace) -> int:
    folder = node_files.folder()
    workers = node_files.running(folder)
    if args.stop:
        for socket_path, pid in workers.items():
            _stop(socket_path, pid)
        node_files.remove_stale(folder)
        print(f"{len(workers)} worker(s) stopped.")
        return 0
    environments = []
    for socket_path, pid in workers.items():
        print(f"ipc://{socket_path}: process {pid}, log {node_files.log_of(socket_path)}")
        with contextlib.suppress(OSError):
            environments.append(set(Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")))
    print(f"{len(workers)} worker(s) run.")
    unequal = set().union(*environments) - set.intersection(*environments) if environments else set()
    if names := sorted({entry.partition(b"=")[0].decode(errors="replace") for entry in unequal}):
        print(f"They differ in these variables: {', '.join(names)}")
    return 0


def _stop(socket_path: Path, pid: int) -> None:
    if not pid:
        raise ClusterError(f"the worker at {socket_path} is frozen or in another container: end it by hand")
    with contextlib.suppress(ProcessLookupError):
        for number in signal.SIGTERM, signal.SIGKILL:
            os.kill(pid, number)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while time.monotonic() < deadline:
                if _has_ended(pid):
                    return
                time.sleep(_POLL_SECONDS)
        raise ClusterError(f"the worker at {socket_path}, process {pid}, does not end even when killed")


def _has_ended(pid: int) -> bool:
    """In a container, nothing may ever reap it."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"
    except OSError:
        return True
