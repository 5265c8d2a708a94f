"""Readings in Prometheus's text format."""

import itertools
from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import CollectorRegistry

from stoker_worker.service.histogram import Histogram
from stoker_worker.service.metrics import Reading

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "stoker_worker_"


class _Collector:
    def __init__(self, readings: list[Reading]) -> None:
        self._readings = readings

    def collect(self) -> Iterator[Metric]:
        return map(_family, self._readings)


def render(readings: list[Reading]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Collector(readings))
    return generate_latest(registry)


def _family(reading: Reading) -> Metric:
    name = _PREFIX + reading.name
    histograms = HistogramMetricFamily(name, reading.help, labels=reading.labels)
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    numbers = kind(name, reading.help, labels=reading.labels)
    for labels, value in reading.series.items():
        if isinstance(value, Histogram):
            bounds = [*map(str, value.bounds), "+Inf"]
            buckets = list(zip(bounds, itertools.accumulate(value.counts), strict=True))
            histograms.add_metric(labels, buckets, value.total)
        else:
            numbers.add_metric(labels, value)
    return histograms if histograms.samples else numbers
