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
from stoker.receiver.messages import Cursor
from stoker.reporting.counters import Counters
from stoker_protocol.steps.description import LONE, plan_of

_COUNTS = (
    "items",
    "records",
    "filtered",
    "skipped",
    "tokens",
    "padding",
    "split",
    "truncated",
    "truncated_tokens",
    "dropped",
    "dropped_tokens",
)


def stats_of(
    options: Options, feed: Feed, counters: Counters, epoch: int, cursor: Cursor, connected_at: float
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
        "sources": _sources(options, counters, cursor),
    }


def _sources(options: Options, counters: Counters, cursor: Cursor) -> dict[str, dict[str, Any]]:
    """Steps go by labels that begin with their numbers."""
    plan, tallies = plan_of(options.given_source), dict(counters.tallies or {})
    laps = {place.name: place.lap for place in cursor.sources}
    found = {}
    for name in sorted(tallies.keys() | {source.name for source in (plan.sources if plan else ())}):
        own = dict(tallies.get(name, {}))
        steps = sorted(
            (label for label in own if label[0].isdigit()), key=lambda label: int(label.partition(" ")[0])
        )
        found[name] = {count: own.get(count, 0) for count in _COUNTS} | {
            "passes": laps.get(name, cursor.lap if name == LONE and not (plan and plan.schedule) else 0),
            "step_seconds": {label: own[label] for label in steps},
        }
    return found
