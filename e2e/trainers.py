"""Trainer pods that run the scripts of training/, seen through their logs."""

import itertools
import json

import yaml
from kube import ROOT, eventually

NUMBERS = itertools.count(1)


class Trainer:
    """The pod of the example Job, with another script."""

    def __init__(self, namespace, image, script, address, volumes=(), mounts=()):
        self.namespace, self.name = namespace, f"trainer-{next(NUMBERS)}"
        job = yaml.safe_load((ROOT / "examples/kubernetes/job.yaml").read_text())
        spec = job["spec"]["template"]["spec"]
        (container,) = spec["containers"]
        spec["volumes"], container["volumeMounts"] = list(volumes), list(mounts)
        container["image"], container["command"][-1], container["env"][0]["value"] = image, script, address
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": self.name}, "spec": spec}
        namespace.kubectl("create", "--filename=-", stdin=json.dumps(pod))
        eventually(lambda: self.phase != "Pending", f"{self.name} to start")

    @property
    def phase(self):
        return self.namespace.get("pod", self.name)["status"]["phase"]

    @property
    def log(self):
        return self.namespace.kubectl("logs", self.name)

    def reports(self):
        return [json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{")]

    def ends(self, phase="Succeeded"):
        eventually(lambda: self.phase != "Running", f"{self.name} to end")
        assert self.phase == phase, self.log
        return self

    def until_served_by(self, pods):
        """Until a fresh report has batches from all of `pods`, and no others. Returns the reports so far."""
        seen = len(self.reports())

        def served():
            assert self.phase == "Running", self.log
            reports = self.reports()
            return any(set(report["pods"]) == pods for report in reports[seen:]) and reports

        return eventually(served, f"batches from just {sorted(pods)}")

    def close(self):
        print(
            f"{self.name}:", *[line for line in self.log.splitlines() if not line.startswith("{")], sep="\n"
        )
        self.namespace.kubectl("delete", "pod", self.name, "--now")
