"""What can be told about UCX on this machine without loading it."""

import glob
import importlib.util
import os

NOT_INSTALLED = "UCXX is not installed: install Stoker with its ucx extra, or with ucx13 for CUDA 13"


def installed() -> bool:
    return importlib.util.find_spec("ucxx") is not None


def has_rdma() -> bool:
    """A container sees the host's devices in /sys, but can open only those that it was given."""
    return any(os.access(path, os.R_OK | os.W_OK) for path in glob.glob("/dev/infiniband/uverbs*"))


def obstacle(*, needs_rdma: bool) -> str:
    """Why UCX is not worth loading, if it is not."""
    if needs_rdma and not has_rdma():
        return "there is no RDMA device"
    return "" if installed() else NOT_INSTALLED
