"""A trainer goes on getting the bytes of an inline run, whatever is done to its pool."""

import base64
import json
import secrets

from kube import CHART, eventually, is_ready


def test_pods_are_scaled_and_deleted(pool, train):
    pods = pool.apply()
    trainer = train("endless.py")
    trainer.until_served_by(pods)

    pods = pool.apply(replicaCount=3)
    trainer.until_served_by(pods)

    drained, killed, _ = pods
    log = pool.last_words(drained)
    assert [line["event"] for line in log if line["event"] in ("draining", "stopped")] == [
        "draining",
        "stopped",
    ]
    kill = "import os; os.kill(int(open('/proc/1/task/1/children').read().split()[0]), 9)"
    # The container's end may take the command with it.
    pool.namespace.kubectl(
        "exec", killed, "--", "sh", "-c", '(sleep 1; python3 -c "$0") >/dev/null 2>&1 &', kill
    )
    eventually(lambda: pool.pods()[killed]["status"]["containerStatuses"][0]["restartCount"], "a restart")
    pods = pool.settled(3)
    assert drained not in pods
    trainer.until_served_by(pods)

    pods = pool.apply(replicaCount=1)
    trainer.until_served_by(pods)

    pool.namespace.kubectl("delete", "pod", *pods)
    trainer.until_served_by(pool.settled(1))


def test_longest_stall_in_a_rolling_upgrade(pool, train, figure):
    old = pool.apply(replicaCount=2)
    secret = pool.namespace.get("secret", "stoker")["data"]
    trainer = train("endless.py")
    trainer.until_served_by(old)
    before = trainer.until_served_by(old)

    new = pool.apply(replicaCount=2, env=[{"name": "REVISION", "value": "2"}])
    during = trainer.until_served_by(new)[len(before) :]
    assert not old & new
    assert pool.namespace.get("secret", "stoker")["data"] == secret
    assert "has no worker" not in trainer.log
    assert "its job is cold" not in trainer.log
    stall = max(report["stall"] for report in during)
    figure(f"Longest stall in a rolling upgrade: {stall:.2f} s, over {20 * len(during)} batches")


def test_a_failing_preload_stays_unready_and_the_old_pods_serve(pool, train):
    old = pool.apply()
    pool.apply(preload=["catalog:crops", "catalog:broken"], wait=False)

    def running():
        return [
            name
            for name, pod in pool.pods().items()
            if name not in old and pod["status"]["phase"] == "Running"
        ]

    (new,) = eventually(running, "the new pod")

    def logged(name):
        return eventually(lambda: pool.events(new, name), f"{name} in the log")

    assert 'raise OSError("the bucket is not mounted")' in logged("job_failed")[0]["traceback"]
    logged("job_ready")
    (report,) = train("first_batch.py").ends().reports()
    assert set(report["pods"]) == old
    pods = pool.pods()
    assert {name for name in pods if is_ready(pods[name])} == old
    assert pods[new]["status"]["containerStatuses"][0]["restartCount"] == 0

    pool.namespace.helm("rollback", "stoker")
    assert pool.settled(1) == old


def test_the_token_is_rotated_under_a_running_trainer(pool, train):
    def store(tokens):
        patch = json.dumps({"stringData": {"token": tokens}})
        pool.namespace.kubectl("patch", "secret", "stoker", "--patch-file=/dev/stdin", stdin=patch)
        stamp = f"podAnnotations.rotated={secrets.token_hex(4)}"
        pool.namespace.helm("upgrade", "stoker", CHART, "--reuse-values", "--set-string", stamp)
        return pool.settled(1)

    def stored():
        return base64.b64decode(pool.namespace.get("secret", "stoker")["data"]["token"]).decode()

    pool.apply()
    new, first = secrets.token_urlsafe(32), train("endless.py")
    first.until_served_by(store(f"{new},{stored()}"))
    second = train("endless.py")
    second.until_served_by(store(new))
    eventually(lambda: "did not accept the token" in first.log, "the old token to be refused")
    pool.apply(preload=["catalog:broken"], wait=False)
    assert stored() == new
    pool.namespace.helm("rollback", "stoker")
    pool.settled(1)
    assert stored() == new
