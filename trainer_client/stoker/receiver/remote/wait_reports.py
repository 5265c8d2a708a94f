"""Tells a loader's workers how long its trainer has waited, and for what."""

import time
from collections.abc import Mapping

from stoker.receiver.gauges import SATURATED, Gauge, waited_seconds
from stoker.receiver.remote.remote_worker import RemoteWorker
from stoker_protocol.messages import wire
from stoker_protocol.ring import memfd


class WaitReporter:
    """Each second of the trainer's is reported once, in equal shares to the workers that listen."""

    def __init__(self, ring_fd: int) -> None:
        self._gauges = memfd.map_file(ring_fd, memfd.PAGE).cast("q")
        self._gauged = [0.0, 0.0, 0.0]
        self._serving = False
        self._waited = dict.fromkeys(wire.CAUSES, 0.0)
        self._reported_at = time.monotonic()

    @property
    def due(self) -> bool:
        return time.monotonic() - self._reported_at >= wire.PULSE_SECONDS

    def set_serving(self, serving: bool) -> None:
        """Whether any executor has the job ready."""
        if serving != self._serving:
            self._read()
            self._serving = serving

    def report(self, feeds: Mapping[RemoteWorker, int]) -> None:
        """With no worker to tell, it is kept for the next."""
        if not feeds:
            return
        self._read()
        now = time.monotonic()
        for worker, feed in feeds.items():
            worker.send(wire.Ping(pulse=wire.Pulse(feed, len(feeds), now - self._reported_at, self._waited)))
        self._waited, self._reported_at = dict.fromkeys(wire.CAUSES, 0.0), now

    def _read(self) -> None:
        gauges, before = self._gauges, self._gauged
        now = (
            waited_seconds(gauges),
            gauges[Gauge.WAITED_FOR_NETWORK] / 1e9,
            gauges[Gauge.WAITED_FOR_DEVICE] / 1e9,
        )
        self._gauged = list(map(max, now, before))  # the first can dip as a wait ends
        waited, network, device = (b - a for a, b in zip(before, self._gauged, strict=True))
        device = min(device, waited)
        rest = waited - device
        self._waited["device"] += device
        self._waited[
            "setup" if not self._serving else "network" if network > SATURATED * rest else "workers"
        ] += rest
