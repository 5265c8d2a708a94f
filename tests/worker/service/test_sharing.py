"""One worker, many trainers and jobs: fair shares, and no harm from a neighbour."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np
import pytest
from coordination import hang, wait_until
from oracle import flat
from processes import family, frozen, mappings, wait_for_exit
from sources import Indexed, die, row

import stoker

pytestmark = pytest.mark.of_the_transport

AUDITED_TRAINER = """
    import audit
    with audit.Audit(None, prefetch=64) as run:
        run.take(3)
        journal.note("training")
        while not journal.count("enough"):
            run.take()
        run.take(100)
    print("same bytes")
"""


@pytest.mark.long
def test_several_trainers_run_several_jobs_at_once(pod, script):
    code = """
        factor = int(os.environ["FACTOR"])
        sources_ = [sources.Indexed(40, lambda i: sources.row(i * factor)), sources.Indexed(40, sources.row)]
        own, common = (stoker.Loader(source, 4, shuffle=True, seed=factor) for source in sources_)
        for step, (scaled, plain) in enumerate(zip(own, common, strict=True)):
            assert (scaled == plain * factor).all()
            if step == 0:
                journal.meet("training", 3)
            print(*plain[:, -1])
    """
    started = len(pod.events("job_started"))
    for run in [script(code, FACTOR=factor, STOKER_ADDRESS=pod.address) for factor in "234"]:
        assert sorted(map(int, run.output().split())) == list(range(40))
    assert len(pod.events("job_started")) - started == 4


def test_all_jobs_together_run_no_more_executors_than_the_flag_says(pod, connect, load, journal):
    def sample(index):
        journal.note("running", 1)
        journal.meet("at once", 2)
        time.sleep(0.005)
        journal.note("running", -1)
        return index

    cluster = connect(pod)
    loaders = [load(Indexed(length, sample), 4, cluster=cluster) for length in (40, 41, 42)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(flat, loaders)) == [list(range(length)) for length in (40, 41, 42)]
    assert max(accumulate(journal.values("running"))) == 2


@pytest.mark.long
def test_trainers_get_equal_time_whatever_their_samples_cost_and_however_much_they_ask(pod, script, journal):
    code = """
        import time
        cost = int(os.environ["MILLISECONDS"])

        def sample(index):
            time.sleep(cost / 1000)
            journal.note("spent", cost)
            return index

        with stoker.Loader(sources.Indexed(10**6, sample), prefetch=cost) as loader:
            for step, _ in enumerate(loader):
                if step == 0:
                    journal.note("training")
                if journal.count("enough"):
                    break
    """
    runs = [script(code, MILLISECONDS=cost, STOKER_ADDRESS=pod.address) for cost in ("15", "75")]
    journal.wait("training", 2)
    first = journal.count("spent")
    wait_until(lambda: sum(journal.values("spent")[first:]) > 3000, "three seconds of work")
    spent = journal.values("spent")[first:]
    journal.note("enough")
    assert [run.output() for run in runs] == ["", ""]
    assert 0.33 < 15 * spent.count(15) / sum(spent) < 0.67  # taking turns would give 0.17


@pytest.mark.long
@pytest.mark.not_ucx
def test_eight_ranks_on_a_node_share_one_set_up(serve, script, journal):
    worker = serve(listen="ipc")
    code = """
        def build():
            journal.note("set-up")
            journal.wait("built", 8)
            return sources.Indexed(64, sources.row)

        with stoker.Loader(stoker.Factory(build), 4, shard="auto") as loader:
            journal.note("built")
            for batch in loader:
                print(*batch[:, -1])
    """
    runs = [script(code, RANK=str(rank), WORLD_SIZE="8", STOKER_ADDRESS=worker.address) for rank in range(8)]
    for rank, run in enumerate(runs):
        assert list(map(int, run.output().split())) == [
            4 * rank + step + i for step in (0, 32) for i in range(4)
        ]
    assert journal.count("set-up") == 1


@pytest.mark.not_ucx
def test_over_ipc_the_executors_write_into_the_memory_that_the_trainer_reads(serve, load):
    def inodes(pid, holding=None):
        for line in mappings(pid=pid):
            span, _, _, _, inode = line.split()[:5]
            start, end = (int(bound, 16) for bound in span.split("-"))
            if holding is None or start <= holding < end:
                yield inode

    loader = load(Indexed(400, lambda i: (row(i), os.getpid())), 4, cluster=serve(listen="ipc").address)
    batches = iter(loader)
    for _ in range(50):
        rows, pids = next(batches)
    assert set(inodes("self", rows.ctypes.data)) & set(inodes(pids[0]))


@pytest.mark.parametrize("listen", ["tcp", "ipc"])
@pytest.mark.long
def test_others_go_on_while_a_trainer_is_frozen_and_after_one_is_killed(
    serve, audit, script, journal, listen
):
    worker = serve(listen=listen)
    stalled, killed = (script(AUDITED_TRAINER, STOKER_ADDRESS=worker.address) for _ in range(2))
    run = audit(worker.address)
    journal.wait("training", 2)
    with frozen(stalled.process.pid):
        run.take(20)
        remains = family(killed.process.pid)
        killed.kill()
        wait_for_exit(remains)
        worker.wait_for("trainer_left")
        run.take(20)
    journal.note("enough")
    assert stalled.output() == "same bytes"
    assert run.loader.stats()["restarts"] == 0


def test_a_dead_trainers_endless_samples_give_up_their_executors(pod, script, load, journal):
    code = """
        def stick(index):
            journal.note("stuck")
            coordination.hang()

        list(stoker.Loader(sources.Indexed(8, stick), 4))
    """
    run = script(code, STOKER_ADDRESS=pod.address)
    journal.wait("stuck", 2)
    run.kill()
    loader = load(Indexed(9), 4, cluster=pod.address)
    loader.block_till_ready_async_prefetch(timeout=20)
    assert flat(loader) == list(range(9))


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (die, "SIGKILL|Killed")],
    ids=["raises", "is killed"],
)
def test_a_failed_set_up_names_the_worker_harms_nobody_and_is_not_remembered(
    pod, connect, load, audit, journal, fault, message
):
    def build():
        return [1, 2] if journal.count("mended") else fault()

    cluster = connect(pod)
    run = audit(cluster)
    run.take()
    with pytest.raises(stoker.SourceError, match=message) as caught:
        list(load(stoker.Factory(build), cluster=cluster))
    assert pod.endpoint in str(caught.value)
    run.take(20)
    journal.note("mended")
    assert flat(load(stoker.Factory(build), cluster=cluster)) == [1, 2]


def test_set_ups_that_hang_hold_up_no_other_job(serve, connect, load, audit, journal):
    def build(number):
        journal.note("stuck")
        hang()

    cluster = connect(serve(executors=1))
    stuck = [load(stoker.Factory(build, (number,)), cluster=cluster) for number in range(2)]
    journal.wait("stuck", 2)
    audit(cluster).take(20)
    with pytest.raises(TimeoutError):
        stuck[0].block_till_ready_async_prefetch(timeout=0.1)


def test_a_set_up_that_eats_the_memory_is_ended_and_others_go_on(serve, connect, load, audit):
    def build():
        hoard = [np.ones(16 << 20, np.uint8) for _ in range(40)]
        hang()
        return hoard

    worker = serve("--memory", 300 << 20)
    cluster = connect(worker)
    run = audit(cluster)
    run.take()
    with pytest.raises(stoker.SourceError, match="--memory") as caught:
        load(stoker.Factory(build), cluster=cluster).block_till_ready_async_prefetch(timeout=20)
    assert worker.endpoint in str(caught.value)
    run.take(20)
    assert len(worker.events("job_started")) == 2
    assert run.loader.stats()["restarts"] == 0
