"""`stoker.connect`: addresses, arguments, and the methods of a `Cluster`."""

import gc
import math
import platform
import types

import pytest
from coordination import wait_until
from networks import ANOTHER_PYTHON, Names, closed_port
from oracle import flat
from processes import descendants, wait_for_exit
from sources import Indexed, set_up, worker_label

import stoker

pytestmark = pytest.mark.of_the_transport

NO_ADDRESSES = [
    *("", "127.0.0.1:1", "http://127.0.0.1:1", "tcp://", "tcp://127.0.0.1", "tcp://127.0.0.1:port"),
    *("tcp://127.0.0.1:70000", "tcp://127.0.0.1:1,", "dns://localhost", "ipc://", 7070),
]
WRONG = {
    "token": [3],
    "transport": ["pigeon", 3],
    "encrypt": ["yes"],
    "ship": [3, [3], ["../outside"]],
    "timeout": [-1, "5", math.nan],
    "outage_timeout": [-1, "5", math.nan],
}


@pytest.mark.not_ucx
def test_what_is_no_address_is_refused_at_once():
    for address in NO_ADDRESSES:
        with pytest.raises((TypeError, ValueError), match="address"):
            stoker.connect(address, timeout=1).close()
            pytest.fail(f"{address!r} was accepted")
    with pytest.raises((TypeError, ValueError), match="STOKER_ADDRESS"):
        stoker.connect()


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.not_ucx
def test_a_wrong_value_is_refused_by_name(pod, name):
    for value in WRONG[name]:
        with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
            stoker.connect(pod.address, **{name: value}).close()
            pytest.fail(f"{name}={value!r} was accepted")


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
def test_nobody_there_is_a_cluster_error_that_names_the_address(closing, tmp_path, scheme):
    endpoint = closing(closed_port()) if scheme == "tcp" else f"{tmp_path}/nobody"
    with pytest.raises(stoker.ClusterError) as caught:
        stoker.connect(f"{scheme}://{endpoint}", timeout=0.3)
    assert endpoint in str(caught.value)
    assert not isinstance(caught.value, stoker.AuthError)


@pytest.mark.not_ucx
def test_a_loader_given_an_address_does_not_wait_for_it(serve, load, tmp_path):
    address = f"ipc://{tmp_path}/later"
    loader = load(Indexed(2, worker_label), cluster=address)
    worker = serve(listen=address)
    assert flat(loader) == [worker.label] * 2


def test_the_address_may_come_from_the_environment(pod, load, closing, monkeypatch):
    monkeypatch.setenv("STOKER_ADDRESS", pod.address)
    assert flat(load(Indexed(2, worker_label))) == [pod.label] * 2
    assert [info.address for info in closing(stoker.connect()).workers()] == [pod.address]


def test_local_executors_work_beside_a_cluster_and_go_on_without_it(serve, connect, audit):
    worker, local = serve(), types.SimpleNamespace(label=0)
    run = audit(connect(worker), workers=1)
    run.until_served_by(worker, local)
    worker.kill()
    run.until_served_only_by(local)


def test_workers_describes_those_that_answer(serve, connect, load, closing):
    small, large = serve(executors=1), serve(executors=3)
    cluster = connect(small, types.SimpleNamespace(endpoint=closing(closed_port())), large)
    wait_until(lambda: len(cluster.workers()) == 2, "both workers to answer")
    infos = sorted(cluster.workers(), key=lambda info: info.executors)
    assert [(info.address, info.executors) for info in infos] == [(small.address, 1), (large.address, 3)]
    for info in infos:
        assert (info.version, info.python) == (stoker.__version__, platform.python_version())
        assert info.name and not info.draining and not info.jobs

    small.kill()
    loader = load(Indexed(4), cluster=cluster)
    assert flat(loader) == [0, 1, 2, 3]
    (info,) = cluster.workers()
    (job,) = info.jobs
    assert (job.name, job.ready, job.loaders, job.preloaded) == ("Indexed", True, 1, False)
    assert job.digest and 0 <= job.age < 60
    wait_until(lambda: cluster.workers()[0].jobs[0].memory > 1 << 20, "the job's memory to be measured")
    loader.close()
    wait_until(lambda: cluster.workers()[0].jobs[0].loaders == 0, "the loader to be gone")


def test_warm_sets_up_everywhere_and_evict_undoes_it(serve, connect, load, journal):
    cluster = connect(serve(), serve())
    wait_until(lambda: len(cluster.workers()) == 2, "both workers to answer")
    source, job = stoker.Factory(set_up, (journal,)), {"collate": "list", "env": {"SPLIT": "train"}}
    cluster.warm(source, **job)
    assert journal.count("set-up") == 2
    assert [[each.ready for each in info.jobs] for info in cluster.workers()] == [[True], [True]]

    loader = load(source, 4, cluster=cluster, **job)
    assert len(list(loader)) == 2
    assert cluster.evict(source) == 0
    assert [cluster.evict(source, **job), cluster.evict(source, **job)] == [2, 0]
    assert len(list(loader) + list(loader)) == 4
    assert journal.count("set-up") == 2

    loader.close()
    wait_for_exit(journal.values("set-up"))
    cluster.warm(source, **job)
    assert journal.count("set-up") == 4


def test_warm_raises_what_set_up_raised(pod, connect):
    with pytest.raises(stoker.SourceError, match="ZeroDivisionError"):
        connect(pod).warm(stoker.Factory(lambda: 1 / 0))


def test_a_closed_cluster_refuses_new_work_and_its_loaders_go_on(pod, connect, load, audit):
    cluster = connect(pod)
    run = audit(cluster, prefetch=2)
    cluster.close()
    cluster.close()
    assert run.take(10) == {pod.label}
    for use in (cluster.workers, lambda: list(load(Indexed(2), cluster=cluster))):
        with pytest.raises(stoker.StokerError, match="closed"):
            use()


@pytest.mark.own_receiver
def test_a_forgotten_cluster_leaves_no_process(pod):
    assert len(stoker.connect(pod.address).workers()) == 1
    gc.collect()
    wait_for_exit(descendants())


def test_another_python_is_refused_with_the_worker_and_both_versions(pod, serve, connect, audit):
    stranger = serve(files=ANOTHER_PYTHON)
    with pytest.raises(stoker.ClusterError) as caught:
        connect(stranger)
    for word in (stranger.endpoint, "3.99", platform.python_version().rpartition(".")[0]):
        assert word in str(caught.value)
    assert audit(connect(stranger, pod)).take(20) == {pod.label}
    assert not stranger.events("job_started")


@pytest.mark.long
def test_a_name_is_followed_as_its_addresses_change(serve, script, journal, tmp_path):
    names = Names(tmp_path)
    old = serve(listen="tcp://127.0.0.11:0")
    new = serve(listen=f"tcp://127.0.0.12:{old.port}")
    names.point("pool.test", "127.0.0.11")
    run = script(
        f"""
        import audit, types
        old, new = (types.SimpleNamespace(label=label) for label in {[old.label, new.label]})
        with stoker.connect("dns://pool.test:{old.port}") as cluster, audit.Audit(cluster) as run:
            assert run.take(5) == {{old.label}}
            journal.note("one")
            run.until_served_by(old, new)
            journal.note("both")
            coordination.wait_until(lambda: run.take() and len(cluster.workers()) == 1, "one to leave")
            run.until_served_only_by(new)
            print(cluster.workers()[0].address)
        """,
        names.prefix,
    )
    journal.wait("one")
    names.point("pool.test", "127.0.0.11", "127.0.0.12")
    journal.wait("both")
    names.point("pool.test", "127.0.0.12")
    assert run.output() == new.address


@pytest.mark.long
def test_trainers_that_come_and_go_are_all_greeted(pod, connect, load):
    """A message to a trainer that has just left must not hide the next one's greeting."""
    load([0], workers=1)  # keeps the receiver, so that connections follow each other closely
    for _ in range(80):
        with connect(pod, timeout=8) as cluster, load(range(4), 4, cluster=cluster) as loader:
            assert flat(loader) == [0, 1, 2, 3]
