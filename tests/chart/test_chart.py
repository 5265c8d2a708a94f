"""What the chart renders and refuses. e2e/ installs it."""

import argparse
import functools
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

import stoker
from stoker.cli import worker
from stoker_protocol.net import addresses

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/stoker"
EVERYTHING = yaml.safe_load(Path(__file__).with_name("everything.yaml").read_text())
NO_GPUS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
DISPOSABLE = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"


def run(program, *arguments, stdin=""):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    return subprocess.run([program, *arguments], input=stdin, capture_output=True, text=True)


@functools.cache
def template(values, release="stoker"):
    return run("helm", "template", release, CHART, "--namespace=ml", "--values=-", stdin=values)


def render(release="stoker", **values):
    return objects_in(template(json.dumps(values), release))


def objects_in(result):
    """By their kind. Those for dev boxes are DevBoxRole and DevBoxRoleBinding."""
    assert result.returncode == 0, result.stderr
    found = filter(None, yaml.load_all(result.stdout, yaml.SafeLoader))
    return {"DevBox" * each["metadata"]["name"].endswith("-dev-box") + each["kind"]: each for each in found}


def pod_of(objects):
    spec = (objects.get("Deployment") or objects["DaemonSet"])["spec"]["template"]["spec"]
    return spec, spec["containers"][0]


def flags_of(objects):
    parser = argparse.ArgumentParser()
    worker.add_arguments(parser)
    return parser.parse_args(pod_of(objects)[1]["args"][1:])


@pytest.mark.parametrize(
    "values",
    [
        "charts/stoker/values.yaml",
        "charts/stoker/values-kube-prometheus-stack.yaml",
        "charts/stoker/values-trial.yaml",
        "examples/kubernetes/values.yaml",
        "tests/chart/everything.yaml",
    ],
)
def test_helm_lint_is_content(values):
    result = run("helm", "lint", "--strict", CHART, "--values", ROOT / values)
    assert result.returncode == 0, result.stdout + result.stderr


def test_hadolint_is_content():
    result = run("hadolint", ROOT / "docker/Dockerfile", ROOT / "docker/training.Dockerfile")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_chart_is_of_this_release():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == stoker.__version__
    for dockerfile in ("docker/Dockerfile", "docker/rdma/Dockerfile"):
        assert f"stoker:{stoker.__version__}" in (ROOT / dockerfile).read_text()


def test_selectors_take_the_workers_and_not_the_test_pod():
    objects = render(**EVERYTHING)
    workers = objects["Deployment"]["spec"]["template"]["metadata"]["labels"]
    for selector in (
        objects["Service"]["spec"]["selector"],
        objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
        objects["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"],
        pod_of(objects)[0]["topologySpreadConstraints"][0]["labelSelector"]["matchLabels"],
    ):
        assert selector.items() <= workers.items()
        assert not selector.items() <= objects["Pod"]["metadata"]["labels"].items()


def test_no_token_comes_in_through_env_from():
    _, container = pod_of(render(envFrom=[{"secretRef": {"name": "team"}}]))
    assert {"name": "STOKER_TOKEN", "value": ""} in container["env"]


def test_the_test_pod_starts_as_the_workers_do():
    env = [{"name": "HOME", "value": "/home/ml"}, {"name": "PYTHONPATH", "value": "/src"}]
    pod = render(env=env, podAnnotations={"inject": "false"}, image={"repository": "registry:5000/a"})["Pod"]
    assert pod["spec"]["containers"][0]["env"][1:] == [NO_GPUS, *env]
    assert pod["metadata"]["annotations"].keys() == {"inject", "helm.sh/hook", "helm.sh/hook-delete-policy"}


def test_values_reach_the_pod_as_they_were_written():
    objects = render(**EVERYTHING)
    pod, container = pod_of(objects)
    placement = "nodeSelector", "affinity", "tolerations", "priorityClassName"
    for name in ("imagePullSecrets", "runtimeClassName", "schedulerName", *placement):
        assert pod[name] == objects["Pod"]["spec"][name] == EVERYTHING[name]
    assert pod["initContainers"] == EVERYTHING["initContainers"]
    assert pod["containers"][1:] == EVERYTHING["extraContainers"]
    assert pod["securityContext"]["supplementalGroups"] == [1000680000]
    for name in ("envFrom", "workingDir"):
        assert container[name] == EVERYTHING[name]
    for place, name in ((container, "env"), (container, "volumeMounts"), (pod, "volumes")):
        assert place[name][-2:] == EVERYTHING[name]
    assert container["image"] == f"training@{EVERYTHING['image']['digest']}"
    assert container["readinessProbe"]["periodSeconds"] == 7
    metadata = objects["Deployment"]["spec"]["template"]["metadata"]
    assert metadata["labels"]["team"] == "007"
    assert metadata["annotations"] == EVERYTHING["podAnnotations"] | {DISPOSABLE: "fast,stoker-home"}
    assert {each["metadata"]["labels"]["cost-center"] for each in objects.values()} == {"1e3"}
    account = objects["ServiceAccount"]["metadata"]
    assert pod["serviceAccountName"] == account["name"] == "reader"
    assert account["annotations"] == EVERYTHING["serviceAccount"]["annotations"]

    flags = flags_of(objects)
    assert (flags.preload, flags.idle_seconds, flags.drain_seconds) == (EVERYTHING["preload"], 86400000, 115)
    places = [addresses.parse("", text, listening=True).endpoints[0] for text in flags.listen]
    assert places == [("::", 7070), ("/tmp/a: b #c", None)]


def test_ones_own_home_and_tmp_replace_the_charts():
    _, container = pod_of(render(**EVERYTHING))
    assert [each["name"] for each in container["env"]].count("HOME") == 1
    assert [
        each["name"] for each in container["volumeMounts"] if Path(each["mountPath"]) == Path("/tmp")
    ] == ["fast"]


@pytest.mark.parametrize(
    ("values", "executors", "memory"),
    [
        ({}, 2, (4 << 30) * 4 // 5),
        ({"resources": {"requests": {"cpu": "2500m"}, "limits": {"memory": "5G"}}}, 3, 4 * 10**9),
        ({"resources": {"limits": {"cpu": 16, "memory": 5 << 40}}}, 16, 4 << 40),
        ({"resources": {"requests": {"cpu": 0.5, "memory": "1.25Gi"}, "limits": None}}, 1, 1 << 30),
        ({"worker": {"executors": 32, "memoryPercent": 50}}, 32, 2 << 30),
        ({"resources": None}, None, None),
    ],
)
def test_resources_size_the_pool(values, executors, memory):
    flags = flags_of(render(**values))
    assert (flags.executors, flags.memory) == (executors, memory)


def keda(**values):
    return {"enabled": True, "keda": {"enabled": True, "prometheusAddress": "http://p", **values}}


def test_the_autoscaler_owns_the_replicas():
    assert render()["Deployment"]["spec"]["replicas"] == 2
    assert "HorizontalPodAutoscaler" not in render()
    objects = render(**EVERYTHING)
    spec = objects["HorizontalPodAutoscaler"]["spec"]
    assert (spec["minReplicas"], spec["maxReplicas"], spec["scaleTargetRef"]["name"]) == (3, 9, "stoker")
    assert "replicas" not in objects["Deployment"]["spec"]
    objects = render(autoscaling=keda())
    assert "HorizontalPodAutoscaler" not in objects
    assert "replicas" not in objects["Deployment"]["spec"]


def test_a_pod_identity_comes_without_a_mode():
    def trigger(objects):
        return objects["ScaledObject"]["spec"]["triggers"][0]

    objects = render(autoscaling=keda(podIdentity={"provider": "aws"}, extraMetadata={"awsRegion": "1"}))
    identity = objects["TriggerAuthentication"]
    assert identity["spec"] == {"podIdentity": {"provider": "aws"}}
    assert trigger(objects)["authenticationRef"] == {"name": identity["metadata"]["name"]}
    assert trigger(objects)["metadata"]["awsRegion"] == "1"
    own = trigger(render(autoscaling=keda(authenticationRef={"name": "ours"}, authModes="")))
    assert own["authenticationRef"] == {"name": "ours"}
    assert "authModes" not in trigger(objects)["metadata"] | own["metadata"]


def test_who_is_let_in():
    trainers, scrapers = render(**EVERYTHING)["NetworkPolicy"]["spec"]["ingress"]
    namespaces, *others = trainers["from"]
    assert namespaces["namespaceSelector"]["matchExpressions"][0]["values"] == ["ml", "vision", "2024"]
    assert (trainers["ports"], others) == (
        [{"port": 7070}, {"port": 7071}, *EVERYTHING["networkPolicy"]["extraPorts"]],
        EVERYTHING["networkPolicy"]["extraFrom"],
    )
    assert scrapers == {"ports": [{"port": 7072}], "from": EVERYTHING["networkPolicy"]["metricsFrom"]}
    assert render(**EVERYTHING)["RoleBinding"]["subjects"] == EVERYTHING["rbac"]["subjects"]

    objects = render(allowedNamespaces=["vision"], networkPolicy={"metricsFrom": []})
    assert len(objects["NetworkPolicy"]["spec"]["ingress"]) == 1
    groups = [subject["name"] for subject in objects["RoleBinding"]["subjects"]]
    assert groups == ["system:serviceaccounts:ml", "system:serviceaccounts:vision"]


def test_dev_boxes_get_the_way_in_and_one_secret():
    assert "DevBoxRole" not in render()
    objects = render(**EVERYTHING)
    role, binding = objects["DevBoxRole"], objects["DevBoxRoleBinding"]
    assert binding["roleRef"]["name"] == role["metadata"]["name"]
    assert binding["subjects"] == EVERYTHING["rbac"]["devBoxSubjects"]
    assert [(*rule["resources"], rule.get("resourceNames"), rule["verbs"]) for rule in role["rules"]] == [
        ("endpointslices", None, ["list", "watch"]),
        ("services", ["stoker"], ["get"]),
        ("secrets", ["123"], ["get"]),
        ("pods/portforward", None, ["get", "create"]),
    ]


def test_the_service_names_the_token_and_takes_its_settings():
    def token(secret, key):
        return {"stoker.dev/token-secret": secret, "stoker.dev/token-key": key}

    assert render()["Service"]["metadata"]["annotations"] == token("stoker", "token")
    service, given = render(**EVERYTHING)["Service"], EVERYTHING["service"]
    assert service["metadata"]["annotations"] == token("123", "true") | given["annotations"]
    assert service["metadata"]["labels"]["tier"] == "1"
    spec = service["spec"]
    assert (spec["clusterIP"], spec["ipFamilyPolicy"], spec["ipFamilies"]) == (
        "None",
        "PreferDualStack",
        ["IPv4"],
    )
    assert spec["ports"][3:] == given["extraPorts"]


def test_workers_get_no_gpu_unless_they_ask_for_one():
    def settings(**values):
        return [
            each["value"] for each in pod_of(render(**values))[1]["env"] if each["name"] == NO_GPUS["name"]
        ]

    assert settings() == ["void"]
    assert settings(env=[NO_GPUS | {"value": "0"}]) == ["0"]
    assert settings(resources={"limits": {"nvidia.com/gpu": 1}}) == []


def test_the_trial_leaves_room_on_two_cores_and_keeps_shipped_files_below_the_limit():
    objects = render(**yaml.safe_load((CHART / "values-trial.yaml").read_text()))
    pod, container = pod_of(objects)
    pods = objects["Deployment"]["spec"]["replicas"] + 1  # in an upgrade
    assert pods * int(container["resources"]["requests"]["cpu"].removesuffix("m")) <= 700
    assert {"name": "stoker-tmp", "emptyDir": {"sizeLimit": "2Gi"}} in pod["volumes"]
    assert flags_of(objects).disk == 1 << 30


def test_shipped_packages_are_turned_off():
    assert "--no-shipped-packages" in pod_of(render(**EVERYTHING))[1]["args"]
    assert "--no-shipped-packages" not in pod_of(render())[1]["args"]


def test_each_node_gets_a_worker_with_a_socket():
    objects = render(perNode={"enabled": True}, hostNetwork=True, securityContext={"runAsUser": 1000680000})
    assert not {"Deployment", "PodDisruptionBudget"} & objects.keys()
    spec = objects["DaemonSet"]["spec"]
    assert spec["updateStrategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert objects["Service"]["spec"]["selector"] == spec["selector"]["matchLabels"]
    assert flags_of(objects).listen == ["tcp://0.0.0.0:7070", "ipc:///run/stoker/socket"]

    pod, container = pod_of(objects)
    (owner,) = pod["initContainers"]
    assert owner["command"] == ["chown", "1000680000", "/run/stoker"]
    mount = {"name": "stoker-socket", "mountPath": "/run/stoker"}
    assert mount in owner["volumeMounts"] and mount in container["volumeMounts"]
    folder = {"path": "/run/stoker/ml/stoker", "type": "DirectoryOrCreate"}
    assert {"name": "stoker-socket", "hostPath": folder} in pod["volumes"]
    assert (pod["hostNetwork"], pod["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")


def test_an_existing_secret_makes_each_render_the_same():
    values = json.dumps(EVERYTHING)
    assert template.__wrapped__(values).stdout == template(values).stdout
    secret = pod_of(render(**EVERYTHING))[0]["volumes"][0]["secret"]
    assert secret == {"secretName": "123", "items": [{"key": "true", "path": "token"}]}


@pytest.mark.parametrize("least", [0, "50%"])
def test_min_available_replaces_max_unavailable(least):
    spec = render(podDisruptionBudget={"minAvailable": least})["PodDisruptionBudget"]["spec"]
    assert (spec["minAvailable"], "maxUnavailable" in spec) == (least, False)


def test_optional_objects_can_be_left_out():
    off = {name: {"enabled": False} for name in ("networkPolicy", "podDisruptionBudget")}
    objects = render(existingSecret="ours", rbac={"create": False}, serviceAccount={"create": False}, **off)
    assert objects.keys() == {"Deployment", "Service", "Pod"}
    assert pod_of(objects)[0]["serviceAccountName"] == "default"


def test_the_role_is_named_after_the_service_however_long():
    objects = render("a" * 53, nameOverride="b" * 20)
    service = objects["Service"]["metadata"]["name"]
    assert len(service) == 63
    assert (
        objects["Role"]["metadata"]["name"]
        == objects["RoleBinding"]["roleRef"]["name"]
        == f"{service}-discovery"
    )


def nested(path, value):
    return functools.reduce(lambda inner, key: {key: inner}, reversed(path.split(".")), value)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("replicas", 3),
        ("replicaCount", -1),
        ("image.tag", 1.1),
        ("image.repository", "registry:5000/training:stoker"),
        ("preload", ["no_colon"]),
        ("resources.request", {"cpu": 1}),
        ("resources.limits.cpus", 1),
        ("resources.limits.memory", "4GB"),
        ("resources.limits.memory", "4096m"),
        ("resources.requests.memory", "8Gi"),
        ("resources.requests.cpu", 2000),
        ("resources.requests.cpu", "0"),
        ("worker.memoryPercent", 101),
        ("ports.data", 65536),
        ("ports.data", 7070),
        ("terminationGracePeriodSeconds", 5),
        ("rollingUpdate.maxSurge", "0%"),
        ("minReadySeconds", 1800),
        ("securityContext.runAsNonroot", True),
        ("allowedNamespaces", ["a, b"]),
        ("env", [{"name": "STOKER_TOKEN", "value": "x"}]),
        ("podLabels", {"app.kubernetes.io/name": "x"}),
        ("autoscaling.minReplicas", 0),
        ("autoscaling", {"enabled": True, "minReplicas": 11}),
        ("autoscaling.keda.enabled", True),
    ],
)
def test_a_wrong_value_is_refused_by_name(path, value):
    result = template(json.dumps(nested(path, value)))
    assert result.returncode != 0
    complaint = result.stderr.replace("chart(s):", "")
    assert all(key in complaint for key in path.split(".")), complaint


@pytest.mark.long
@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"tmpSizeLimit": "2GB"}, "tmpSizeLimit"),
        ({"tmpSizeLimit": "512m"}, "tmpSizeLimit"),
        ({"tmpSizeLimit": "2Gi", "resources": {"limits": {"ephemeral-storage": "2G"}}}, "ephemeral-storage"),
        ({"worker": {"diskPercent": 100}}, "diskPercent"),
        ({"perNode": {"hostPath": "run"}}, "hostPath"),
        ({"perNode": {"maxUnavailable": "0%"}}, "maxUnavailable"),
        ({"perNode": {"enabled": True}, "autoscaling": {"enabled": True}}, "perNode.enabled"),
        ({"perNode": {"enabled": True}, "podSecurityContext": {"runAsUser": None}}, "runAsUser"),
        ({"extraContainers": [{"name": "worker", "image": "a"}]}, "extraContainers"),
        ({"service": {"type": "LoadBalancer"}}, "type"),
        ({"service": {"extraPorts": [{"name": "proxy", "port": 7071}]}}, "ports.data"),
        ({"networkPolicy": {"extraPorts": [{"protocol": "TCP"}]}}, "extraPorts"),
        ({"autoscaling": keda(), "resources": None}, "resources.requests.cpu"),
        ({"autoscaling": keda(podIdentity={"identityId": "a"})}, "provider"),
        (
            {"autoscaling": keda(podIdentity={"provider": "gcp"}, authenticationRef={"name": "a"})},
            "podIdentity",
        ),
        ({"autoscaling": keda(extraMetadata={"query": "up"})}, "extraMetadata"),
    ],
)
def test_values_that_do_not_fit_are_refused(values, named):
    result = template(json.dumps(values))
    assert result.returncode != 0 and named in result.stderr, result.stderr
