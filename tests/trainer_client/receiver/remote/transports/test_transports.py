"""Which transport carries the batches, and what the trainer is told about it."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import processes
import psutil
import pytest
from coordination import PATIENCE, wait_until
from oracle import assert_same
from sources import Indexed, row
from workers import STOKER, environment

import stoker

pytestmark = pytest.mark.of_the_transport

WITHOUT_UCX = "from stoker_protocol.net.ucx import devices; devices.installed = lambda: False"
WITH_A_DEVICE = "from stoker_protocol.net.ucx import devices; devices.has_rdma = lambda: True"
WITHOUT_A_DEVICE = WITH_A_DEVICE.replace("True", "False")
WITH_RDMA = f"{WITH_A_DEVICE}\nfrom stoker_protocol.net.ucx import library; library.Context.has_rdma = True"
# As the first release, which passes over the field that it does not know.


@pytest.fixture
def patched(serve):
    """A worker whose interpreters run this code first."""
    return lambda code, **options: serve(files={"sitecustomize.py": code}, **options)


def fetch(load, cluster):
    loader = load(Indexed(12, row), 4, cluster=cluster)
    assert_same(list(loader), list(load(Indexed(12, row), 4, workers=0)))
    return loader


def libraries(pid):
    return Path(f"/proc/{pid}/maps").read_text()


def lanes(pid):
    """The folders in /proc of its threads that move batch bytes."""
    found = []
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            found += [thread] * ((thread / "comm").read_text() == "stoker-data\n")
    return found


@pytest.mark.not_ucx
def test_without_a_device_auto_says_why_it_takes_zeromq_and_loads_nothing(
    pod, connect, load, patch_receiver, caplog
):
    patch_receiver(WITHOUT_A_DEVICE)
    assert fetch(load, connect(pod)).stats()["transport"] == "zmq"
    assert "over zmq, since on this machine there is no RDMA device" in caplog.text
    (receiver,) = processes.receivers()
    for pid in (receiver, pod.pid):
        assert "libzmq" in libraries(pid)
        assert "libucp" not in libraries(pid)
    assert "_multiarray" not in libraries(receiver)


def test_ucx_is_refused_at_once_where_it_cannot_work(monkeypatch):
    with pytest.raises(ValueError, match="encrypt=True"):
        stoker.connect("tcp://127.0.0.1:1", transport="ucx", encrypt=True)
    with pytest.raises(ValueError, match="ipc://"):
        stoker.connect("ipc:///nowhere", transport="ucx")
    monkeypatch.setitem(sys.modules, "ucxx", None)
    with pytest.raises(stoker.ClusterError, match="ucx extra"):
        stoker.connect("tcp://127.0.0.1:1", transport="ucx")


@pytest.mark.parametrize("name", ["STOKER_TRANSPORT", "STOKER_DATA_THREADS"])
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "pigeon")
    with pytest.raises(ValueError, match=f"{name}.*pigeon"):
        stoker.connect("tcp://127.0.0.1:1")


@pytest.mark.not_ucx
@pytest.mark.parametrize("encrypt", [False, True])
@pytest.mark.own_receiver
@pytest.mark.long_after_first
def test_with_cores_to_spare_each_connection_is_read_in_a_thread(pod, connect, load, monkeypatch, encrypt):
    monkeypatch.setenv("STOKER_DATA_THREADS", "2")
    source = Indexed(48, lambda index: row(index).repeat(64))
    clusters = [connect(pod, encrypt=encrypt, outage_timeout=seconds) for seconds in (10, 20)]
    loaders = [load(source, 8, cluster=cluster) for cluster in clusters]
    expected = list(load(source, 8, workers=0))
    assert_same(list(zip(*loaders, strict=True)), [(batch, batch) for batch in expected])
    assert len(lanes(*processes.receivers())) == 2


@pytest.mark.ucx
def test_ucx_is_named_with_what_it_runs_over(pod, connect, load):
    assert fetch(load, connect(pod, transport="ucx")).stats()["transport"] == "ucx"
    assert fetch(load, connect(pod, transport="zmq")).stats()["transport"] == "zmq"
    command = [*STOKER, "connect", pod.address, "--transport", "ucx"]
    env = environment({"STOKER_TRANSPORT": None})
    report = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE, check=True)
    assert "over ucx (tcp/lo)" in report.stdout


@pytest.mark.ucx
@pytest.mark.parametrize(
    ("code", "env", "reason"),
    [
        (WITHOUT_UCX, {}, "ucx extra"),
        ("", {"UCX_NET_DEVICES": "no-such-device"}, "UCX does not start"),
        ("", {"UCX_TLS": "posix"}, "UCX cannot link"),
    ],
    ids=["no extra", "no device", "no way"],
)
def test_ucx_never_falls_back(patched, connect, code, env, reason):
    worker = patched(code, env=env)
    began = time.monotonic()
    with pytest.raises(stoker.ClusterError, match=reason) as caught:
        connect(worker, transport="ucx", timeout=50)
    assert worker.endpoint in str(caught.value)
    assert time.monotonic() - began < PATIENCE


@pytest.mark.ucx
def test_auto_takes_ucx_only_from_workers_with_rdma(
    patched, connect, load, patch_receiver, monkeypatch, caplog
):
    monkeypatch.delenv("STOKER_TRANSPORT")
    patch_receiver(WITH_RDMA)
    ways = {
        patched(WITH_RDMA): "ucx (tcp/lo), since both ends have an RDMA device",
        patched(WITHOUT_A_DEVICE): "zmq, since on the worker there is no RDMA device",
        patched(WITH_A_DEVICE): "zmq, since on the worker UCX does not start: this build of UCX cannot",
        patched(WITH_RDMA, env={"UCX_TLS": "posix"}): "zmq, since UCX could not link",
    }
    for worker, way in ways.items():
        assert fetch(load, connect(worker)).stats()["transport"] == way[:3]
        assert f"{worker.address} over {way}" in caplog.text
    assert fetch(load, connect(next(iter(ways)), encrypt=True)).stats()["transport"] == "zmq"
    assert "since UCX does not encrypt" in caplog.text


@pytest.mark.ucx
def test_a_job_that_starts_after_ucx_inherits_nothing_of_it(pod, connect, load):
    def inherited(_):
        targets = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
        variables = sorted(name for name in os.environ if name.startswith("UCX_"))
        ports = [each.laddr for each in psutil.Process().net_connections("tcp")]
        return variables, ports, "libuc" in Path("/proc/self/maps").read_text(), "eventpoll" in str(targets)

    (found,) = load(Indexed(1, inherited), None, cluster=connect(pod), env={"FRESH": "1"})
    assert found == (["UCX_NET_DEVICES", "UCX_TLS"], [], False, False)


@pytest.mark.ucx
@pytest.mark.own_receiver
def test_an_idle_link_sleeps(pod, connect, load):
    fetch(load, connect(pod))
    threads = [thread for pid in (pod.pid, *processes.receivers()) for thread in lanes(pid)]
    assert len(threads) >= 2

    def used():
        return [(thread / "schedstat").read_text() for thread in threads]

    def slept_through():
        before = used()
        time.sleep(0.5)
        return used() == before

    wait_until(slept_through, "half a second in which no lane runs")


@pytest.mark.ucx
def test_memory_is_registered_once_and_given_up_with_its_loader(
    patched, connect, load, patch_receiver, journal
):
    spy = f"""
        import os
        from stoker_protocol.net.ucx import library

        class Spy:
            def __getattr__(self, name):
                def call(*arguments):
                    with open("{journal.directory}/" + name + ".events", "a") as file:
                        print(os.getpid(), file=file)
                    return getattr(real(), name)(*arguments)
                return call

        real, library._ucp = library._ucp, Spy
    """
    patch_receiver(spy)
    worker = patched(spy)
    loader = load(Indexed(600, lambda index: row(index).repeat(64)), 2, cluster=connect(worker), prefetch=2)
    assert sum(1 for _ in loader) == 300
    for pid in (worker.pid, *processes.receivers()):
        assert 0 < journal.values("ucp_mem_map").count(pid) < 30
    loader.close()
    # The link lives on, and may keep its sink.
    wait_until(lambda: journal.count("ucp_mem_map") - journal.count("ucp_mem_unmap") <= 1, "deregistration")
