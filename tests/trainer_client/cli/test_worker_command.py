"""`stoker worker` as an operator sees it: flags, health, preloading, draining and the log."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from coordination import PATIENCE, hang, wait_until
from oracle import flat
from processes import mappings, wait_for_exit
from sources import Indexed, row, worker_label

import stoker

pytestmark = pytest.mark.of_the_transport

CATALOG = """
    import os, time
    import stoker

    def squares(length=6):
        while not os.path.exists("go"):
            time.sleep(0.01)
        return [i * i for i in range(length)]

    def broken():
        raise OSError("the bucket is not mounted")

    fewer = stoker.Factory("catalog:squares", (3,))
"""


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["--executors", "0"], "executors"),
        (["--memory", "plenty"], "memory"),
        (["--data-port", "70000"], "data-port"),
        (["--preload", "no_colon"], "preload"),
        (["--listen", "http://127.0.0.1:0"], "tcp://"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.long_after_first
@pytest.mark.not_ucx
def test_a_wrong_flag_is_refused_by_name(serve, flags, word):
    worker = serve(*flags)
    assert worker.wait() != 0
    assert word in worker.log.strip().rpartition("usage:")[2].split("\n\n")[-1]
    assert "Traceback" not in worker.log


@pytest.mark.parametrize("listen", ["tcp", "ipc"])
@pytest.mark.long_after_first
def test_an_address_in_use_is_refused_and_its_owner_goes_on(serve, connect, listen):
    first = serve(listen=listen)
    second = serve(listen=first.address)
    assert second.wait() != 0
    assert first.endpoint in second.log
    assert "Traceback" not in second.log
    assert len(connect(first).workers()) == 1


def test_one_worker_serves_one_job_on_both_kinds_of_address(serve, load, tmp_path):
    local = f"ipc://{tmp_path}/socket"
    worker = serve("--listen", local)
    addresses = {line["address"] for line in worker.wait_for("listening", 2)}
    assert local in addresses
    for address in addresses:
        assert flat(load(Indexed(4, worker_label), 2, cluster=address)) == [worker.label] * 4
    assert len(worker.events("job_started")) == 1


@pytest.mark.not_ucx
def test_a_plain_worker_is_healthy_and_ready(pod):
    assert [pod.status(path) for path in ("/healthz", "/readyz", "/elsewhere")] == [200, 200, 404]


def test_preloaded_jobs_gate_readiness_serve_trainers_and_stay(serve, connect, load):
    flags = "--preload", "catalog:squares", "--preload", "catalog:fewer", "--idle-seconds", 0.1
    worker = serve("--metrics-port", 0, *flags, files={"catalog.py": CATALOG})
    assert (worker.status("/healthz"), worker.status("/readyz")) == (200, 503)
    assert not worker.events("ready")
    (worker.folder / "go").touch()
    worker.wait_for("ready")
    assert worker.status("/readyz") == 200

    cluster = connect(worker)
    with load(stoker.Factory("catalog:squares"), 4, cluster=cluster) as loader:
        assert flat(loader) == [0, 1, 4, 9, 16, 25]
    with load(stoker.Factory("catalog:squares", (3,)), 4, cluster=cluster) as loader:
        assert flat(loader) == [0, 1, 4]
    assert len(worker.events("job_started")) == 2

    cluster.warm(Indexed(3))
    worker.wait_for("job_evicted")
    assert [(job.preloaded, job.ready) for job in cluster.workers()[0].jobs] == [(True, True)] * 2


@pytest.mark.parametrize(("name", "reason"), [("catalog:broken", "not mounted"), ("absent:x", "absent")])
@pytest.mark.long_after_first
@pytest.mark.not_ucx
def test_a_failing_preload_says_why_and_the_worker_is_never_ready(serve, name, reason):
    worker = serve("--metrics-port", 0, "--preload", name, files={"catalog.py": CATALOG})
    assert reason in json.dumps(worker.wait_for("job_failed"))
    assert not worker.events("ready")
    try:
        assert worker.status("/readyz") == 503
    except ConnectionError:
        assert worker.wait() != 0


def test_the_log_is_json_lines_that_tell_a_jobs_life(serve, load):
    def chatty(index):
        print("plain text")
        os.write(2, b"native \xff text\n")
        return index

    worker = serve("--idle-seconds", 0.1)
    with load(Indexed(2, chatty), cluster=worker.address) as loader:
        assert flat(loader) == [0, 1]
    for event in ("job_output", "trainer_left", "job_evicted"):
        worker.wait_for(event)
    worker.process.send_signal(signal.SIGINT)
    assert worker.wait() == 0
    lines = [json.loads(line) for line in worker.log.splitlines()]
    assert all({"time", "level", "event"} <= line.keys() for line in lines)
    life = "listening ready trainer_connected job_started job_ready job_evicted draining stopped"
    assert [line["event"] for line in lines if line["event"] in life.split()] == life.split()


def test_user_code_never_runs_in_the_server(pod, load, journal):
    class Spy(Indexed):
        def __setstate__(self, state):
            self.__dict__.update(state)
            journal.note("ran")

        def __getitem__(self, index):
            journal.note("ran")
            return row(index)

    def collate(samples):
        journal.note("ran")
        return samples

    assert (
        len(
            list(
                load(Spy(8), 4, cluster=pod.address, collate=collate, worker_init=lambda: journal.note("ran"))
            )
        )
        == 2
    )
    assert journal.count("ran") >= 12
    assert set(journal.values("ran")) <= pod.family() - {pod.pid}


@pytest.mark.parametrize("listen", ["tcp", "ipc"])
@pytest.mark.long_after_first
def test_a_drain_finishes_what_runs_starts_nothing_and_leaves_nothing(serve, load, journal, listen):
    def sample(index):
        journal.note("started", index)
        journal.wait("released")
        return row(index), worker_label()

    flags = ["--metrics-port", 0] if listen == "tcp" else []
    worker = serve(*flags, listen=listen, executors=1)
    loader = load(Indexed(6, sample), 1, cluster=worker.address, prefetch=4)
    loader.start_async_prefetch()
    journal.wait("started")
    family = worker.family()
    worker.drain()
    worker.wait_for("draining")
    if flags:
        assert (worker.status("/healthz"), worker.status("/readyz")) == (200, 503)
    journal.note("released")
    assert worker.wait() == 0
    assert journal.values("started") == [0]
    wait_for_exit(family)
    assert not os.listdir(worker.temporary)
    assert not (worker.folder / "socket").exists()

    successor = serve(listen=worker.address)
    made = [(rows[0, -1], labels[0]) for rows, labels in loader]
    assert made == [(0, worker.label), *((index, successor.label) for index in range(1, 6))]
    assert loader.stats()["restarts"] == 0


def test_a_second_signal_ends_a_drain_at_once(serve, load, journal):
    worker = serve("--drain-seconds", 600)
    load(Indexed(1, lambda _: (journal.note("stuck"), hang())), cluster=worker.address).start_async_prefetch()
    journal.wait("stuck")
    family = worker.family()
    worker.drain()
    worker.wait_for("draining")
    worker.drain()
    wait_for_exit(family)
    assert worker.wait() == 0
    assert worker.events("stopped")


@pytest.mark.long
def test_a_sample_is_not_blamed_for_three_drains_that_ran_out_of_time(serve, connect, load, journal):
    def sample(index):
        journal.note("running", worker_label())
        if journal.count("drained") < 3:
            hang()
        return index

    address = "tcp"
    with ThreadPoolExecutor(1) as pool:
        for turn in range(4):
            worker = serve("--drain-seconds", 0.1, listen=address)
            if not turn:
                address = worker.address
                result = pool.submit(
                    flat, load(Indexed(1, sample), cluster=connect(worker, outage_timeout=10))
                )
            wait_until(lambda label=worker.label: label in journal.values("running"), "the sample to run")
            if turn < 3:
                worker.drain()
                assert worker.wait() == 0
                journal.note("drained")
        assert result.result(PATIENCE) == [0]


@pytest.mark.parametrize("listen", ["tcp", "ipc"])
@pytest.mark.long_after_first
def test_nothing_outlives_a_killed_worker(serve, load, audit, journal, listen):
    def stick(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        journal.note("stuck")
        hang()

    shared_files = set(os.listdir("/dev/shm"))
    worker = serve(listen=listen)
    audit(worker.address).take(3)
    load(Indexed(1, stick), cluster=worker.address).start_async_prefetch()
    load(stoker.Factory(stick), cluster=worker.address)
    family = {*journal.wait("stuck", 2), *worker.family()}
    for pid in family:
        assert not mappings("/dev/shm/", pid)
    worker.process.kill()
    wait_for_exit(family)
    # Tests that run beside this one make those of multiprocessing, which the mappings would have shown.
    new = set(os.listdir("/dev/shm")) - shared_files
    assert not [name for name in new if not name.startswith(("sem.", "psm_", "torch_"))]
