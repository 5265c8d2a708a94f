"""The name of the training run that this process belongs to, for metrics. All its ranks find the same."""

import os
import re
import socket
import sys
import zlib

from stoker_protocol.printable import MAX_LENGTH, printable
from stoker_protocol.system import launchers

# Kubernetes ends a generated name in five of these characters. In a Deployment's pod, a hash comes first.
_GENERATED = r"(.+)-[bcdfghjklmnpqrstvwxz2456789]{5}"
_OF_A_DEPLOYMENT = r".+-[4-9bcdf]{6,10}"
_LOOPBACK = r"localhost|127(\.\d+){3}|::1"


def of_this_process() -> str:
    """Fit for a label. A long name ends in a checksum, so that two stay apart when they are cut."""
    name = printable(os.environ.get("STOKER_RUN") or _found(socket.gethostname()))
    return name if len(name) <= MAX_LENGTH else f"{name[: MAX_LENGTH - 11]}...{zlib.crc32(name.encode()):08x}"


def _found(host: str) -> str:
    if job := os.environ.get("SLURM_JOB_ID"):  # where Slurm's nodes are pods, those outlast its jobs
        return f"slurm-{job}"
    placement = launchers.placement()
    if job := _kubernetes_job(host, placement):
        return job
    if (run := os.environ.get("TORCHELASTIC_RUN_ID")) and run != "none":  # which is torchrun's default
        return run
    return (placement.world > 1 and _shared_by_ranks(host)) or f"{host}:{os.getpid()}"


def _kubernetes_job(host: str, placement: launchers.Placement) -> str | None:
    if not os.environ.get("KUBERNETES_SERVICE_HOST"):
        return None
    if index := os.environ.get("JOB_COMPLETION_INDEX"):
        if not host.endswith(f"-{index}"):  # as under hostNetwork
            return None
        # The ranks of a JobSet may be in several Jobs, and go by that of their master.
        master = os.environ.get("MASTER_ADDR", "").partition(".")[0]
        return (master if master.endswith("-0") else host).rpartition("-")[0]
    # Ranks in other pods may belong to something else.
    generated = placement.world <= placement.on_node and re.fullmatch(_GENERATED, host)
    return generated[1] if generated and not re.fullmatch(_OF_A_DEPLOYMENT, generated[1]) else None


def _shared_by_ranks(host: str) -> str | None:
    """The host and the port at which they meet, or else what has started them."""
    master, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if master and port:
        return f"{host if re.fullmatch(_LOOPBACK, master) else master}:{port}"
    if job := os.environ.get("PMIX_NAMESPACE"):
        return f"mpi-{job}"
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing and multiprocessing.parent_process()
    return f"{host}:{parent.pid}" if parent else None
