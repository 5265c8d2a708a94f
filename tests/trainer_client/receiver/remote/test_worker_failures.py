"""Promises 1 to 3 while workers die, freeze, come back and lose their links."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from coordination import PATIENCE, hang, wait_until
from networks import Host, Proxy
from oracle import assert_same, flat
from processes import frozen
from sources import Indexed, traced, worker_label
from workers import address_of

import stoker

pytestmark = pytest.mark.of_the_transport


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("kind", ["indexed", "collate"])
@pytest.mark.long_after_first
def test_workers_that_are_killed_frozen_and_drained_change_no_byte(serve, connect, audit, kind):
    first, second, third = workers = [serve() for _ in range(3)]
    cluster = connect(*workers)
    run = audit(cluster, kind)
    run.until_served_by(*workers)
    first.kill()
    run.until_served_only_by(second, third)
    with frozen(second.pid):
        run.until_served_only_by(third)
    run.take(20)
    third.drain()
    run.until_served_only_by(second)
    assert third.wait() == 0


def test_streams_are_replayed_elsewhere_when_their_worker_is_killed_or_frozen(serve, connect, load, journal):
    def stream(index, count):
        journal.note(f"opened {index}", worker_label())
        return (traced(item)[0] for item in range(index, 180, count))

    def holder():
        return workers[journal.values("opened 0")[-1]]

    workers = {worker.label: worker for worker in (serve(), serve(), serve())}
    source = stoker.Streams(stream, 3)
    expected = list(load(source, 4, workers=0))
    batches = iter(load(source, 4, cluster=connect(*workers.values()), prefetch=3))
    taken = list(islice(batches, 10))
    holder().kill()
    taken += islice(batches, 10)
    with frozen(holder().pid):
        taken += islice(batches, 10)
    assert_same(taken + list(batches), expected)
    assert set(journal.values("opened 0")) >= workers.keys()


@pytest.mark.long
def test_a_worker_joins_in_the_middle_of_an_epoch(serve, connect, audit):
    steady, absent = serve(), serve()
    absent.wait_for("ready")
    absent.kill()
    run = audit(connect(steady, absent))
    assert run.take(5) == {steady.label}
    run.until_served_by(serve(listen=absent.address))


@pytest.mark.parametrize("listen", ["tcp", "ipc"])
@pytest.mark.long_after_first
def test_with_all_workers_gone_a_loader_says_so_and_waits_for_their_return(serve, audit, caplog, listen):
    worker = serve(listen=listen)
    run = audit(worker.address, prefetch=4)
    run.take(5)
    caplog.clear()
    worker.kill()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(run.take, 20)
        try:
            wait_until(lambda: any(worker.endpoint in text for text in warnings(caplog)), "a warning")
        finally:
            successor = serve(listen=worker.address)
        assert successor.label in waiting.result(PATIENCE)


def test_a_restarted_worker_gets_the_source_as_it_was_at_construction(serve, load):
    worker = serve()
    data = list(range(8))
    loader = load(data, 4, cluster=worker.address, key="eight numbers", prefetch=1)
    assert flat(loader) == list(range(8))
    data.reverse()
    worker.kill()
    serve(listen=worker.address)
    assert flat(loader) + flat(loader) == list(range(8)) * 2


def test_an_outage_that_lasts_is_a_cluster_error(serve, connect, audit):
    worker = serve()
    run = audit(connect(worker, outage_timeout=0.5), prefetch=4)
    run.take()
    began = time.monotonic()
    worker.kill()
    with pytest.raises(stoker.ClusterError, match="no worker") as caught:
        run.take(20)
    assert time.monotonic() - began >= 0.5
    assert worker.endpoint in str(caught.value)


def test_a_sample_that_is_stuck_on_one_worker_goes_to_another(serve, connect, load, journal):
    def sample(index):
        if index == 30 and journal.first_time("stuck"):
            journal.note("stuck on", worker_label())
        if index == 30 and worker_label() in journal.values("stuck on"):
            hang()
        return index

    assert flat(load(Indexed(60, sample, 0.005), 4, cluster=connect(serve(), serve()))) == list(range(60))
    assert journal.count("stuck on") == 1


def test_a_set_up_that_fails_or_hangs_on_some_workers_leaves_the_work_to_the_rest(
    serve, connect, load, caplog
):
    good, failing, stuck = serve(), serve(), serve()
    faults = {failing.label: lambda: 1 / 0, stuck.label: hang}

    def build():
        faults.get(worker_label(), int)()
        return Indexed(12, worker_label)

    loader = load(stoker.Factory(build), 4, cluster=connect(good, failing, stuck))

    def warned():
        assert flat(loader) == [good.label] * 12
        return any(failing.endpoint in text and "ZeroDivisionError" in text for text in warnings(caplog))

    wait_until(warned, "a warning that names the worker")


def test_workers_that_disagree_on_the_length_are_a_source_error(serve, connect, load):
    workers = serve(), serve()
    loader = load(stoker.Factory(lambda: Indexed(1000 + worker_label())), 100, cluster=connect(*workers))
    with pytest.raises(stoker.SourceError) as caught:
        wait_until(lambda: not list(loader), "the second worker to report its length")
    for worker in workers:
        assert str(1000 + worker.label) in str(caught.value).replace(",", "")


@pytest.mark.not_ucx
def test_connections_that_break_in_the_middle_of_a_batch_change_no_byte(pod, connect, audit, closing):
    def cut_short(chunk):
        if len(proxy.to_trainer) > (len(cuts) + 1) * 700_000 and len(cuts) < 2:
            cuts.append(chunk)
            proxy.cut()
        return chunk

    cuts = []
    proxy = closing(Proxy(pod, cut_short))
    audit(connect(proxy)).take(60)
    assert len(cuts) == 2


@pytest.mark.long
def test_a_cut_link_moves_the_work_and_a_mended_one_brings_it_back(
    serve, script, journal, closing, monkeypatch
):
    monkeypatch.setenv("UCX_NET_DEVICES", "cable0,cable1,uplink")
    trainer, *hosts = (closing(Host()) for _ in range(3))
    steady, distant = workers = [
        serve(listen=f"tcp://{trainer.link(host, number)}:7070", prefix=host.prefix)
        for number, host in enumerate(hosts)
    ]
    run = script(
        f"""
        import audit, types
        steady, distant = (types.SimpleNamespace(label=label) for label in {[steady.label, distant.label]})
        with audit.Audit(None) as run:
            run.until_served_by(steady, distant)
            journal.note("served by both")
            while not journal.count("cut"):
                run.take()
            run.until_served_only_by(steady)
            journal.note("went on")
            run.until_served_by(distant)
        print("same bytes")
        """,
        trainer.prefix,
        STOKER_ADDRESS=address_of(*workers),
    )
    journal.wait("served by both")
    hosts[1].ip("link set uplink down")
    journal.note("cut")
    journal.wait("went on")
    hosts[1].ip("link set uplink up")
    assert run.output() == "same bytes"
