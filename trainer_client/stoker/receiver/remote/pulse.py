"""Tells a loader's workers how long its trainer has waited, and for what."""

import time
from collections.abc import Mapping

from stoker.bottleneck import SATURATED
from stoker.receiver.messages import Gauge, waited_seconds
from stoker.receiver.remote.pod import Pod
from stoker_protocol import shared_memory, wire


class Pulse:
    """Each second of the trainer's is reported once, in equal shares to the pods that listen."""

    def __init__(self, ring_fd: int) -> None:
        self._gauges = shared_memory.map_file(ring_fd, shared_memory.PAGE).cast("q")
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

    def report(self, feeds: Mapping[Pod, int]) -> None:
        """With no pod to tell, it is kept for the next."""
        if not feeds:
            return
        self._read()
        now = time.monotonic()
        for pod, feed in feeds.items():
            pod.send(wire.Ping(pulse=wire.Pulse(feed, len(feeds), now - self._reported_at, self._waited)))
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
