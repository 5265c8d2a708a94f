"""The chart's monitoring objects fit the rest of it, and each other."""

import json

import yaml
from scraping import POOL, render


def kinds(*flags):
    return {each["kind"] for each in yaml.safe_load_all(render(*flags)) if each}


def test_all_of_it_is_opt_in(chart):
    ours = {"PodMonitor", "PrometheusRule", "ConfigMap", "ScaledObject"}
    assert ours <= chart.keys()
    assert not ours & kinds("--set", "autoscaling.enabled=true")
    assert "HorizontalPodAutoscaler" not in chart


def test_the_pod_monitor_finds_the_workers_and_names_their_pool(chart):
    pod, monitor = chart["Deployment"]["spec"]["template"], chart["PodMonitor"]["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert endpoint["port"] in [port["name"] for port in pod["spec"]["containers"][0]["ports"]]
    assert {"action": "replace", "targetLabel": "job", "replacement": POOL} in endpoint["relabelings"]
    for kind in "PodMonitor", "PrometheusRule":
        assert chart[kind]["metadata"]["labels"]["release"] == "kube-prometheus-stack"
    assert chart["ConfigMap"]["metadata"]["labels"]["grafana_dashboard"] == "1"


def test_the_autoscaler_scales_the_workers_above_a_warm_floor(chart):
    scaled, deployment = chart["ScaledObject"]["spec"], chart["Deployment"]
    assert scaled["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert (scaled["minReplicaCount"], scaled["maxReplicaCount"]) == (2, 10)
    container = deployment["spec"]["template"]["spec"]["containers"][0]
    assert scaled["triggers"][1]["metadata"]["containerName"] == container["name"]


def test_two_releases_have_a_dashboard_each(chart):
    flags = "--set", "monitoring.dashboard.enabled=true", "--show-only", "templates/dashboard.yaml"
    other = yaml.safe_load(render(*flags, "--set", "monitoring.dashboard.annotations.folder=ml", release="b"))
    assert other["metadata"]["annotations"] == {"folder": "ml"}
    files = {**chart["ConfigMap"]["data"], **other["data"]}
    first, second = map(json.loads, files.values())
    assert first["uid"] != second["uid"] and first["title"] != second["title"]
    assert second["templating"]["list"][1]["current"]["value"] == "ml/b-stoker"
    assert first["panels"][0]["title"] == "Why is my GPU waiting?"
