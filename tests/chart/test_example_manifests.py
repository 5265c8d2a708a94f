"""The two-rank example's three forms say the same. e2e/ runs the Job."""

from pathlib import Path

import yaml

EXAMPLE = Path(__file__).parents[2] / "examples/kubernetes/photographs"


def objects_in(name):
    return {each["kind"]: each for each in yaml.safe_load_all((EXAMPLE / name).read_text())}


def parts_of(job):
    """torchrun's flags, the label that names the run, and the rest of the pod."""
    pod = job["spec"]["template"]["spec"]
    pod.pop("subdomain", None)
    (container,) = pod["containers"]
    script = container["args"].index("/example/train.py")
    flags = dict(flag.split("=") for flag in container["args"][:script])
    del container["args"][:script], container["name"]
    (run,) = (each for each in container["env"] if each["name"] == "STOKER_RUN")
    return flags, run.pop("valueFrom")["fieldRef"]["fieldPath"], pod


def test_the_jobset_and_kubeflow_run_the_jobs_pod():
    flags, _, pod = parts_of(objects_in("job.yaml")["Job"])
    by_jobset = "metadata.labels['jobset.sigs.k8s.io/jobset-name']"

    jobset = objects_in("jobset.yaml")["JobSet"]
    name, (ranks,) = jobset["metadata"]["name"], jobset["spec"]["replicatedJobs"]
    first = {"--master-addr": f"{name}-{ranks['name']}-0-0.{name}"}
    assert parts_of(ranks["template"]) == (flags | first, by_jobset, pod)
    assert ranks["template"]["spec"]["parallelism"] == int(flags["--nnodes"])

    kubeflow = objects_in("kubeflow.yaml")
    runtime, job = kubeflow["TrainingRuntime"], kubeflow["TrainJob"]["spec"]
    (nodes,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    assert parts_of(nodes["template"]) == ({}, by_jobset, pod)
    assert job["runtimeRef"] == {"kind": "TrainingRuntime", "name": runtime["metadata"]["name"]}
    assert job["trainer"]["numNodes"] == int(flags["--nnodes"])


def test_the_workers_have_the_photographs_where_the_trainers_do():
    values = yaml.safe_load((EXAMPLE / "values.yaml").read_text())
    *_, pod = parts_of(objects_in("job.yaml")["Job"])
    (volume,), (mount,) = values["volumes"], values["volumeMounts"]
    assert volume in pod["volumes"] and mount in pod["containers"][0]["volumeMounts"]
    assert mount["mountPath"] in pod["containers"][0]["args"]
