"""IterableDatasets and DataPipes under `stoker.torch.DataLoader`, beside torch's own."""

import os
import threading

import pytest
import torch
from torch.utils.data.datapipes.iter import IterableWrapper
from torch_datasets import ShuffledAlike, Split, give_stretch

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Counting(Split):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return ((self.passes, *item) for item in super().__iter__())


STREAMS = {
    "inline": (lambda: Split(7), {"batch_size": 3}),
    "short ends": (lambda: Split(17), {"batch_size": 4, "num_workers": 3}),
    "an idle worker": (lambda: Split(4), {"batch_size": None, "num_workers": 3}),
    "drop_last": (lambda: Split(17), {"batch_size": 4, "num_workers": 2, "drop_last": True}),
    "init": (lambda: Split(11, False), {"batch_size": 2, "num_workers": 3, "worker_init_fn": give_stretch}),
    "kept": (lambda: Counting(9), {"batch_size": 2, "num_workers": 2, "persistent_workers": True}),
    "own generator": (lambda: ShuffledAlike(True), {"batch_size": 3, "num_workers": 2}),
    "kept generator": (lambda: ShuffledAlike(True), {"num_workers": 2, "persistent_workers": True}),
    "global generator": (lambda: ShuffledAlike(False), {"batch_size": 3, "num_workers": 2}),
}


@pytest.mark.parametrize(("make", "options"), STREAMS.values(), ids=STREAMS)
def test_iterable_datasets(compare, make, options):
    compare(make, **options)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("transport", ["tcp"])
@pytest.mark.long
def test_on_a_cluster(compare, caplog):
    """Five streams share four executors, which the second epoch finds warm."""
    caplog.set_level("INFO", "stoker")
    compare(lambda: Split(23, False), batch_size=2, num_workers=5, worker_init_fn=give_stretch)
    assert "warm" in caplog.text


def test_a_persistent_worker_is_not_replaced_by_one_that_has_forgotten(ours):
    class Dying(Counting):
        def __iter__(self):
            if self.passes:
                os._exit(1)
            return super().__iter__()

    loader = ours(Dying(2), 2, num_workers=1, persistent_workers=True)
    assert len(list(loader)) == 1
    with pytest.raises(RuntimeError, match="persistent worker 0 has died"):
        list(loader)


@pytest.mark.long
@pytest.mark.parametrize(("transport", "start"), [("embedded", "spawn"), ("ipc", "cluster")])
def test_workers_that_are_not_forked_share_a_tensor_or_say_that_they_do_not(ours, caplog, start):
    dataset = Split(5)
    dataset.epoch = torch.zeros(()).share_memory_()
    loader = ours(dataset, 2, num_workers=2, multiprocessing_context="spawn", persistent_workers=True)
    assert [numbers.tolist() for numbers, _ in loader] == [[0, 1], [3, 4], [2]]
    assert loader.stats()["start"] == start
    assert ("dataset.epoch is in shared memory" in caplog.text) == (start == "cluster")


def pipe():
    numbers = IterableWrapper(range(30)).shuffle(buffer_size=8)
    return numbers.concat(IterableWrapper(range(30, 40)).shuffle()).sharding_filter().map(abs)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "num_workers": 2},
        {"shuffle": False, "num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
    ],
    ids=str,
)
def test_datapipes(compare, options):
    compare(pipe, batch_size=4, **options)


def test_a_datapipe_is_never_pickled(ours):
    rows = IterableWrapper([(number, threading.Lock()) for number in range(20)], deepcopy=False)
    shuffled = rows.shuffle().sharding_filter().map(next_to_the_lock)
    numbers = torch.cat(list(ours(shuffled, 4, shuffle=True, num_workers=2))).tolist()
    assert sorted(numbers) == list(range(20)) != numbers


def next_to_the_lock(row):
    return row[0]
