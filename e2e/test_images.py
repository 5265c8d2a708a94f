"""What is in each image, and the main job in it."""

import json
import runpy
import shutil

import pytest
from images import LIBRARIES, tag_of
from kube import PATIENCE, ROOT
from trainers import Trainer

RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 10001,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
# The image, where its Python is, and some of the packages that its base has.
IMAGES = {
    "worker": ("/opt/stoker", ()),
    "team": ("/opt/venv", ()),
    "conda": ("/opt/conda", ("numpy==1.26.4",)),
    "system": ("/usr", ("numpy==1.26.4", "kubernetes==30.1.0", "cryptography==43.0.3")),
}


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """A folder with the example, its libraries and its photographs."""
    folder = shutil.copytree(LIBRARIES, tmp_path_factory.mktemp("images") / "job")
    example = runpy.run_path(shutil.copy(ROOT / "examples/image_folder.py", folder))
    (folder / "photographs").mkdir()
    example["write_photographs"](folder / "photographs")
    return folder


@pytest.mark.parametrize("name", IMAGES)
def test_the_main_job_runs_on_the_compiled_loops(elsewhere, job, name):
    def shell(command):
        return elsewhere.kubectl("exec", name, "--", "sh", "-ec", command)

    container = {"name": name, "image": tag_of(name), "command": ["sleep", "600"]}
    spec = {"containers": [container | {"securityContext": RESTRICTED}], "terminationGracePeriodSeconds": 0}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    elsewhere.kubectl("create", "--filename=-", stdin=json.dumps(pod))
    elsewhere.kubectl("wait", "--for=condition=Ready", f"--timeout={PATIENCE}s", f"pod/{name}")
    elsewhere.kubectl("cp", job, f"{name}:/tmp/job")

    assert "\nloops compiled" in shell("stoker --version")
    output = shell("python3 /tmp/job/image_folder.py /tmp/job/photographs --repeat 20")
    assert "images: 120, skipped: 0" in output

    prefix, kept = IMAGES[name]
    assert shell(
        "python3 -c 'import stoker.receiver.remote.discovery.k8s_api as it; print(it.__file__)'"
    ).startswith(prefix)
    assert shell("command -v dumb-init").startswith(prefix)
    assert not shell("find /usr /opt -name cc1 -o -name gcc -type l -o -name cc -type l")
    if kept:
        before = set(shell("cat /packages-before.txt").split())
        moved = before - set(shell("python3 -m pip list --format=freeze").split())
        assert before >= set(kept)
        assert [each.split("==")[1] for each in moved] == (["0.19.0"] if name == "system" else []), moved


def test_an_old_kubernetes_client_finds_the_pool(pool, closing):
    pods = pool.apply()
    trainer = closing(Trainer(pool.namespace, tag_of("system"), "first_batch.py", pool.address))
    (report,) = trainer.ends().reports()
    assert set(report["pods"]) == pods
