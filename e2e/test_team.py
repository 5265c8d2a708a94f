"""One pool for a team: packages that its image lacks, dev boxes, priorities, and a worker on each node."""

import re

import yaml
from dev_box import CutOffProgram, Program, write_kubeconfig
from kube import CHART, MODEST, Namespace, Release, eventually
from trainers import Trainer

HAS_PILLOW = "import importlib.util; print(bool(importlib.util.find_spec('PIL')))"


def settings_for(release):
    return {"STOKER_ADDRESS": release.address, "STOKER_TOKEN": release.token}


def test_a_trainer_sends_the_package_that_the_image_lacks(elsewhere, worker_image, closing, figure):
    trial = yaml.safe_load((CHART / "values-trial.yaml").read_text())
    release = Release(elsewhere, "stoker", worker_image, **trial | {"replicaCount": 1, "resources": MODEST})
    (pod,) = release.apply()
    env = settings_for(release)

    first = closing(Program("with_pillow.py", env=env)).ends()
    second = closing(Program("with_pillow.py", env=env)).ends()
    (cold,), (warm,) = first.reports(), second.reports()
    assert cold["pods"] == warm["pods"] == [pod]
    assert "its job is cold" in first.log and "its job is warm" in second.log
    assert len(release.events(pod, "job_ready")) == 1
    assert elsewhere.kubectl("exec", pod, "--", "python3", "-c", HAS_PILLOW).strip() == "False"
    figure(f"First batch with Pillow shipped: {cold['seconds']:.2f} s cold, {warm['seconds']:.2f} s warm")

    release.apply(worker={"shippedPackages": False})
    assert "--no-shipped-packages" in closing(Program("with_pillow.py", env=env)).ends(1).log


def test_a_dev_box_needs_only_the_api_server_and_the_charts_role(pool, closing, tmp_path, figure):
    pool.namespace.kubectl("create", "serviceaccount", "dev-box")
    subject = {"kind": "ServiceAccount", "name": "dev-box", "namespace": pool.namespace.name}
    pods = pool.apply(replicaCount=2, rbac={"create": False, "devBoxSubjects": [subject]})
    kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", pool.namespace, "dev-box")
    env = {"STOKER_ADDRESS": pool.address, "KUBECONFIG": kubeconfig}

    address = pool.pods()[min(pods)]["status"]["podIP"], 7070
    dial = f"import socket; socket.create_connection({address}, 5)"
    assert "Network is unreachable" in closing(CutOffProgram("-c", dial, env=env)).ends(1).log

    trainer = closing(CutOffProgram("bandwidth.py", *pods, env=env)).ends()
    assert re.search(r"^\w+:stoker.*tunnel", trainer.log, re.MULTILINE), trainer.log
    assert not any(token in trainer.log for token in pool.token.split(","))
    beside = closing(Program("bandwidth.py", *pods, env=env)).ends()
    for way, program in ("with only the API server in reach", trainer), ("from the tests' network", beside):
        (report,) = program.reports()
        assert set(report["pods"]) == pods
        figure(f"Two pods, {way}: {report['rate']:.0f} MB/s, first batch in {report['first']:.2f} s")


def shares_of(runs, seconds):
    """How many samples the worker made for each run, in so many seconds in which all of them ran."""

    def counts():
        made = [[time for each in run.reports_while_running() for time in each["times"]] for run in runs]
        if not all(made):
            return None
        start = max(map(min, made)) + 2  # by when each has found how far ahead to ask
        if min(map(max, made)) < start + seconds + 1:
            return None
        return [sum(start <= time < start + seconds for time in times) for times in made]

    return eventually(counts, f"batches for each run through {seconds} s")


def test_the_run_with_the_higher_priority_gets_more(pool, closing, figure):
    pool.apply()
    env = settings_for(pool)
    runs = [
        closing(Program("with_priority.py", each, env=env | {"STOKER_RUN": f"run-{each}"})) for each in (1, 4)
    ]
    low, high = shares_of(runs, seconds=10)
    assert 0 < low < high
    figure(f"Priorities 1 and 4 on one executor: {low} and {high} samples, or 1 to {high / low:.2f}")


def test_a_trainer_reaches_its_nodes_worker_by_the_socket_through_an_upgrade(closing, team_image):
    namespace = closing(Namespace("privileged"))
    values = {"perNode": {"enabled": True}, "resources": MODEST, "minReadySeconds": 0}
    release = Release(namespace, "stoker", team_image, **values)
    old = release.apply()
    blocks = re.findall(r"^  \w+:\n(?:    .*\n)+", namespace.helm("get", "notes", "stoker"), re.MULTILINE)
    told = yaml.safe_load("".join(blocks))
    address = told["env"][0]["value"]
    assert address.startswith("ipc://")

    trainer = closing(
        Trainer(namespace, team_image, "endless.py", address, told["volumes"], told["volumeMounts"])
    )
    trainer.until_served_by(old)
    new = release.apply(env=[{"name": "REVISION", "value": "2"}])
    assert not old & new
    trainer.until_served_by(new)
