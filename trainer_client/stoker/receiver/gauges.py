"""Counters in the first page of a loader's ring, which the trainer and the receiver both read."""

import contextlib
import enum
import time
from collections.abc import Iterator

# Bytes are under way for part of any wait on a cluster. Only a link that is hardly ever idle is the limit.
SATURATED = 0.75


class Gauge(enum.IntEnum):
    """The index of each 64-bit word. The receiver writes the first ones."""

    WINDOW = 0
    RUN = 1
    DELIVERED = 2  # in that run
    RING_BYTES = 3
    RESTARTS = 4
    READY_AT = 5  # time.monotonic_ns
    WAITED_FOR_NETWORK = (
        6  # the part of WAITED in which results were under way, or a round trip kept executors idle
    )
    # The trainer writes these:
    WAITED = 7  # nanoseconds that next() has waited for batches, without the wait that is going on
    WAITING_SINCE = 8  # time.monotonic_ns, or 0
    WAITED_FOR_DEVICE = 9  # the part of WAITED in which too many copies were running
    LATE_COPIES = 10  # see bottleneck.Reading
    # The receiver again:
    TRANSPORT = 11  # an index into TRANSPORTS
    SLOWED_SAMPLES = 12  # made by the Python loops, and so cheap that those were much of their cost


# Between machines: none yet, only ZeroMQ, or UCX from at least one worker.
TRANSPORTS = (None, "zmq", "ucx")


def waited_seconds(gauges: memoryview) -> float:
    """With the wait that is going on. Read as a wait ends, it may leave that one out."""
    waited, since = gauges[Gauge.WAITED], gauges[Gauge.WAITING_SINCE]
    return (waited + (time.monotonic_ns() - since if since else 0)) / 1e9


@contextlib.contextmanager
def waiting(gauges: memoryview, *parts: Gauge) -> Iterator[None]:
    """The trainer's side of `waited_seconds`."""
    started = gauges[Gauge.WAITING_SINCE] = time.monotonic_ns()
    try:
        yield
    finally:
        gauges[Gauge.WAITING_SINCE], waited = 0, time.monotonic_ns() - started
        for gauge in Gauge.WAITED, *parts:
            gauges[gauge] += waited
