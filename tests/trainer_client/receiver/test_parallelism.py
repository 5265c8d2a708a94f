"""How work is spread over executors, and how far it runs ahead."""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, islice

import numpy as np
import pytest
from coordination import wait_until
from oracle import flat
from processes import receivers
from sources import SLOW, EpochAware, Indexed, Noting, pid, row

import stoker


@pytest.mark.parametrize("collate", ["stack", "pad", np.array], ids=["stack", "pad", "function"])
@pytest.mark.long_after_first
def test_four_slow_samples_run_on_four_executors_from_the_first_batch(load, journal, start, collate):
    def sample(index):
        journal.meet(f"batch {index // 4}", 4)
        time.sleep(5 * SLOW)
        return os.getpid()

    loader = load(Indexed(12, sample), 4, workers=4, collate=collate, start=start)
    assert [len(set(batch)) for batch in loader] == [4, 4, 4]


@pytest.mark.parametrize("kind", ["map", "callback"])
def test_other_sources_are_spread_too(load, journal, kind):
    def sample(_):
        journal.meet("running", 3)
        return os.getpid()

    source = stoker.Map(iter("abc"), sample) if kind == "map" else stoker.Callback(sample, length=3)
    assert len(set(flat(load(source, 3, workers=3)))) == 3


def test_tiny_samples_settle_into_whole_batches(load):
    batches = load(Indexed(10**9, pid), 64)
    whole = (len(set(batch)) == 1 for batch in islice(batches, 100, 300))
    assert sum(whole) > 100


def test_no_more_executors_run_than_were_asked_for(load):
    loader = load(Indexed(48, pid, SLOW), 8, workers=3)
    assert len(set(flat(loader) + flat(loader))) == loader.stats()["workers"] == 3


def test_loaders_share_one_receiver_and_one_budget_of_running_executors(load, journal):
    def sample(index):
        journal.note("running", 1)
        time.sleep(SLOW)
        journal.note("running", -1)
        return index

    loaders = [load(Indexed(length, sample), 4, workers=2) for length in (20, 21, 22)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(flat, loaders)) == [list(range(length)) for length in (20, 21, 22)]
    assert max(accumulate(journal.values("running"))) == 2
    assert len(receivers()) == 1


def test_a_busy_loader_does_not_starve_another(load, journal):
    busy = load(Noting(10**6, journal, lambda _: time.sleep(SLOW)), 4, prefetch=1000)
    busy.start_async_prefetch()
    journal.wait("sample", 8)
    assert flat(load(Indexed(40), 4)) == list(range(40))
    assert journal.count("sample") < 2000


def test_start_async_prefetch_returns_at_once_and_works_unattended(load, journal):
    def build():
        journal.wait("released")
        return Noting(100, journal)

    loader = load(stoker.Factory(build), 4, prefetch=3)
    loader.start_async_prefetch()
    loader.start_async_prefetch()
    journal.note("released")
    assert sorted(journal.wait("sample", 12)) == list(range(12))
    assert flat(islice(loader, 10)) == list(range(40))
    assert journal.values("sample").count(0) == 1


def test_blocking_times_out_and_can_be_tried_again(load, journal):
    loader = load(Indexed(4, lambda i: journal.wait("released") and i), 2)
    with pytest.raises(TimeoutError):
        loader.block_till_ready_async_prefetch(timeout=0.1)
    journal.note("released")
    loader.block_till_ready_async_prefetch()
    assert loader.stats()["ready"] >= 1
    assert flat(loader) == [0, 1, 2, 3]


@pytest.mark.parametrize("length", [0, 3])
def test_blocking_returns_for_a_source_shorter_than_the_window(load, workers, length):
    loader = load(Indexed(length), 2, prefetch=10, workers=workers)
    loader.block_till_ready_async_prefetch(timeout=20)
    assert flat(loader) == list(range(length))


def test_prefetch_runs_across_the_end_of_an_epoch_and_is_used(load, journal):
    class Source(EpochAware):
        def __getitem__(self, index):
            journal.note(f"epoch {self.epoch}", index)
            return super().__getitem__(index)

    loader = load(Source(8), 2, prefetch=3)
    list(loader)
    journal.wait("epoch 1", 6)
    loader.set_epoch(1)
    assert flat(loader) == list(range(100, 108))
    assert sorted(journal.values("epoch 1")) == list(range(8))


def test_the_automatic_window_grows_while_executors_idle_behind_a_slow_sample(load, journal):
    def sample(index):
        if index == 20:
            journal.wait("released")
        return index

    loader = load(Noting(10**6, journal, sample), 1, workers=3)
    batches = iter(loader)
    assert flat(islice(batches, 10)) == list(range(10))
    initial = loader.stats()["prefetch"]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(flat, islice(batches, 20))
        try:
            journal.wait("sample", 20 + initial + 1)
        finally:
            journal.note("released")
        assert waiting.result() == list(range(10, 30))
    assert loader.stats()["prefetch"] > initial


def test_stats_count_what_the_trainer_took(load, workers):
    loader = load(Indexed(100, row, SLOW / 5), 4, workers=workers, memory=1 << 24)
    counters = ["batches", "samples", "skipped", "replaced", "repeated", "restarts", "epoch"]
    before = loader.stats()
    assert [before[name] for name in counters] == [0] * 7
    assert before["first_batch_seconds"] is None
    list(islice(loader, 3))
    list(islice(loader, 2))
    stats = loader.stats()
    assert [stats[name] for name in counters] == [5, 20, 0, 0, 0, 0, 1]
    assert stats["bytes"] == pytest.approx(20 * row(0).nbytes, rel=0.01)  # headers may count
    assert (stats["name"], stats["workers"], stats["memory"]) == ("Indexed", workers, 1 << 24)
    assert stats["start"] == ("fork" if workers else "inline")
    assert 0 <= stats["setup_seconds"] <= stats["first_batch_seconds"] < 60
    assert stats["wait_seconds"] > 0
    assert {"prefetch", "ready", "ring_bytes"} <= set(stats)


def test_the_window_refills_as_batches_are_taken(load):
    loader = load(Indexed(10), 2, prefetch=4, steps=math.inf)
    assert len(list(islice(loader, 7))) == 7
    wait_until(lambda: loader.stats()["ready"] == 4, "the window to fill")
    assert loader.stats()["ring_bytes"] > 0
