"""Cached samples have a home in the pool, and trainers in separate processes share batches."""

import os
import signal

import numpy as np
import pytest
from coordination import wait_until
from oracle import assert_same, flat
from processes import frozen
from sources import Augmented, Indexed, Noting, die, failing_at, row, worker_label
from workers import address_of, get, long_lived

import stoker
from stoker.reporting import top_view

pytestmark = pytest.mark.of_the_transport


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("pool"), ("--metrics-port", 0)
    with long_lived(folder, *flags) as a, long_lived(folder, *flags) as b, long_lived(folder, *flags) as c:
        yield a, b, c


@pytest.fixture
def warm(connect, load):
    """A loader whose job is warm on every worker."""

    def build(workers_, source, *args, **options):
        cluster = connect(*workers_)
        cluster.warm(source, collate=options.get("collate", "stack"))
        return load(source, *args, cluster=cluster, **options)

    return build


def hit_rate_of_an_epoch(*loaders):
    before = sum(loader.stats()["cache_hits"] for loader in loaders)
    samples = sum(len(batch) for loader in loaders for batch in loader)
    return (sum(loader.stats()["cache_hits"] for loader in loaders) - before) / samples


def mixed(index):
    return {"row": row(index), "name": f"sample {index}", "odd": np.full(3, index, np.uint8)}


def jitter(sample):
    return sample, stoker.rng().random(), np.random.random()


@pytest.mark.parametrize("keys", ["shuffle", "sampler"])
@pytest.mark.long_after_first
def test_the_memory_of_the_pool_adds_up_across_ranks(pool, warm, journal, keys):
    source = stoker.Cached(Noting(150, journal, row), memory=75 * row(0).nbytes)
    order = {"shuffle": True, "prefetch": 2} if keys == "shuffle" else {"sampler": list(range(150))}
    ranks = [warm(pool, source, 15, shard=(rank, 2), **order) for rank in range(2)]
    wait_until(lambda: hit_rate_of_an_epoch(*ranks) == 1, "all hits, where one worker has room for half")


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, False),
        ({"collate": "pad"}, False),
        ({"collate": tuple}, True),
        ({"on_error": "skip"}, False),
        ({"on_error": "replace"}, True),
        ({"workers": 1}, False),
        ({"workers": 1}, True),
    ],
    ids=str,
)
@pytest.mark.long_after_first
def test_scattered_rows_make_the_same_batches(pool, warm, load, options, share):
    fail = failing_at(3, 17, 18) if "on_error" in options else int
    source = stoker.Cached(Augmented(50, lambda index: mixed(fail(index))), jitter)
    alone = load(source, 20, shuffle=True, **options | {"workers": 0})
    loader = warm(pool, source, 20, shuffle=True, share=share, **options)
    for _ in range(3):
        assert_same(list(loader), list(alone))
    assert all(loader.stats()[count] == alone.stats()[count] for count in ("skipped", "replaced"))


def test_a_sample_that_does_not_match_the_layout_is_promoted_in_its_place(pool, warm, load):
    source = stoker.Cached(Indexed(120, lambda index: index + 0.5 if index == 107 else index))
    assert_same(list(warm(pool, source, 12, prefetch=1)), list(load(source, 12, workers=0)))


@pytest.mark.parametrize("fn", [failing_at(*range(45, 60)), lambda index: die() if index == 45 else index])
@pytest.mark.long_after_first
def test_the_lowest_failed_row_decides(pool, warm, fn):
    with pytest.raises(stoker.SampleError) as raised:
        list(warm(pool, stoker.Cached(Indexed(60, fn)), 20, prefetch=1))
    assert raised.value.index == 45


@pytest.mark.long
def test_a_later_run_finds_the_cache_and_the_workers_count_it(pool, warm, connect):
    source = stoker.Cached(Indexed(300, row), np.negative)
    with warm(pool, source, 30, sampler=range(300)) as first:
        wait_until(lambda: hit_rate_of_an_epoch(first) == 1, "a full cache")
    second = warm(pool, source, 30, shuffle=True, seed=9, name="later")
    assert hit_rate_of_an_epoch(second) > 0  # the first batches may leave before every worker has answered
    wait_until(lambda: hit_rate_of_an_epoch(second) == 1, "all hits")

    def metric(name):
        lines = (get(worker.listening["metrics_port"], "/metrics")[1].splitlines() for worker in pool)
        return sum(float(line.split()[-1]) for each in lines for line in each if line.startswith(name))

    wait_until(lambda: metric('stoker_worker_cache_hits_total{loader="later",') > 300, "the hits")
    assert metric("stoker_worker_job_memory_bytes") > metric("stoker_worker_cache_bytes") > 300 * 4096 * 4
    lines = top_view.plain("pool", connect(*pool)._request("glance")).splitlines()
    assert any(line.endswith("CACHED") for line in lines) and any(line.endswith("CACHE") for line in lines)
    assert next(line for line in lines if " later " in line).endswith("%")


@pytest.mark.long
def test_caches_stop_growing_before_a_job_is_ended_for_them(serve, load, caplog):
    def megabyte(index):
        return np.full(1 << 20, index % 251, np.uint8)

    worker = serve("--memory", 400 << 20, executors=1)
    ballast = stoker.Factory(lambda: np.ones((1, 230 << 20), np.uint8)[:, :1])
    assert flat(load(ballast, None, cluster=worker.address)) == [1]
    source = stoker.Cached(Indexed(170, megabyte, 0.01), np.max, memory=300 << 20)
    batches = iter(load(source, 1, cluster=worker.address, prefetch=1))
    taken = []
    while "takes no more samples" not in caplog.text:
        taken += flat([next(batches)])
    assert taken + flat(batches) == list(range(170))
    assert not worker.events("job_failed")


@pytest.mark.parametrize("fate", ["killed", "frozen"])
def test_losing_a_home_costs_only_time(pool, serve, warm, closing, fate):
    doomed = serve()
    source = stoker.Cached(Indexed(60, row), lambda sample: (sample, worker_label()))
    loader = warm([pool[0], doomed], source, 10, prefetch=2)
    wait_until(lambda: any(doomed.label in labels for _, labels in loader), "a sample from the second worker")
    doomed.kill() if fate == "killed" else closing(frozen(doomed.pid))
    for _ in range(3):
        assert np.concatenate([rows[:, -1] for rows, _ in loader]).tolist() == list(range(60))


SWEEPER = """
    source = sources.Noting(600, journal, sources.row)
    with stoker.connect() as cluster:
        cluster.warm(source)
    loader = stoker.Loader(source, 6, sampler=range(600), share=True, prefetch=8)
    loader.block_till_ready_async_prefetch()
    for step, batch in enumerate(loader):
        assert (batch[:, -1] == range(6 * step, 6 * step + 6)).all()
        if step == 3:
            journal.meet("training", 4)
            journal.wait("go")
    print(loader.stats()["share_hits"])
"""


@pytest.mark.parametrize("listen", ["ipc", "tcp"])
@pytest.mark.long
def test_trainers_share_and_a_frozen_or_killed_one_holds_nobody_up(
    pool, serve, connect, script, journal, listen
):
    workers = pool if listen == "tcp" else [serve(listen="ipc")]
    *others, stopped, killed = (script(SWEEPER, STOKER_ADDRESS=address_of(*workers)) for _ in range(4))
    journal.wait("training", 4)
    # A trainer begins with the first worker that answers, and results are kept only for those that have come.
    cluster = connect(*workers)
    wait_until(
        lambda: sum(job.loaders == 4 for each in cluster.workers() for job in each.jobs) == len(workers),
        "each trainer on each worker",
    )
    os.kill(killed.process.pid, signal.SIGKILL)
    with frozen(stopped.process.pid):
        journal.note("go")
        assert sum(int(run.output()) for run in others) > 450
    assert int(stopped.output()) > 450
    assert journal.count("sample") < 900
