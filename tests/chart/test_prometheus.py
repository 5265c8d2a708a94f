"""A real Prometheus scrapes two real workers under load, and is asked what the chart would ask it."""

import re
import time

import pytest
from coordination import wait_until
from scraping import DOWN, FIRST_ROW, POOL, Dashboard, Prometheus, Trainer
from sources import Indexed, Noting

pytestmark = pytest.mark.long

WINDOW = "2s"  # in place of the minutes over which the chart takes its rates
TIMES = {"__rate_interval": WINDOW, "__range": "1h"}


class Slow(Noting):
    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index)


def wait_for_panels(dashboard, prometheus, condition, titles=None):
    """What they show once that meets `condition`."""

    def met():
        time.sleep(0.2)
        panels = dashboard.show(prometheus.query, titles, **TIMES)
        print(panels)
        return condition(panels) and panels

    return wait_until(met, "the panels to be as expected")


def test_prometheus_answers_the_dashboard_and_the_autoscaler(
    chart, serve, connect, load, closing, journal, tmp_path, monkeypatch
):
    dashboard = Dashboard(chart)
    trigger = chart["ScaledObject"]["spec"]["triggers"][0]["metadata"]
    replicas = f"({trigger['query'].replace('[2m]', f'[{WINDOW}]')}) / {trigger['threshold']}"
    workers = [serve("--metrics-port", 0) for _ in range(2)]
    prometheus = closing(Prometheus(tmp_path, workers, chart["PrometheusRule"]["spec"]))

    # Four executors make 200 samples a second at most, and the trainer could take 800.
    cluster, source = connect(*workers), Slow(10**6, journal)
    cluster.warm(source)
    opened = time.monotonic()
    monkeypatch.setenv("STOKER_RUN", "first")
    loader = load(source, 8, cluster=cluster, name="train", prefetch=4, sampler=range(10**6))
    trainer = closing(Trainer(loader, step=0.01))

    def starved(panels):
        more = panels["More executors to end the wait"].get("train first")
        waiting = panels["Main cause"].get("train first: workers", 0)
        return waiting > 0.5 and isinstance(more, float) and more > 4

    wait_for_panels(dashboard, prometheus, starved, FIRST_ROW)
    prometheus.wait(f"{replicas} > 5", "the autoscaler to ask for more than twice the replicas")
    cluster.warm(range(3))  # a set-up that Prometheus is in time to see
    fed = [
        "Executors",
        "Busy executors, by worker",
        "Samples a second",
        "Time for a sample",
        "Bytes a second",
    ]
    fed += ["Waiting, by cause", "Backlog", "Warm and cold starts", "Set-up time"]
    wait_for_panels(dashboard, prometheus, lambda panels: all(panels[title] for title in fed))
    for query in dashboard.queries(**TIMES):
        for selector in set(re.findall(r"\w+\{[^}]*\}", query)):
            prometheus.wait(selector)
    for variable in dashboard.json["templating"]["list"][2:]:
        query = dashboard.filled(variable["query"])
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
        expected = {"loader": "train", "run": "first"}[label]
        assert expected in prometheus.api(f"label/{label}/values", **{"match[]": series})

    # Now the trainer takes 40 a second.
    trainer.step = 0.2
    prometheus.wait(f"{replicas} < 1", "the autoscaler to ask for one replica")
    fed = {"Main cause": {"train first": "Not the data"}}
    wait_for_panels(dashboard, prometheus, lambda panels: panels == fed, fed)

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
    (group,) = prometheus.api("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    for rule in group["rules"]:
        for selector in re.findall(r"\w+\{[^}]*\}", rule["query"]):
            if "stoker profile" not in selector:  # which only release 0.1 exports
                prometheus.wait(selector)


def test_each_panel_and_the_alerts_follow_an_outage(
    chart, serve, connect, load, closing, tmp_path, monkeypatch
):
    dashboard, workers = Dashboard(chart), [serve("--metrics-port", 0) for _ in range(2)]
    prometheus = closing(Prometheus(tmp_path, workers, chart["PrometheusRule"]["spec"]))
    cluster, source, trainers = connect(*workers, outage_timeout=60), Indexed(10**6, delay=0.05), []
    began = time.time()
    for run, step in ("hungry", 0.0), ("fed", 1.0):
        monkeypatch.setenv("STOKER_RUN", run)
        trainers.append(closing(Trainer(load(source, 2, cluster=cluster, name="train", prefetch=4), step)))

    def wait_for(condition, titles=FIRST_ROW):
        return wait_for_panels(dashboard, prometheus, condition, titles)

    def apart(panels):
        waiting = panels["Time spent waiting"]
        return waiting.get("train hungry", 0) > 0.5 and waiting.get("train fed", 1) < 0.05

    def check_down(also):
        said = {POOL: DOWN}
        wait_for(lambda panels: list(panels.values()) == [said | also, said, said, said])
        panels = dashboard.show(prometheus.query, **TIMES)
        assert all(panels[title]["workers down"] == 1 for title in panels.keys() - FIRST_ROW)
        prometheus.wait('ALERTS{alertname="StokerNoReadyWorkers"}')

    panels = wait_for(lambda panels: apart(panels) and "workers down" not in str(panels), titles=None)
    assert not panels["Worker restarts"]
    workers[1].kill()
    wait_for(lambda panels: panels["Workers"] == {"ready": 1, "not answering": 1})
    prometheus.wait('ALERTS{alertname="StokerWorkerUnreachable"}')
    workers[0].kill()
    check_down({"not answering": 2})

    # One comes back at the same address, as a restarted container does.
    port = workers[0].listening["metrics_port"]
    back = serve("--metrics-port", port, listen=workers[0].address)
    wait_for(apart)
    wait_for(lambda panels: panels["Worker restarts"] == {f"127.0.0.1:{port}": 1}, ["Worker restarts"])
    ((alert, _),) = prometheus.wait('ALERTS{alertname="StokerWorkerRestarted", alertstate="firing"}')
    assert alert["instance"] == f"127.0.0.1:{port}"

    for trainer in trainers:  # while they can still get the batch that they wait for
        trainer.close()
    prometheus.discover([])
    back.kill()
    check_down({})

    def highest(query):
        """Over the whole test, as a graph asks."""
        found = prometheus.api("query_range", query=query, start=began, end=time.time(), step=0.5)["result"]
        return [(each["metric"], max(float(value) for _, value in each["values"])) for each in found]

    graphs = dashboard.show(highest, dashboard.panels.keys() - FIRST_ROW, **TIMES)
    assert graphs["Samples a second"].keys() == {"train hungry", "train fed", "workers down"}
    assert graphs["Errors"] == {"workers down": 1}
    pools = dashboard.json["templating"]["list"][1]
    ((labels, _),) = prometheus.query(re.fullmatch(r"query_result\((.*)\)", pools["query"])[1])
    assert re.search(pools["regex"].strip("/"), f'{{job="{labels["job"]}"}} 1 0')[1] == POOL
