"""Bare ZeroMQ and bare UCXX over loopback, from a batch that is already collated into shared memory.

Each has the frames and the settings that Stoker gives it. Run as a module, this is the sender.
"""

import contextlib
import itertools
import os
import select
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import zmq

from benchmarks import sources
from benchmarks.pool import LOOPBACK, PATIENCE_SECONDS
from benchmarks.runner import Values
from benchmarks.throughput import WARM_UP, rates, repeat_for, shared_rows
from benchmarks.trainer import touch, verify
from stoker_protocol.messages import wire
from stoker_protocol.net import zmq_sockets
from stoker_protocol.net.ucx import library

# Left alone, UCX would listen on every interface, and take shared memory.
UCX_OVER_LOOPBACK = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}

Batch = list[np.ndarray]


def frames_of(batch: Batch, size: int) -> Iterator[memoryview]:
    for leaf in batch:
        view = memoryview(leaf).cast("B")
        yield from (view[start : start + size] for start in range(0, len(view), size))


class Zmq:
    def __init__(self) -> None:
        self._socket = zmq_sockets.new_context().socket(zmq.PAIR)
        self._socket.hwm = wire.DATA_WINDOW // wire.DATA_FRAME
        self._socket.linger = 0
        self._socket.rcvtimeo = self._socket.sndtimeo = PATIENCE_SECONDS * 1000

    def address(self) -> str:
        return f"tcp://{LOOPBACK}:{self._socket.bind_to_random_port(f'tcp://{LOOPBACK}')}"

    def connect(self, address: str) -> None:
        self._socket.connect(address)

    def send(self, batch: Batch) -> None:
        for frame in frames_of(batch, wire.DATA_FRAME):
            self._socket.send(frame, copy=False)

    def receive(self, batch: Batch) -> None:
        for frame in frames_of(batch, wire.DATA_FRAME):
            frame[:] = self._socket.recv(copy=False).buffer


class Ucx:
    def __init__(self) -> None:
        os.environ.update(UCX_OVER_LOOPBACK)
        self._ucxx = ucxx = library.load()
        self._worker = ucxx.UCXWorker(ucxx.UCXContext({}, (ucxx.Feature.TAG, ucxx.Feature.WAKEUP)))
        self._worker.init_blocking_progress_mode()
        self._requests: deque[Any] = deque()

    def address(self) -> str:
        return bytes(self._worker.address).hex()

    def connect(self, address: str) -> None:
        peer = self._ucxx.UCXAddress.create_from_buffer(bytes.fromhex(address))
        self._endpoint = self._worker.create_endpoint_from_worker_address(peer, True)

    def send(self, batch: Batch) -> None:
        self._move(self._endpoint.tag_send, batch)

    def receive(self, batch: Batch) -> None:
        self._move(self._worker.tag_recv, batch)
        self._wait(leave=0)

    def _move(self, operation: Callable[..., Any], batch: Batch) -> None:
        for frame in frames_of(batch, wire.UCX_FRAME):
            self._wait(leave=wire.DATA_WINDOW // wire.UCX_FRAME - 1)
            self._requests.append(operation(library.array(frame), self._ucxx.UCXXTag(0)))

    def _wait(self, leave: int) -> None:
        while len(self._requests) > leave:
            self._worker.progress()
            if self._requests[0].completed:
                self._requests.popleft().check_error()
            elif self._worker.arm():
                self._sleep()

    def _sleep(self) -> None:
        if not select.select([self._worker.epoll_file_descriptor], [], [], PATIENCE_SECONDS)[0]:
            raise TimeoutError(f"UCX has moved nothing for {PATIENCE_SECONDS} s")


TRANSPORTS: dict[str, type[Zmq | Ucx]] = {"zmq": Zmq, "ucx": Ucx}


def ceiling(transport: str, batch_size: int, seconds: float) -> Values:
    """The rates, and the receiver's CPU seconds for each GB."""
    source, end = sources.Ready(), TRANSPORTS[transport]()
    slots = [[shared_rows(leaf, batch_size) for leaf in source[0]] for _ in range(2)]
    rotation, touching = itertools.cycle(slots), 0.0

    def step() -> None:
        nonlocal touching
        end.receive(slot := next(rotation))
        started = time.thread_time()
        touch(slot)
        touching += time.thread_time() - started

    command = [sys.executable, "-m", __name__, transport, end.address(), str(batch_size)]
    with subprocess.Popen(command) as sender, contextlib.ExitStack() as stack:
        stack.callback(sender.kill)
        step()
        repeat_for(seconds * WARM_UP, step)
        touching, before = 0.0, time.process_time()
        steps, elapsed = repeat_for(seconds, step)
        cpu = time.process_time() - before - touching
    verify(slots[0], source, 0, batch_size)
    size = touch(slots[0])
    return rates(steps / elapsed, batch_size, size) | {"CPU s/GB": cpu / (steps * size / 1e9)}


def send_for_ever(transport: str, address: str, batch_size: int) -> None:
    source, end = sources.Ready(), TRANSPORTS[transport]()
    batch = [shared_rows(leaf, batch_size) for leaf in source[0]]
    for row in range(batch_size):
        batch[0][row], batch[1][row] = source[row]
    end.connect(address)
    while True:
        end.send(batch)


if __name__ == "__main__":
    send_for_ever(sys.argv[1], sys.argv[2], int(sys.argv[3]))
