"""Promise 4: a batch stays valid and writable while any reference to it, or to a view of it, lives."""

import gc
import os
import threading

import numpy as np
import pytest
from oracle import assert_same, batches_of
from processes import mappings
from sources import Indexed, row

import stoker

SMALL_RING = {"prefetch": 2, "memory": 1 << 18}  # so that a slot released too early is soon written again


def test_kept_batches_outlive_later_epochs_and_the_loader(workers):
    with stoker.Loader(Indexed(200, row), 4, workers=workers, **SMALL_RING) as loader:
        kept = list(loader)
        for batch in loader:
            batch[:] = -1
    del loader
    gc.collect()
    assert_same(kept, batches_of(Indexed(200, row), 4))
    for number, batch in enumerate(kept):
        batch[:] = number
    assert all((batch == number).all() for number, batch in enumerate(kept))


@pytest.mark.parametrize(
    "view",
    [
        lambda batch: batch[1],
        lambda batch: batch.T[::-2],
        lambda batch: batch.view(np.uint8),
        lambda batch: np.frombuffer(batch, np.int32),
        lambda batch: np.from_dlpack(batch),
        memoryview,
    ],
    ids=["row", "strided", "bytes", "frombuffer", "dlpack", "memoryview"],
)
def test_a_view_alone_keeps_its_memory(load, view):
    loader = load(Indexed(200, row), 4, **SMALL_RING)
    kept = [view(batch) for batch in loader]
    loader.close()
    expected = [view(batch) for batch in batches_of(Indexed(200, row), 4)]
    assert_same([np.array(each) for each in kept], [np.array(each) for each in expected])


@pytest.mark.parametrize("collate", ["stack", "pad", "list", list], ids=["stack", "pad", "list", "function"])
def test_one_leaf_alone_stays_valid_and_writable(load, collate):
    def last_array(batch):
        if collate is list:
            return batch[-1][1]
        return batch[1].data[-1] if collate == "pad" else batch[1][-1]

    loader = load(Indexed(120, lambda i: (row(-i), row(i))), 4, collate=collate, **SMALL_RING)
    kept = [last_array(batch) for batch in loader]
    loader.close()
    for array in kept:
        array += 1
    assert_same(kept, [row(i) for i in range(4, 121, 4)])


@pytest.mark.everywhere
def test_keeping_some_batches_and_dropping_others(load):
    loader = load(Indexed(1200, row), 3, **SMALL_RING)
    rng = np.random.default_rng(0)
    kept = {}
    for step, batch in enumerate(loader):
        kept[step] = batch
        if len(kept) > 10:
            victim = rng.choice(list(kept))
            assert (np.arange(3 * victim, 3 * victim + 3) == kept.pop(victim).T).all()
    assert len(kept) == 10


def test_writing_to_a_batch_changes_neither_the_source_nor_the_next_epoch(load, workers):
    data = np.arange(4096 * 8).reshape(8, -1)
    loader = load(Indexed(8, data.__getitem__), None, workers=workers)
    for item in loader:
        item[:] = -1
    assert data.min() == 0
    assert_same(list(loader), list(data))


def test_batches_may_be_dropped_on_other_threads(load):
    for step, batch in enumerate(load(Indexed(400, row), 4, **SMALL_RING)):
        assert batch[:, -1].tolist() == list(range(4 * step, 4 * step + 4))
        held = [batch]
        del batch
        dropper = threading.Thread(target=held.clear)
        dropper.start()
        dropper.join()


@pytest.mark.everywhere
def test_a_batch_survives_refresh_and_a_loaded_state(load):
    loader = load(Indexed(80, row), 4, **SMALL_RING)
    beginning = loader.state_dict()
    kept = list(loader)
    loader.refresh()
    loader.load_state_dict(beginning)
    for batch in loader:
        batch[:] = -1
    assert_same(kept, batches_of(Indexed(80, row), 4))


def test_a_batch_stays_valid_in_a_forked_child_after_the_parent_drops_it(script):
    run = script("""
        loader = stoker.Loader(sources.Indexed(400, sources.row), 4, workers=2, prefetch=2)
        batches = iter(loader)
        for _ in range(10):
            batch = next(batches)
        if not (child := os.fork()):
            journal.wait("parent went on")
            intact = (batch.T == np.arange(36, 40)).all()
            batch[:] = 0
            os._exit(0 if intact else 1)
        for batch in batches:
            pass
        del batch
        loader.close()
        journal.note("parent went on")
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)
    assert run.output() == "0"


def test_a_batch_can_be_the_source_of_another_loader(load):
    first = load(Indexed(200, row), 4, **SMALL_RING)
    batches = iter(first)
    second = load([next(batches) for _ in range(5)][-1], 4, sampler=range(4))
    for batch in batches:
        batch[:] = -1
    first.close()
    assert_same(list(second), [np.stack([row(i) for i in range(16, 20)])])


def test_the_last_reference_releases_the_memory(load):
    before = mappings()
    loader = load(Indexed(64, row), 16)
    view = list(loader)[-1][-1]
    loader.close()
    assert view[0] == 63
    assert mappings() - before
    del view
    assert not mappings() - before


def test_thousands_of_kept_batches_fit_in_256_descriptors(script):
    run = script("""
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with stoker.Loader(sources.Indexed(6000, sources.row), 2, workers=2, memory=1 << 18) as loader:
            kept = list(loader)
            print(len(os.listdir("/proc/self/fd")) < 64)
        print(len(kept), all((batch.T == [2 * i, 2 * i + 1]).all() for i, batch in enumerate(kept)))
    """)
    assert run.output().split() == ["True", "3000", "True"]


def test_a_forked_child_that_drops_its_batches_does_not_free_the_parents(load):
    batches = iter(load(Indexed(200, row), 4, **SMALL_RING))
    kept = [next(batches) for _ in range(5)]
    if not (child := os.fork()):
        kept.clear()
        os._exit(0)
    os.waitpid(child, 0)
    assert_same(kept + list(batches), batches_of(Indexed(200, row), 4))
