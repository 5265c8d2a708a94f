"""examples/kubernetes/photographs. No image has torch, so the ranks get the tests' own from a volume."""

import json
import math
import re
import runpy
import shutil
import subprocess
import sys
import time
import zlib

import pytest
import yaml
from images import PYTHON
from kube import MODEST, PATIENCE, ROOT, Release, eventually, run
from PIL import Image
from volumes import Volumes, installed_files

import stoker

EXAMPLE = ROOT / "examples/kubernetes/photographs"
BATCH, LOG_EVERY, SAVE_EVERY = 4, 20, 100
LIBRARIES = {"name": "libraries", "persistentVolumeClaim": {"claimName": "libraries", "readOnly": True}}


def write_photographs(root):
    """Six classes. They are small, since the test makes each batch again."""
    root.mkdir()
    runpy.run_path(str(ROOT / "examples/image_folder.py"))["write_photographs"](root)
    for path in list(root.glob("*/*.jpg")):
        with Image.open(path) as photograph:
            for number in range(8):
                photograph.rotate(45 * number).resize((96, 96)).save(path.with_name(f"{number}.jpg"))
        path.unlink()
    return root


def expected_checksums(root, rank, steps):
    source = runpy.run_path(str(EXAMPLE / "photographs.py"))["Photographs"](root)
    checksums, checksum = {}, 0
    with stoker.Loader(source, BATCH, shuffle=True, shard=(rank, 2), steps=math.inf, workers=0) as loader:
        for step, (images, labels) in zip(range(1, steps + 1), loader, strict=False):
            checksum = zlib.crc32(images.tobytes() + labels.tobytes(), checksum)
            if step % LOG_EVERY == 0:
                checksums[step], checksum = f"{checksum:08x}", 0
    return checksums


def checksums_in(log):
    return {int(step): checksum for step, checksum in re.findall(r"step (\d+): .*, checksum (\w{8})", log)}


def manifests_for(release, image, steps):
    text = run("kubectl", "kustomize", EXAMPLE).replace("k8s://ml/stoker", release.address)
    objects = {each["kind"]: each for each in yaml.safe_load_all(text)}
    for each in objects.values():
        each["metadata"]["namespace"] = release.namespace.name
    pod = objects["Job"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["command"].pop() == "torchrun"  # which is a script of bin/, and no more than this
    container["command"] += ["python3", "-m", "torch.distributed.run"]
    container["args"] += [f"--steps={steps}", f"--batch-size={BATCH}"]
    container["image"], container["resources"] = image, {"requests": MODEST["requests"]}
    container["env"].append({"name": "PYTHONPATH", "value": "/libraries/site-packages"})
    container["volumeMounts"].append({"name": "libraries", "mountPath": "/libraries", "readOnly": True})
    pod["volumes"].append(LIBRARIES)
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects.values())})


class Ranks:
    """The example's Job. The logs are followed, so that they outlive the pods."""

    def __init__(self, release, image, steps, folder):
        namespace = self._namespace = release.namespace
        namespace.kubectl("apply", "--filename=-", stdin=manifests_for(release, image, steps))

        def started():
            pods = self._pods()
            assert len(pods) <= 2, "a rank has failed"
            return len(pods) == 2 and all(pod["status"]["phase"] != "Pending" for pod in pods) and pods

        self._files, self._followers = [], []
        names = sorted(pod["metadata"]["name"] for pod in eventually(started, "both ranks to start"))
        for name in names:  # which begin with photographs-0 and photographs-1
            self._files.append(folder / f"{name}.log")
            with self._files[-1].open("w") as file:
                command = "kubectl", "--namespace", namespace.name, "logs", "--follow", name
                self._followers.append(subprocess.Popen(command, stdout=file, stderr=file))

    @property
    def logs(self):
        return [file.read_text() for file in self._files]

    @property
    def step(self):
        return min(max(checksums_in(log), default=0) for log in self.logs)

    def reach(self, step):
        def reached():
            assert all(each.poll() is None for each in self._followers), "a rank has ended"
            return self.step >= step

        eventually(reached, f"step {step}")

    def stop(self):
        assert not self._namespace.get("job", "photographs")["status"].get("failed")
        self._namespace.kubectl("delete", "job", "photographs")
        eventually(lambda: not self._pods(), "the ranks' pods to go")
        self._end_of_logs()

    def complete(self):
        self._end_of_logs()

        def succeeded():
            status = self._namespace.get("job", "photographs")["status"]
            assert not status.get("failed"), status
            return status.get("succeeded") == 2

        eventually(succeeded, "the Job to complete")

    def close(self):
        for follower, file in zip(self._followers, self._files, strict=True):
            follower.kill()
            follower.wait()
            lines = file.read_text().splitlines()
            routine = [line for line in lines if re.search("checksum|saved step", line)]
            print(f"{file.stem}:", *[line for line in lines if line not in routine[:-2]], sep="\n")

    def _pods(self):
        return self._namespace.get("pods", "--selector=batch.kubernetes.io/job-name=photographs")

    def _end_of_logs(self):
        for follower in self._followers:
            follower.wait(PATIENCE)


@pytest.mark.timeout(600)
def test_two_ranks_train_through_a_rollout_and_resume(
    elsewhere, closing, team_image, worker_image, tmp_path, figure
):
    assert sys.version.startswith(f"{PYTHON}."), f"the images can use only the torch of Python {PYTHON}"
    started = time.monotonic()
    photographs = write_photographs(tmp_path / "photographs")
    volumes = closing(Volumes(elsewhere, team_image))
    volumes.add("photographs", f"--directory={photographs}", ".")
    volumes.add("checkpoints")
    volumes.add("libraries", *installed_files("torch", "pillow"), folder="site-packages")
    filled = time.monotonic() - started

    # These workers lack Pillow, so the ranks have to send it to each new pod.
    values = yaml.safe_load((EXAMPLE / "values.yaml").read_text())
    release = Release(
        elsewhere, "stoker", worker_image, replicaCount=2, resources=MODEST, minReadySeconds=2, **values
    )
    old = release.apply()
    first = closing(Ranks(release, team_image, 10**9, tmp_path))
    first.reach(LOG_EVERY)
    before = first.step
    assert not old & release.apply(env=[{"name": "REVISION", "value": "2"}])
    after = first.step
    first.reach(after + SAVE_EVERY + LOG_EVERY)  # far more batches than the old pods can have left
    first.stop()

    saved = int(re.findall(r"saved step (\d+)", first.logs[0])[-1])
    last = saved + SAVE_EVERY + LOG_EVERY  # it may have saved once more, and not told
    second = closing(Ranks(release, team_image, last, tmp_path))
    second.complete()
    assert f"saved step {last}" in second.logs[0]

    for rank, (log, later_log) in enumerate(zip(first.logs, second.logs, strict=True)):
        expected, got = expected_checksums(photographs, rank, last), checksums_in(log)
        assert got == {step: checksum for step, checksum in expected.items() if step <= max(got)}
        resumed = int(re.search(rf"rank {rank} resumes after step (\d+)", later_log)[1])
        assert resumed in (saved, saved + SAVE_EVERY)
        assert checksums_in(later_log) == {step: each for step, each in expected.items() if step > resumed}
    figure(
        f"Two ranks: a rollout from step {before} to {after}, and a resume at {resumed}. "
        f"The test took {time.monotonic() - started:.0f} s, {filled:.0f} s of them to fill its volumes"
    )


@pytest.mark.parametrize("name", ["jobset.yaml", "kubeflow.yaml"])
def test_the_other_forms_render_and_the_api_server_accepts_their_pods(elsewhere, tmp_path, name):
    folder = shutil.copytree(EXAMPLE, tmp_path / "example")
    kustomization = folder / "kustomization.yaml"
    kustomization.write_text(kustomization.read_text().replace("[job.yaml]", f"[{name}]"))
    objects = {each["kind"]: each for each in yaml.safe_load_all(run("kubectl", "kustomize", folder))}
    jobset = objects.get("JobSet") or objects["TrainingRuntime"]["spec"]["template"]
    (replicated,) = jobset["spec"]["replicatedJobs"]
    spec = replicated["template"]["spec"]
    assert (
        spec["template"]["spec"]["volumes"][0]["configMap"]["name"]
        == objects["ConfigMap"]["metadata"]["name"]
    )
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "photographs"}, "spec": spec}
    flags = "--dry-run=server", "--validate=strict", "--warnings-as-errors"
    assert "created" in elsewhere.kubectl("create", *flags, "--filename=-", stdin=json.dumps(job))
