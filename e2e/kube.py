"""Helm and kubectl, as an operator runs them."""

import base64
import json
import secrets
import subprocess
import time
from pathlib import Path
from typing import ClassVar

ROOT = Path(__file__).parent.parent
CHART = ROOT / "charts/stoker"
PATIENCE = 180  # seconds; only a failing test waits this long
# So that a pod never waits for the other tests' CPU requests. A worker then has one executor.
MODEST = {"requests": {"cpu": "10m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}}


def run(*command, stdin=None):
    result = subprocess.run(list(map(str, command)), input=stdin or "", capture_output=True, text=True)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


def eventually(condition, what):
    """Return the first true value of `condition()`, which may cost a process each time."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {PATIENCE} s for {what}"
        time.sleep(0.5)
    return value


def is_ready(pod):
    conditions = pod["status"].get("conditions", ())
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


class Namespace:
    """A new one, which admits only pods of that Pod Security level."""

    open: ClassVar[list["Namespace"]] = []

    def __init__(self, level="restricted"):
        name = self.name = f"stoker-e2e-{secrets.token_hex(4)}"
        run("kubectl", "create", "namespace", name)
        run("kubectl", "label", "namespace", name, f"pod-security.kubernetes.io/enforce={level}")
        Namespace.open.append(self)
        eventually(lambda: self.get("serviceaccounts"), "the default service account")

    def kubectl(self, *arguments, stdin=None):
        return run("kubectl", "--namespace", self.name, *arguments, stdin=stdin)

    def helm(self, *arguments, stdin=None):
        return run("helm", "--namespace", self.name, *arguments, stdin=stdin)

    def get(self, *arguments):
        found = json.loads(self.kubectl("get", *arguments, "--output=json"))
        return found.get("items", found)

    def everything(self):
        """But for events, which expire by themselves."""
        kinds = self.kubectl("api-resources", "--namespaced", "--verbs=list", "--output=name").split()
        kinds = [kind for kind in kinds if kind.partition(".")[0] != "events"]
        return set(self.kubectl("get", ",".join(kinds), "--output=name").split())

    def state(self):
        """For a test that has failed. What cannot be had is replaced by kubectl's complaint."""

        def shown(*arguments):
            command = "kubectl", "--namespace", self.name, "--request-timeout=20s", *arguments
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            return [line[:2000] for line in (result.stdout + result.stderr).splitlines()]

        lines = shown("get", "pods,jobs,persistentvolumeclaims", "--output=wide")
        lines += shown("get", "events", "--sort-by=.lastTimestamp")[-25:]
        for pod in shown("get", "pods", "--output=name"):
            if pod.startswith("pod/"):
                lines += [
                    f"--- {pod}",
                    *shown("logs", pod, "--all-containers", "--ignore-errors", "--tail=40"),
                ]
        return "\n".join(lines)

    def close(self):
        Namespace.open.remove(self)
        self.kubectl("delete", "namespace", self.name, "--wait=false")


class Release:
    """Each `apply` installs or upgrades it, with its first values and those given."""

    def __init__(self, namespace, name, image, **values):
        self.namespace, self.name = namespace, name
        self.address = f"k8s://{namespace.name}/{name}"
        repository, _, tag = image.rpartition(":")
        self.values = {
            "image": {"repository": repository, "tag": tag},
            "replicaCount": 1,
            "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": "1Gi"}},
            **values,
        }

    def apply(self, *, wait=True, **values):
        values = self.values | values
        self.namespace.helm("upgrade", "--install", self.name, CHART, "--values=-", stdin=json.dumps(values))
        return self.settled(values["replicaCount"]) if wait else None

    @property
    def token(self):
        return base64.b64decode(self.namespace.get("secret", self.name)["data"]["token"]).decode()

    def last_words(self, pod):
        """Deletes the pod, and returns its whole log."""
        command = "kubectl", "--namespace", self.namespace.name, "logs", "--follow", pod
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as logs:
            first = logs.stdout.readline()
            self.namespace.kubectl("delete", "pod", pod, "--wait=false")
            return [json.loads(line) for line in (first, *logs.stdout)]

    def settled(self, count):
        """The names of its pods, once there are `count`, all ready and up to date, and no others."""
        kind = "daemonset" if "perNode" in self.values else "deployment"
        self.namespace.kubectl("rollout", "status", f"{kind}/{self.name}", f"--timeout={PATIENCE}s")

        def names():
            pods = self.pods()
            staying = all(
                is_ready(pod) and "deletionTimestamp" not in pod["metadata"] for pod in pods.values()
            )
            return staying and len(pods) == count and set(pods)

        return eventually(names, f"{count} ready pod(s)")

    def pods(self):
        labels = f"app.kubernetes.io/instance={self.name},app.kubernetes.io/component=worker"
        return {pod["metadata"]["name"]: pod for pod in self.namespace.get("pods", "--selector", labels)}

    def events(self, pod, name):
        lines = map(json.loads, self.namespace.kubectl("logs", pod).split("\n")[:-1])
        return [line for line in lines if line["event"] == name]
