"""The chart's values and the image for RDMA."""

import json
import tomllib

import pytest
from test_chart import DISPOSABLE, ROOT, pod_of, render, run, template

NETWORKS = "k8s.v1.cni.cncf.io/networks"
RDMA = {
    "resources": {"rdma/hca": 1},
    "ipcLock": True,
    "networks": ["fabric", "net/second"],
    "ucx": {"UCX_NET_DEVICES": "mlx5_0:1", "UCX_TLS": "rc", "UCX_MM_X": "y", "UCX_RNDV_THRESH": 2000000},
}


def test_rdma_is_added_to_what_the_workers_have():
    objects = render(rdma=RDMA, podAnnotations={"a": "b"}, env=[{"name": "UCX_TLS", "value": "dc"}])
    container = pod_of(objects)[1]
    assert container["resources"]["limits"] == {"memory": "4Gi", "rdma/hca": 1}
    assert container["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"], "drop": ["ALL"]}
    assert sorted((each["name"], each["value"]) for each in container["env"] if "UCX" in each["name"]) == [
        ("UCX_MM_X", "y"),
        ("UCX_NET_DEVICES", "mlx5_0:1"),
        ("UCX_RNDV_THRESH", "2000000"),
        ("UCX_TLS", "dc"),
    ]
    annotations = objects["Deployment"]["spec"]["template"]["metadata"]["annotations"]
    assert annotations == {"a": "b", NETWORKS: "fabric,net/second", DISPOSABLE: "stoker-home,stoker-tmp"}
    assert "IPC_LOCK" not in str(objects["Pod"]) + str(render())


def test_rdma_needs_no_other_value():
    container = pod_of(render(rdma=RDMA, resources=None, securityContext=None))[1]
    assert container["resources"] == {"limits": {"rdma/hca": 1}}
    assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}


@pytest.mark.parametrize(
    ("values", "word"),
    [
        ({"rdma": {"ucx": {"NET_DEVICES": "lo"}}}, "NET_DEVICES"),
        ({"rdma": {"resources": {"memory": 1}}}, "memory"),
        ({"rdma": RDMA, "podAnnotations": {NETWORKS: "other"}}, "rdma.networks"),
    ],
)
def test_what_is_no_setting_for_rdma_is_refused(values, word):
    result = template(json.dumps(values))
    assert result.returncode != 0 and word in result.stderr


def test_the_image_installs_the_extra():
    dockerfile = ROOT / "docker/rdma/Dockerfile"
    (extra,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["ucx"]
    assert f'"{extra}"' in dockerfile.read_text()
    result = run("hadolint", dockerfile)
    assert result.returncode == 0, result.stdout + result.stderr
