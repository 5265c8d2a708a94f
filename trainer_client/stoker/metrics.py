"""A trainer's own metrics. Names and labels are public, and only ever grow: see docs/observability.md."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, Self, runtime_checkable

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from stoker_protocol import arguments
from stoker_protocol.printable import label
from stoker_protocol.system import run_name

__all__ = ["Collector", "Server", "serve"]

_PREFIX = "stoker_loader_"
_LIMITS = ("workers", "network", "device", "keys", "unpacking", "trainer")
# By metric: the key of stats(), and the help.
_FROM_STATS = {
    "batches_total": ("batches", "Batches that the trainer has taken."),
    "samples_total": ("samples", "Samples that the trainer has taken."),
    "batch_bytes_total": ("bytes", "Bytes that the trainer has taken."),
    "wait_seconds_total": ("wait_seconds", "Time that next() has waited for batches."),
    "network_wait_seconds_total": ("network_wait_seconds", "The part of the wait with bytes under way."),
    "device_wait_seconds_total": ("device_wait_seconds", "The part of the wait spent on device copies."),
    "key_seconds_total": ("key_seconds", "Time that next() has spent drawing keys."),
    "unpack_seconds_total": ("unpack_seconds", "Time that next() has spent unpickling."),
    "skipped_samples_total": ("skipped", "Samples dropped by on_error."),
    "replaced_samples_total": ("replaced", "Samples replaced by on_error."),
    "repeated_samples_total": ("repeated", "Samples repeated to keep ranks even."),
    "executor_restarts_total": ("restarts", "Executors that died or timed out on this loader's tasks."),
    "cache_hits_total": ("cache_hits", "Samples that were in the cache."),
    "cache_misses_total": ("cache_misses", "Samples that were not in the cache."),
    "share_hits_total": ("share_hits", "Samples that were computed for another loader."),
    "share_misses_total": ("share_misses", "Samples that were computed for this one, under share=True."),
    "epoch": ("epoch", "The epoch being iterated."),
    "ready_batches": ("ready", "Finished batches that the trainer has not taken."),
    "prefetch_batches": ("prefetch", "Batches that may be made ahead."),
    "ring_bytes": ("ring_bytes", "What the ring holds."),
    "ring_limit_bytes": ("memory", "What the ring may hold."),
    "setup_seconds": ("setup_seconds", "From construction to the end of set-up."),
    "first_batch_seconds": ("first_batch_seconds", "From construction to the first batch taken."),
}
# By metric: the keys of a source in stats(), and the help. Several keys are told apart by `kind`.
_OF_SOURCES = {
    "source_items_total": (["items"], "A pipeline's items that this rank has taken."),
    "source_passes_total": (["passes"], "Whole passes through a pipeline's source."),
    "source_records_total": (
        ["records", "filtered", "skipped", "split", "truncated", "dropped"],
        "Records that the order has reached, on all ranks, and the samples that steps have left out or cut.",
    ),
    "source_tokens_total": (
        ["tokens", "padding", "truncated_tokens", "dropped_tokens"],
        "What pack and bucket have kept, added and left out, on all ranks.",
    ),
}


@runtime_checkable
class _HasStats(Protocol):
    """A `stoker.Loader` or a `stoker.torch.DataLoader`."""

    def stats(self) -> dict[str, Any]: ...


class Collector:
    """For a prometheus-client registry. It reads `stats()` at each scrape, and keeps no loader alive."""

    def __init__(self, *loaders: _HasStats) -> None:
        self._loaders: dict[str, weakref.ref[_HasStats]] = {}
        self._highest: dict[tuple[str, str], float] = {}
        for loader in loaders:
            if not isinstance(loader, _HasStats):
                raise TypeError(f"metrics are of a stoker.Loader, not of {arguments.show(loader)}")
            name = first = label(loader.stats()["name"])
            number = 1
            while name in self._loaders:  # as with two loaders of one class of source
                name = f"{first} #{(number := number + 1)}"
            self._loaders[name] = weakref.ref(loader)

    def collect(self) -> Iterator[Metric]:
        loaders = {name: reference() for name, reference in self._loaders.items()}
        all_stats = {name: loader.stats() for name, loader in loaders.items() if loader is not None}
        for metric, (key, text) in _FROM_STATS.items():
            counter = metric.endswith("_total")
            kind = CounterMetricFamily if counter else GaugeMetricFamily
            family = kind(_PREFIX + metric, text, labels=["loader"])
            for name, stats in all_stats.items():
                if (value := stats.get(key)) is not None:
                    family.add_metric([name], self._rising(name, key, value) if counter else value)
            yield family
        limits = GaugeMetricFamily(
            f"{_PREFIX}limit", "1 for what has set the pace of late.", labels=["loader", "limit"]
        )
        for name, stats in all_stats.items():
            for limit in _LIMITS:
                limits.add_metric([name, limit], int(stats.get("limit") == limit))
        yield limits
        info = GaugeMetricFamily(f"{_PREFIX}info", "Always 1.", labels=["loader", "run"])
        for name in all_stats:
            info.add_metric([name, run_name.of_this_process()], 1)
        yield info
        yield from _of_sources({name: stats.get("sources") or {} for name, stats in all_stats.items()})

    def _rising(self, name: str, key: str, value: float) -> float:
        """`wait_seconds` can dip as a wait ends, which Prometheus would take for a restart."""
        self._highest[name, key] = max(value, self._highest.get((name, key), 0))
        return self._highest[name, key]


def _of_sources(by_loader: dict[str, dict[str, Any]]) -> Iterator[Metric]:
    """Sources whose labels are equal once they are cut short add up."""
    sources = [
        ((loader, label(name)), own) for loader, each in by_loader.items() for name, own in each.items()
    ]

    def family(metric: str, text: str, more: list[str], values: Iterable[tuple[Any, float]]) -> Metric:
        sums: defaultdict[tuple[str, ...], float] = defaultdict(float)
        for labels, value in values:
            sums[labels] += value
        made = CounterMetricFamily(_PREFIX + metric, text, labels=["loader", "source", *more])
        for labels, value in sums.items():
            made.add_metric(labels, value)
        return made

    for metric, (keys, text) in _OF_SOURCES.items() if sources else ():
        several = len(keys) > 1
        values = [((*labels, *[key] * several), own[key]) for labels, own in sources for key in keys]
        yield family(metric, text, ["kind"] * several, values)
    steps = [
        ((*labels, label(step)), seconds)
        for labels, own in sources
        for step, seconds in own["step_seconds"].items()
    ]
    if steps:
        yield family(
            "source_step_seconds_total", "Executors' time in each step of a pipeline.", ["step"], steps
        )


class Server:
    """`/metrics` on a daemon thread. Get one from `serve`."""

    def __init__(self, collector: Collector, host: str, port: int) -> None:
        registry = CollectorRegistry()
        registry.register(collector)
        self._server, self._thread = start_http_server(port, host, registry)
        self.port = self._server.server_port

    def close(self) -> None:
        if self._thread.is_alive():
            self._server.shutdown()
            self._thread.join()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def serve(*loaders: _HasStats, port: int, host: str = "127.0.0.1") -> Server:
    """Serves the loaders' metrics until it is closed, or the process ends.

    Args:
        port: 0 picks a free one, which the result has as `port`.
        host: The address to listen on; "0.0.0.0" lets other machines scrape it.
    """
    return Server(
        Collector(*loaders), arguments.text("host", host), arguments.integer("port", port, 0, 65535)
    )
