"""What `helm upgrade` renders for a release of 0.1, and what the notes say."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from test_chart import CHART, keda, objects_in, pod_of, render, run

pytestmark = pytest.mark.long

NOTES = """
kind: Notes
apiVersion: v1
metadata: {name: notes}
text: {{ include (print .Template.BasePath "/NOTES.txt") . | toJson }}
"""
OWN_TMP = {
    "volumes": [{"name": "fast", "emptyDir": {"sizeLimit": "1Gi"}}],
    "volumeMounts": [{"name": "fast", "mountPath": "/tmp/"}],
}


@pytest.fixture
def upgrade(tmp_path):
    """As with --reuse-values. `found` stands for the cluster's HorizontalPodAutoscaler."""
    chart = shutil.copytree(CHART, tmp_path / "stoker")
    shutil.copy(Path(__file__).with_name("values-0.1.yaml"), chart / "values.yaml")
    (chart / "templates/notes.yaml").write_text(NOTES)
    scaled = chart / "templates/scaledobject.yaml"
    text, count = re.subn(r'lookup "autoscaling/v2" [^|]*', "$.Values.global.found ", scaled.read_text())
    assert count == 1
    scaled.write_text(text)

    def upgraded(found=None, **values):
        stdin = json.dumps(values | {"global": {"found": found or {}}})
        flags = "--namespace=ml", "--is-upgrade", "--values=-"
        return objects_in(run("helm", "template", "stoker", chart, *flags, stdin=stdin))

    return upgraded


def test_the_old_defaults_give_what_the_new_ones_do(upgrade):
    objects, expected = upgrade(existingSecret="ours"), render(existingSecret="ours")
    assert "WARNING" not in objects.pop("Notes")["text"]
    assert objects == expected


@pytest.mark.parametrize("limit", [OWN_TMP, {"resources": {"limits": {"ephemeral-storage": "1Gi"}}}])
def test_an_old_image_gets_no_new_flag_and_its_owner_a_warning(upgrade, limit):
    objects = upgrade(image={"tag": "0.1.0"}, **limit)
    assert {argument.partition("=")[0] for argument in pod_of(objects)[1]["args"]} == {
        *("worker", "--listen", "--data-port", "--metrics-port"),
        *("--executors", "--memory", "--idle-seconds", "--drain-seconds"),
    }
    assert "Set tmpSizeLimit" in objects["Notes"]["text"]

    objects = upgrade(tmpSizeLimit="1Gi", **limit)
    assert f"--disk={1 << 29}" in pod_of(objects)[1]["args"]
    assert "WARNING" not in objects["Notes"]["text"]


def test_keda_keeps_its_bearer_token_and_may_lack_a_cpu_request(upgrade):
    objects = upgrade(autoscaling=keda(authenticationRef={"name": "ours"}), resources=None)
    assert objects["ScaledObject"]["spec"]["triggers"][0]["metadata"]["authModes"] == "bearer"
    assert objects["Notes"]["text"].startswith("WARNING: KEDA's CPU trigger needs resources.requests.cpu")


def test_keda_takes_over_only_an_autoscaler_that_it_would_refuse(upgrade):
    def taken_over(found):
        scaled = upgrade(found, autoscaling=keda())["ScaledObject"]
        config = scaled["spec"]["advanced"]["horizontalPodAutoscalerConfig"]
        assert config["behavior"]
        return scaled["metadata"].get("annotations"), config.get("name")

    transfer = {"scaledobject.keda.sh/transfer-hpa-ownership": "true"}
    assert taken_over({"metadata": {"name": "stoker"}}) == (transfer, "stoker")
    todays = render(autoscaling={"enabled": True})["HorizontalPodAutoscaler"]
    assert todays["metadata"]["annotations"] == {"validations.keda.sh/hpa-ownership": "false"}
    kedas = {"metadata": {"name": "stoker", "ownerReferences": [{"kind": "ScaledObject"}]}}
    for found in None, todays, kedas:
        assert taken_over(found) == (None, None)


def test_the_notes_lead_a_trainer_to_its_nodes_socket(upgrade):
    objects = upgrade(perNode={"enabled": True, "hostPath": "/run/a: b"}, hostNetwork=True)
    notes, (pod, worker) = objects["Notes"]["text"], pod_of(objects)
    assert "rollout status daemonset/stoker" in notes and "WARNING" not in notes
    told = yaml.safe_load("\n".join(re.findall(r"^  \w+:\n(?:    .*\n)+", notes, re.MULTILINE)))
    assert f"--listen={told['env'][0]['value']}" in worker["args"]
    (volume,), (mount,) = told["volumes"], told["volumeMounts"]
    assert volume in pod["volumes"] and volume["hostPath"]["path"] == "/run/a: b"
    assert mount.pop("readOnly") and mount in worker["volumeMounts"]


def test_the_notes_warn_of_an_upgrade_that_needs_a_spare_node(upgrade):
    assert "spare node" in upgrade(hostNetwork=True)["Notes"]["text"]
    assert "WARNING" not in upgrade(hostNetwork=True, rollingUpdate={"maxUnavailable": 1})["Notes"]["text"]
