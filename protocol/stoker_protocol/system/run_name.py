"""The name of the training run that this process belongs to, for metrics."""

import os
import socket


def of_this_process() -> str:
    return os.environ.get("STOKER_RUN") or f"{socket.gethostname()}:{os.getpid()}"
