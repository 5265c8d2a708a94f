"""The ceiling on the wire: one plain TCP socket, from a batch that is already collated into shared memory.

Run as a module, this is the sender.
"""

import contextlib
import itertools
import socket
import subprocess
import sys
from collections.abc import Sequence

import numpy as np

from benchmarks import sources
from benchmarks.pool import PATIENCE_SECONDS
from benchmarks.runner import Values
from benchmarks.throughput import WARM_UP, rates, repeat_for, shared_rows
from benchmarks.trainer import touch, verify


def ceiling(host: str, batch_size: int, seconds: float, *, wrapper: Sequence[str] = ()) -> Values:
    """Receive ready-made images at `host`, from a sender that `wrapper` runs."""
    source = sources.Ready()
    slots = [[shared_rows(leaf, batch_size) for leaf in source[0]] for _ in range(2)]
    rotation = itertools.cycle(slots)
    with socket.create_server((host, 0)) as listener:
        listener.settimeout(PATIENCE_SECONDS)
        arguments = [host, str(listener.getsockname()[1]), str(batch_size)]
        command = [*wrapper, sys.executable, "-m", __name__, *arguments]
        with subprocess.Popen(command), listener.accept()[0] as connection:

            def step() -> None:
                slot = next(rotation)
                for leaf in slot:
                    if connection.recv_into(leaf, leaf.nbytes, socket.MSG_WAITALL) != leaf.nbytes:
                        raise ConnectionError("the sender has gone")
                touch(slot)

            repeat_for(seconds * WARM_UP, step)
            steps, elapsed = repeat_for(seconds, step)
    verify(slots[0], source, 0, batch_size)
    return rates(steps / elapsed, batch_size, touch(slots[0]))


def send_until_closed(host: str, port: int, batch_size: int) -> None:
    source = sources.Ready()
    batch = [np.stack(column) for column in zip(*(source[row] for row in range(batch_size)), strict=True)]
    with socket.create_connection((host, port)) as connection, contextlib.suppress(ConnectionError):
        for leaf in itertools.cycle(batch):
            connection.sendall(leaf)


if __name__ == "__main__":
    send_until_closed(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
