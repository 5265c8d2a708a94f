"""`stoker.torch.DataLoader` beside torch's own, with the same arguments."""

import inspect
import itertools
import os
import pickle

import numpy as np
import pytest
import torch
from coordination import hang
from torch.utils import data
from torch_datasets import Made, assert_same, noisy

import stoker
from stoker.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize(
    "options", [{"shuffle": True, "generator": lambda: seeded()}, {"sampler": lambda: iter(range(20))}]
)
@pytest.mark.parametrize("taken", [2, 3])
def test_without_workers_no_key_is_drawn_ahead(ours, options, taken):
    def run(cls):
        loader = cls(
            Made(6), 2, **{name: value() if callable(value) else value for name, value in options.items()}
        )
        return [list(itertools.islice(loader, taken)) for _ in range(3)]

    assert_same(run(ours), run(data.DataLoader))


def test_persistent_workers_have_one_iterator(ours):
    def run(cls):
        loader = cls(Made(10), 2, num_workers=1, persistent_workers=True)
        return list(zip(loader, loader, strict=False))

    assert_same(run(ours), run(data.DataLoader))


def test_a_subclass_keeps_its_own_attributes():
    class Moving(DataLoader):
        def __init__(self):
            self.device, self.cluster = "meta", 7
            super().__init__(Made(1))

    loader = Moving()
    assert loader.device == "meta" and next(iter(loader)).is_cpu


def seeded():
    return torch.Generator().manual_seed(11)


class Eager(data.Sampler):
    def __iter__(self):
        return iter(torch.randperm(11).tolist())


ORDERS = {
    "shuffle": {"shuffle": True, "batch_size": 4},
    "generator": {"shuffle": True, "generator": seeded, "batch_size": 4, "drop_last": True},
    "weighted": {"sampler": lambda: data.WeightedRandomSampler(range(1, 12), 20), "batch_size": 3},
    "eager": {"sampler": Eager, "batch_size": None},
    "batches": {"batch_sampler": [[3, 1], [0], [5, 5, 5]]},
}


@pytest.mark.parametrize("options", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize(("count", "persistent"), [(0, False), (2, False), (2, True)])
def test_the_order_and_the_draws_are_torchs(compare, options, count, persistent):
    compare(lambda: Made(11, np.int64), num_workers=count, persistent_workers=persistent, **options)


def test_keys_need_not_be_numbers(compare):
    table = {"a": 1, ("b", 2): 2}
    compare(lambda: table, 1, sampler=lambda: [("b", 2), "a", "a"], batch_size=2, num_workers=2)


def test_a_distributed_sampler_follows_set_epoch(compare):
    compare(
        lambda: Made(20),
        between=lambda loader, epoch: loader.sampler.set_epoch(5 + epoch),
        sampler=lambda: data.DistributedSampler(Made(20), 2, 1),
        batch_size=4,
        num_workers=2,
        persistent_workers=True,
    )


class Scaled(Made):
    factor = 1

    def set_epoch(self, epoch):
        self.factor, self.length = 10**epoch, self.length + 1

    def __getitem__(self, index):
        return index * self.factor


@pytest.mark.parametrize(("count", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_dataset_that_changes_between_epochs(compare, count, persistent):
    change = {"between": lambda loader, epoch: loader.dataset.set_epoch(epoch + 1)}
    compare(lambda: Scaled(4), **change, batch_size=2, num_workers=count, persistent_workers=persistent)


def test_iterators_are_independent(ours):
    loader = ours(Made(6), 2, num_workers=1)
    assert [(a.tolist(), b.tolist()) for a, b in zip(loader, loader, strict=True)][2] == ([4, 5], [4, 5])


def test_augmentations_follow_torchs_seed_and_not_the_workers(ours):
    def run(seed, **options):
        torch.manual_seed(seed)
        loader = ours(Made(8, noisy), 4, **options)
        return [torch.stack([torch.cat(part) for part in zip(*loader, strict=True)][1:]) for _ in range(2)]

    first = run(1)
    assert_same(run(1, num_workers=2), first)
    kept = run(1, num_workers=1, persistent_workers=True)
    assert_same(kept[0], first[0])
    assert len(torch.stack([*first, kept[1], *run(2)]).unique()) == 5 * 3 * 8


def test_worker_init_fn_runs_once_in_each_worker(ours, journal):
    def init(number):
        info = data.get_worker_info()
        assert (info.id, info.num_workers, info.seed) == (number, 3, torch.initial_seed())
        info.dataset.make = lambda index: (number, data.get_worker_info().id, os.getpid())
        journal.note("init", number)
        journal.note("seed", info.seed - number)

    loader = ours(
        Made(20), 2, num_workers=3, worker_init_fn=init, generator=seeded(), persistent_workers=True
    )
    rows = {tuple(row) for _ in range(2) for batch in loader for row in torch.stack(batch, 1).tolist()}
    assert sorted(journal.wait("init", 3)) == [0, 1, 2]
    assert set(journal.wait("seed", 3)) == {
        int(torch.empty((), dtype=torch.int64).random_(generator=seeded()))
    }
    assert all(number == seen for number, seen, _ in rows) and len({row[0] for row in rows}) == len(rows)


def test_the_signature_is_torchs_with_three_more():
    def described(cls):
        return [(p.name, p.default, p.kind) for p in inspect.signature(cls).parameters.values()]

    assert described(DataLoader)[:-3] == described(data.DataLoader)
    assert [name for name, *_ in described(DataLoader)[-3:]] == ["cluster", "device", "key"]


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"persistent_workers": True},
        {"num_workers": -1},
        {"cluster": "nowhere"},
        {"device": "toaster"},
    ],
    ids=str,
)
def test_bad_arguments(options):
    with pytest.raises(ValueError):
        DataLoader(Made(3), **options)


def test_an_error_has_its_own_type_and_the_epoch_goes_on(ours, workers):
    batches = iter(ours(Made(6, lambda i: open("/no/such") if i == 3 else i), 2, num_workers=workers))  # noqa: SIM115
    next(batches)
    with pytest.raises(FileNotFoundError, match="sample 3 of loader 'Made'") as caught:
        next(batches)
    error = caught.value
    assert isinstance(error, stoker.SampleError) and (error.index, error.filename) == (3, "/no/such")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    assert [batch.tolist() for batch in batches] == [[4, 5]]


def test_timeout(ours):
    with pytest.raises(RuntimeError, match=r"timed out after 0\.3 seconds"):
        next(iter(ours(Made(2, lambda i: hang()), num_workers=1, timeout=0.3)))
    assert len(list(ours(Made(5), num_workers=1, timeout=30))) == 5


def test_stats_and_metrics_span_the_epochs(ours):
    loader = ours(Made(4), 2, num_workers=1)
    collector = stoker.metrics.Collector(loader)

    def batches():
        family = next(each for each in collector.collect() if each.name == "stoker_loader_batches")
        return [(sample.labels["loader"], sample.value) for sample in family.samples]

    assert batches() == []
    assert [len(list(loader)) for _ in range(3)] == [2, 2, 2]
    assert batches() == [("Made", 6)] and loader.stats()["epoch"] == 2


def test_a_used_loader_can_be_copied_and_needs_no_close():
    loader = DataLoader(Made(4), 2, num_workers=1, persistent_workers=True)
    next(iter(loader))
    assert [batch.tolist() for batch in pickle.loads(pickle.dumps(loader))] == [[0, 1], [2, 3]]
