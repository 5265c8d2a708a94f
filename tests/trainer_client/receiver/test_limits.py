"""Promise 6, first half: queues and the ring have limits, and input beyond the stated limits is refused."""

import itertools
import math
import os

import numpy as np
import psutil
import pytest
from oracle import assert_same, batches_of, flat
from processes import descendants, descriptors, mappings
from sources import Indexed, Noting, row

import stoker

MIB = 1 << 20


def mebibyte(index):
    return np.full(MIB, index % 256, np.uint8)


def nested(depth):
    sample = 1
    for _ in range(depth):
        sample = [sample]
    return sample


@pytest.fixture
def run_another_loader(load):
    """Gives an unconsumed loader every chance to run ahead, and shows that it holds nobody up."""

    def run():
        assert flat(load(Indexed(600), 2)) == list(range(600))

    return run


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_prefetch_bounds_the_work_done_ahead(load, journal, run_another_loader, kind):
    source = Noting(10_000, journal)
    loader = load(source if kind == "indexed" else lambda: (yield from source), 4, prefetch=3)
    loader.block_till_ready_async_prefetch()
    run_another_loader()
    assert journal.count("sample") == 12
    assert (loader.stats()["prefetch"], loader.stats()["ready"]) == (3, 3)


def test_memory_bounds_the_work_done_ahead(load, journal, run_another_loader):
    loader = load(Noting(500, journal, mebibyte), 2, prefetch=100, memory=8 * MIB)
    loader.block_till_ready_async_prefetch()
    run_another_loader()
    assert 2 <= journal.count("sample") <= 8 + 4  # each executor may start a batch before its size is known
    for _ in itertools.islice(loader, 30):
        assert loader.stats()["ring_bytes"] <= loader.stats()["memory"] == 8 * MIB


@pytest.mark.parametrize("kind", ["sampler", "map"])
def test_endless_keys_are_read_only_as_far_as_the_window(load, run_another_loader, kind):
    keys = itertools.count()
    if kind == "sampler":
        loader = load(Indexed(1), 4, sampler=keys, prefetch=3)
    else:
        loader = load(stoker.Map(keys, int), 4, prefetch=3)
    assert flat(itertools.islice(loader, 2)) == list(range(8))
    run_another_loader()
    assert next(keys) <= 4 * (2 + 3 + 2)


def test_the_automatic_window_is_bounded_behind_a_stuck_sample(load, journal):
    def sample(index):
        if index == 0:
            journal.wait("released")
        return mebibyte(index)

    loader = load(Noting(500, journal, sample), 1, memory=16 * MIB)
    with pytest.raises(TimeoutError):
        loader.block_till_ready_async_prefetch(timeout=0.5)
    assert journal.count("sample") <= 20
    journal.note("released")
    assert next(iter(loader))[0, 0] == 0


def test_a_batch_larger_than_memory_is_still_delivered(load):
    assert_same(list(load(Indexed(12, mebibyte), 4, memory=MIB)), batches_of(Indexed(12, mebibyte), 4))


def test_kept_batches_leave_the_rings_budget(load):
    loader = load(Indexed(40, mebibyte), 1, memory=4 * MIB)
    kept = list(loader)
    assert [batch[0, -1] for batch in kept] == list(range(40))
    assert loader.stats()["ring_bytes"] <= 4 * MIB


def test_the_ring_grows_when_batches_do(load):
    source = Indexed(26, lambda i: np.full(4 ** (i // 2), i, np.uint8))
    assert_same(list(load(source, 2)), batches_of(source, 2))


@pytest.mark.parametrize("collate", ["stack", "pad"])
def test_memory_and_descriptors_are_level_over_epochs(load, collate):
    def sample(index):
        return np.ones(MIB // 4 + (collate == "pad") * int(stoker.rng().integers(MIB // 4)), np.uint8)

    def footprint(epochs):
        for _ in range(epochs):
            assert sum(1 for _ in loader) == 10
        pids = [os.getpid(), *descendants()]
        return np.array(
            [(psutil.Process(pid).memory_full_info().pss, len(descriptors(pid))) for pid in pids]
        ).sum(0)

    loader = load(Indexed(40, sample), 4, collate=collate, prefetch=4)
    before = footprint(5)
    memory, open_files = footprint(20) - before
    assert memory < 40 * MIB  # of 200 MiB or more delivered
    assert open_files < 20


def test_nothing_is_put_in_dev_shm(load):
    before = mappings("/dev/shm/")  # multiprocessing keeps the heap of an earlier test, and forks inherit it
    held = {target for _, target in descriptors()}
    loader = load(Indexed(64, row), 8, steps=math.inf)
    kept = list(itertools.islice(loader, 20))
    assert len(kept) == 20
    for pid in [os.getpid(), *descendants()]:
        assert not mappings("/dev/shm/", pid) - before
        assert not {target for _, target in descriptors(pid) if target.startswith("/dev/shm/")} - held


def test_a_source_of_any_length_is_shuffled_in_constant_memory(script):
    run = script("""
        with stoker.Loader(sources.Indexed(10**15), 1000, shuffle=True, workers=2) as loader:
            batch = next(iter(loader))
            print(len(loader), len(set(batch.tolist())), 10**14 < batch.max() < 10**15)
    """)
    assert run.output().split() == [str(10**12), "1000", "True"]


@pytest.mark.parametrize(
    ("sample", "arguments"),
    [
        ("np.broadcast_to(np.uint8(0), 1 << 40)", "batch_size=None"),
        ("np.broadcast_to(np.uint8(0), 1 << 30)", "batch_size=128"),
        ("np.broadcast_to(np.uint8(0), 1 << 30)", "batch_size=128, workers=0"),
        ("np.zeros((1, 1 << 20) if i % 2 else (1 << 20, 1), np.uint8)", "batch_size=2, collate='pad'"),
    ],
    ids=["one sample", "many samples", "inline", "padding"],
)
def test_an_enormous_batch_is_refused_before_it_is_copied(script, sample, arguments):
    run = script(f"""
        with stoker.Loader(sources.Indexed(128, lambda i: {sample}), {arguments}) as loader:
            try:
                next(iter(loader))
            except stoker.SampleError as error:
                print(error)
    """)
    message = run.output()
    assert "limit" in message
    assert "MemoryError" not in message


@pytest.mark.parametrize("sample", [nested(32), [0] * 100_000], ids=["32 levels", "100,000 leaves"])
def test_a_sample_at_the_limits_is_delivered(load, sample):
    assert list(load(Indexed(1, lambda _: sample), None)) == [sample]


@pytest.mark.parametrize(
    ("build", "limit"),
    [
        ("for _ in range(33): sample = [sample]", "32"),
        ("sample = []; sample.append(sample)", "32"),
        ("sample = [0] * 100_001", "100,?000"),
        ("for _ in range(30): sample = [sample] * 4", "100,?000"),
    ],
    ids=["33 levels", "cycle", "100,001 leaves", "shared branches"],
)
def test_a_sample_beyond_the_limits_is_refused(script, build, limit):
    run = script(f"""
        import re
        sample = 1
        {build}
        with stoker.Loader(sources.Indexed(4, lambda i: sample), 2, workers=1) as loader:
            try:
                next(iter(loader))
            except stoker.SampleError as error:
                print(error.index, bool(re.search({limit!r}, str(error))))
    """)
    assert run.output() == "0 True"
