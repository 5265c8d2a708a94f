"""The dict of `Loader.stats()`. Its keys are public, and only ever grow: see docs/reference.md.

`start` is "fork", "spawn", "inline" or "cluster". `transport` is "ucx" if any worker uses it. `bytes`
includes a little framing. `wait_share` is None before the second batch, leaves out the time between epochs,
and includes the time on keys or unpacking where that is the limit. Hit rates and start-up times are None
until they are known.
"""

from typing import Any

from stoker.reading.feed import Feed
from stoker.reading.options import Options
from stoker.receiver.gauges import TRANSPORTS, Gauge
from stoker.reporting.counters import Counters


def stats_of(
    options: Options, feed: Feed, counters: Counters, epoch: int, connected_at: float
) -> dict[str, Any]:
    gauges = feed.leases.gauges
    ready_at = gauges[Gauge.READY_AT]
    reading, verdict = counters.reading(), counters.verdict()
    return {
        "name": options.name,
        "workers": options.workers,
        "start": feed.connection.start,
        "transport": TRANSPORTS[gauges[Gauge.TRANSPORT]] or options.transport,
        "epoch": epoch,
        "batches": counters.batches,
        "samples": counters.samples,
        "bytes": counters.bytes,
        "skipped": counters.skipped,
        "replaced": counters.replaced,
        "repeated": counters.repeated,
        "wait_seconds": reading.waited,
        "network_wait_seconds": reading.for_network,
        "device_wait_seconds": reading.for_device,
        "key_seconds": counters.key_seconds,
        "unpack_seconds": counters.unpack_seconds,
        "wait_share": verdict.wait_share,
        "limit": verdict.limit,
        "setup_seconds": ready_at / 1e9 - connected_at if ready_at else None,
        "first_batch_seconds": counters.first_batch_seconds,
        "prefetch": feed.window,
        "ready": 0 if feed.closed else feed.ready,
        "memory": options.memory,
        "ring_bytes": 0 if feed.closed else gauges[Gauge.RING_BYTES],
        "restarts": counters.total(Gauge.RESTARTS),
        **counters.reuse(),
    }
