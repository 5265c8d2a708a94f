"""Persistent volumes on the cluster's one node, filled from this machine."""

import json
import subprocess
from importlib import metadata

from kube import PATIENCE, Namespace
from packaging.requirements import Requirement

# A quarter of torch and its dependencies, which no program needs.
UNUSED = "torch/include", "torch/test", "torch/bin/test_*", "torch/bin/protoc*", "tests"


def installed_files(*names):
    """tar's arguments for these distributions of the tests' environment, and for all that they need."""
    waiting, found = list(names), {}
    while waiting:
        distribution = metadata.distribution(waiting.pop())
        if found.setdefault(distribution.name, distribution) is distribution:
            needs = map(Requirement, distribution.requires or ())
            waiting += [each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
    arguments = [f"--exclude={pattern}" for pattern in UNUSED]
    for distribution in found.values():
        tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
        arguments += [f"--directory={distribution.locate_file('')}", *sorted(tops)]
    return arguments


class Volumes:
    """Each is a folder of the node, and has a claim of its name in `namespace`."""

    def __init__(self, namespace, image):
        self._users = namespace
        self._own = Namespace("privileged")
        self._path = f"/var/tmp/{self._own.name}"
        self._names = []
        mount = {"name": "all", "mountPath": "/volumes"}
        container = {"name": "root", "image": image, "command": ["sleep", "900"], "volumeMounts": [mount]}
        volume = {"name": "all", "hostPath": {"path": self._path, "type": "DirectoryOrCreate"}}
        spec = {"containers": [container], "volumes": [volume], "terminationGracePeriodSeconds": 0}
        create(self._own, "Pod", "keeper", spec)
        self._own.kubectl("wait", "--for=condition=Ready", f"--timeout={PATIENCE}s", "pod/keeper")

    def add(self, name, *files, folder="."):
        """`files` are tar's arguments, and go into that folder of the volume. Any user may write there."""
        target = f"/volumes/{name}/{folder}"
        self._own.kubectl("exec", "keeper", "--", "mkdir", "-p", target)
        if files:
            self._unpack(files, target)
        self._own.kubectl("exec", "keeper", "--", "chmod", "-R", "a+rwX", f"/volumes/{name}")

        volume, size = f"{self._own.name}-{name}", {"storage": "1Gi"}
        both = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        place = {"capacity": size, "hostPath": {"path": f"{self._path}/{name}"}}
        claim = {"namespace": self._users.name, "name": name}
        create(self._own, "PersistentVolume", volume, both | place | {"claimRef": claim})
        self._names.append(volume)
        create(
            self._users,
            "PersistentVolumeClaim",
            name,
            both | {"volumeName": volume, "resources": {"requests": size}},
        )

    def close(self):
        try:
            self._own.kubectl("exec", "keeper", "--", "sh", "-c", "rm -rf /volumes/*")
            if self._names:
                self._own.kubectl("delete", "persistentvolumes", *self._names, "--wait=false")
        finally:
            self._own.close()

    def _unpack(self, files, target):
        kubectl = "kubectl", "--namespace", self._own.name, "exec", "--stdin", "keeper", "--"
        unpack = "tar", "--extract", "--no-same-owner", f"--directory={target}", "--file=-"
        with subprocess.Popen(["tar", "--create", "--file=-", *files], stdout=subprocess.PIPE) as pack:
            result = subprocess.run(
                [*kubectl, *unpack], stdin=pack.stdout, capture_output=True, text=True, timeout=PATIENCE
            )
        assert result.returncode == 0, result.stdout + result.stderr
        assert pack.returncode in (0, 1)  # 1 if Python has written bytecode meanwhile


def create(namespace, kind, name, spec):
    manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
    namespace.kubectl("create", "--filename=-", stdin=json.dumps(manifest))
