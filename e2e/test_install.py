"""From `helm install` to `helm uninstall`."""

import secrets

import pytest
from kube import CHART, ROOT, Namespace, Release, eventually, run

INSIDE = """
import getpass, os, pathlib
for folder in (pathlib.Path.home(), pathlib.Path("/tmp")):
    (folder / "scratch").write_text(getpass.getuser())
print(os.getuid(), pathlib.Path("/proc/1/comm").read_text(), os.statvfs("/").f_flag & os.ST_RDONLY)
"""


def test_the_worker_image_serves_with_ones_own_secret_and_leaves_nothing(elsewhere, worker_image):
    elsewhere.kubectl("create", "secret", "generic", "ours", f"--from-literal=key={secrets.token_hex(16)}")
    eventually(lambda: elsewhere.get("configmaps"), "the namespace's own objects")
    before = elsewhere.everything()
    release = Release(
        elsewhere,
        "plain-stoker",
        worker_image,
        existingSecret="ours",
        existingSecretKey="key",
        ports={"control": 8000, "data": 8001, "metrics": 8002},
        resources={"requests": {"cpu": "1001m", "memory": "256Mi"}},
        minReadySeconds=0,
    )
    (pod,) = release.apply()
    assert elsewhere.kubectl("exec", pod, "--", "python3", "-c", INSIDE).split() == [
        "10001",
        "dumb-init",
        "1",
    ]
    assert release.events(pod, "listening")[0]["executors"] == 2

    elsewhere.helm("test", release.name)
    assert [event["job"] for event in release.events(pod, "job_ready")] == ["Pattern"]

    elsewhere.helm("uninstall", release.name)
    eventually(lambda: elsewhere.everything() == before, "all of the release's objects to go")


def test_uninstalling_takes_the_generated_token_too(elsewhere, team_image):
    eventually(lambda: elsewhere.get("configmaps"), "the namespace's own objects")
    before = elsewhere.everything()
    Release(elsewhere, "stoker", team_image, autoscaling={"enabled": True}).apply(wait=False)
    assert {"secret/stoker", "horizontalpodautoscaler.autoscaling/stoker"} <= elsewhere.everything()
    eventually(lambda: len(elsewhere.get("pods")) == 2, "the autoscaler to reach its floor")
    with pytest.raises(AssertionError, match="resource-policy=keep"):
        Release(elsewhere, "stoker", team_image, existingSecret="stoker").apply(wait=False)
    elsewhere.helm("uninstall", "stoker")
    eventually(lambda: elsewhere.everything() == before, "all of the release's objects to go")


def test_the_api_server_accepts_the_optional_values(elsewhere):
    for values in (ROOT / "tests/chart/everything.yaml", ROOT / "examples/kubernetes/values.yaml"):
        manifests = elsewhere.helm("template", "stoker", CHART, "--skip-tests", "--values", values)
        # A Deployment that breaks the Pod Security level only draws a warning.
        flags = "--dry-run=server", "--validate=strict", "--warnings-as-errors"
        assert "horizontalpodautoscaler" in elsewhere.kubectl("apply", *flags, "-f-", stdin=manifests)


def test_the_api_server_accepts_workers_on_the_hosts_network(closing):
    namespace = closing(Namespace("privileged"))
    values = (
        "--values",
        ROOT / "tests/chart/everything.yaml",
        "--set=hostNetwork=true,autoscaling.enabled=false",
    )
    for per_node, kind in ("false", "deployment.apps/"), ("true", "daemonset.apps/"):
        manifests = namespace.helm(
            "template", "stoker", CHART, *values, f"--set=perNode.enabled={per_node}", "--skip-tests"
        )
        assert kind in namespace.kubectl(
            "apply", "--dry-run=server", "--validate=strict", "-f-", stdin=manifests
        )


def test_the_example_job_trains(pool, team_image):
    pool.apply()
    namespace = pool.namespace
    manifests = (
        run("kubectl", "kustomize", ROOT / "examples/kubernetes")
        .replace("namespace: ml", f"namespace: {namespace.name}")
        .replace("k8s://ml/stoker", pool.address)
        .replace("training:stoker", team_image)
    )
    namespace.kubectl("apply", "-f-", stdin=manifests)
    eventually(lambda: namespace.get("job", "train")["status"].get("conditions"), "the Job to end")
    assert "weights: 0 1 2 3 4 5 6 7" in namespace.kubectl("logs", "job/train")
    (pod,) = pool.pods()
    assert "Points" in [event["job"] for event in pool.events(pod, "job_ready")]
