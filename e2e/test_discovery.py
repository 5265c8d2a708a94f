"""How trainers find a pool."""

import os
import re
import statistics
import subprocess
import sys

from kube import run


def test_first_batch_of_new_trainers_from_a_preloaded_pool(pool, train, figure):
    pods = pool.apply(replicaCount=2)
    seconds = []
    for _ in range(5):
        trainer = train("first_batch.py").ends()
        (report,) = trainer.reports()
        assert set(report["pods"]) <= pods
        assert "its job is warm" in trainer.log
        assert "its job is cold" not in trainer.log
        seconds.append(report["seconds"])
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
    figure(f"First batch, from connect: {statistics.median(seconds):.2f} s, the median of 5 pods ({spread})")


def test_another_namespace_is_told_what_to_bind_and_gets_in_once_allowed(pool, elsewhere, train):
    # Where NetworkPolicy is enforced, it would hide that dns:// needs no permission.
    pool.apply(networkPolicy={"enabled": False})
    elsewhere.kubectl(
        "create", "secret", "generic", "stoker", "--from-file=token=/dev/stdin", stdin=pool.token
    )
    complaint = train("first_batch.py", elsewhere).ends("Failed").log
    role, namespace, by_dns = re.search(
        r"the Role (\S+) in the namespace (\S+),.* (dns://\S+),", complaint
    ).groups()
    assert run("kubectl", "--namespace", namespace, "get", "role", role)
    train("first_batch.py", elsewhere, by_dns).ends()

    pool.apply(allowedNamespaces=[elsewhere.name])
    elsewhere.kubectl("delete", "secret", "stoker")
    run("sh", "-ec", pool.namespace.helm("get", "notes", "stoker").partition("a copy of the token:")[2])
    train("first_batch.py", elsewhere).ends()


def test_a_kubeconfig_finds_the_pods(pool):
    (pod,) = pool.apply()
    result = subprocess.run(
        [sys.executable, "-m", "stoker", "connect", pool.address],
        env=os.environ | {"STOKER_TOKEN": pool.token},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert pod in result.stdout and "bandwidth" in result.stdout
