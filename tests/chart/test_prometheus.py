"""A real Prometheus scrapes two real workers under load, and is asked what the chart would ask it."""

import json
import math
import re
import time

import pytest
from coordination import wait_until
from scraping import POOL, Prometheus, Trainer
from sources import Noting

import stoker

pytestmark = pytest.mark.long

WINDOW = "2s"  # in place of the minutes over which the chart takes its rates


class Slow(Noting):
    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index)


def filled(query):
    """As Grafana would."""
    return query.replace("$job", POOL).replace("$loader", ".*").replace("$__rate_interval", WINDOW)


def test_prometheus_answers_the_dashboard_and_the_autoscaler(
    chart, serve, connect, load, closing, journal, tmp_path
):
    (dashboard,) = map(json.loads, chart["ConfigMap"]["data"].values())
    panels = {
        each["title"]: [filled(t["expr"]) for t in each.get("targets", [])] for each in dashboard["panels"]
    }
    trigger = chart["ScaledObject"]["spec"]["triggers"][0]["metadata"]
    replicas = f"({trigger['query'].replace('[2m]', f'[{WINDOW}]')}) / {trigger['threshold']}"
    workers = [serve("--metrics-port", 0) for _ in range(2)]
    prometheus = closing(Prometheus(tmp_path, workers, chart["PrometheusRule"]["spec"]))

    # Four executors make 200 samples a second at most, and the trainer could take 800.
    cluster, source = connect(*workers), Slow(10**6, journal)
    cluster.warm(source)
    opened = time.monotonic()
    loader = load(source, 8, cluster=cluster, name="train", prefetch=4, sampler=range(10**6))
    trainer = closing(Trainer(loader, step=0.01))
    ((cause, _),) = prometheus.wait(f"{panels['Main cause'][0]} > 0.5")
    assert cause == {"loader": "train", "cause": "workers"}
    prometheus.wait(f"{replicas} > 5", "the autoscaler to ask for more than twice the replicas")
    cluster.warm(range(3))  # a set-up that Prometheus is in time to see
    for title, queries in panels.items():
        for query in queries:
            assert all(math.isfinite(value) for _, value in prometheus.wait(query)), title
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
        expected = {"job": POOL, "loader": "train"}[label]
        assert expected in prometheus.api(f"label/{label}/values", **{"match[]": series})

    # Now the trainer takes 40 a second.
    trainer.step = 0.2
    prometheus.wait(f"{replicas} < 1", "the autoscaler to ask for one replica")
    prometheus.wait(f"absent({panels['Main cause'][0]})")

    trainer.close()
    stats = loader.stats()
    wait_until(lambda: loader.stats()["ready"] == 4, "prefetch to end")
    assert len(set(journal.values("sample"))) == sum(trainer.taken) + 4 * 8
    # The callback has run more often than that only if a task was late, and went to both workers.
    agree = "sum(stoker_worker_samples_total) == {}"
    wait_until(lambda: prometheus.query(agree.format(journal.count("sample"))), "the counters to agree")
    prometheus.wait("count(stoker_worker_samples_total > 0) == 2")

    # Both workers were told of all the waiting, and together export it once.
    total = "sum(stoker_worker_trainer_wait_seconds_total)"
    ((_, waited),) = prometheus.wait(f"{total} > {stats['wait_seconds'] - 0.001}")
    assert waited == pytest.approx(stats["wait_seconds"], abs=0.001)
    ((_, seconds),) = prometheus.wait(f"sum(stoker_worker_trainer_seconds_total) > {waited}")
    assert seconds < time.monotonic() - opened

    prometheus.wait(f"{replicas} == 0")
    assert stoker.profile(range(3), cluster=connect(workers[0])).error is None  # which one rule looks for
    (group,) = prometheus.api("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    for rule in group["rules"]:
        for selector in re.findall(r"stoker_\w+\{[^}]*\}", rule["query"]):
            prometheus.wait(selector)
