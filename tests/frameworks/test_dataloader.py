"""`stoker.torch.DataLoader` beside torch's own, with the same arguments."""

import collections
import inspect
import itertools
import os
import pickle
import threading
import types

import numpy as np
import pytest
import torch
from coordination import hang
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper
from torch_datasets import Made, Point, ShuffledAlike, Split, assert_same, give_stretch, noisy

import stoker
from stoker.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def epochs(cls, make_dataset, count=2, between=lambda loader, epoch: None, **options):
    """With the global generator's next draw, which shows that both have drawn as often."""
    torch.manual_seed(3)
    made = {name: value() if name in ("generator", "sampler") else value for name, value in options.items()}
    loader = cls(make_dataset(), **made)
    seen = []
    for epoch in range(count):
        between(loader, epoch)
        batches = iter(loader)
        seen += [torch.rand(1), list(batches)]
    return seen, torch.rand(1)


@pytest.fixture
def compare(ours):
    def run(*args, **options):
        assert_same(epochs(ours, *args, **options), epochs(data.DataLoader, *args, **options))

    return run


class Tagged(torch.Tensor):
    pass


def plain(i):
    return (
        {"image": torch.full((3, 40, 40), i, dtype=torch.uint8), "id": f"n{i}", "more": [i, i / 2, i > 3]},
        Point(np.arange(3, dtype=np.int16) + i, b"x"),
        collections.OrderedDict(half=torch.tensor([i], dtype=torch.bfloat16), none=()),
        np.float32(i),
        np.bool_(i % 2),
        torch.tensor(i),
        torch.arange(6).reshape(2, 3).T * i,
        str(i),
        ["a", "b"],
    )


def unusual(i):
    return (
        collections.UserDict(x=i),
        collections.defaultdict(list, x=[i]),
        collections.deque([i, 2.0]),
        range(i, i + 2),
        torch.tensor([i]).as_subclass(Tagged),
    )


SAMPLES = {
    "plain": plain,
    "unusual": unusual,
    "string": str,
    "changing": lambda i: (
        torch.tensor([i], dtype=torch.int32 if i % 7 else torch.float16),
        i if i % 9 else 0.5,
    ),
}


@pytest.mark.parametrize("make", SAMPLES.values(), ids=SAMPLES)
def test_default_collation(ours, workers, make):
    """Long enough that later batches are written in place."""
    dataset = Made(61, make)
    assert_same(list(ours(dataset, 4, num_workers=workers)), list(data.DataLoader(dataset, 4)))


def test_plain_samples_take_one_copy(ours, monkeypatch):
    stacked = []
    monkeypatch.setattr(torch, "stack", lambda *a, real=torch.stack, **k: stacked.append(1) or real(*a, **k))
    assert len(list(ours(Made(40, plain), 4))) == 10
    calls = len(stacked)
    data.default_collate([plain(0)])
    assert calls == len(stacked) - calls  # those of the first batch alone


def test_a_librarys_rules_are_followed(compare, monkeypatch):
    rules = data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(rules, Point, lambda batch, collate_fn_map: len(batch))
    compare(lambda: Made(30, lambda i: [Point(i, "a"), i]), 1, batch_size=2, num_workers=2)


def mixed_collate(samples):
    worker = data.get_worker_info()
    batch = data.default_collate(samples)
    return types.SimpleNamespace(n=worker and worker.num_workers), np.array(samples), (batch, len(samples))


def test_a_collate_fn_decides_the_types(compare, workers):
    compare(lambda: Made(9), 1, batch_size=4, collate_fn=mixed_collate, num_workers=workers)


def test_default_collate_stays_out_of_shared_memory(ours):
    loader = ours(
        Made(4, torch.tensor), 4, num_workers=1, collate_fn=lambda b: data.default_collate(b).is_shared()
    )
    assert list(loader) == [False]


class Columns(Made):
    def __getitems__(self, keys):
        return {"keys": np.array(keys)}


def test_getitems_goes_to_the_collate_as_it_is(compare, workers):
    compare(
        lambda: data.Subset(Columns(9), range(1, 8)), 1, batch_size=3, collate_fn=dict, num_workers=workers
    )


class Rows(Made):
    def __getitems__(self, keys):
        return torch.arange(16).reshape(4, 4)[keys]


def test_getitems_gets_the_batch_samplers_own_object(compare):
    compare(lambda: Rows(4), 1, batch_sampler=[*torch.arange(4).split(2), (1, 2), []], collate_fn=abs)


def test_a_collates_memory_format_is_kept(ours):
    images = torch.arange(48.0).reshape(2, 3, 2, 4).contiguous(memory_format=torch.channels_last)
    (batch,) = ours(Made(1), collate_fn=lambda samples: images)
    assert batch.stride() == images.stride() and torch.equal(batch, images)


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


def test_spawned_workers(ours, caplog):
    dataset = Split(5)
    dataset.epoch = torch.zeros(()).share_memory_()
    loader = ours(dataset, 2, num_workers=2, multiprocessing_context="spawn", persistent_workers=True)
    assert [numbers.tolist() for numbers, _ in loader] == [[0, 1], [3, 4], [2]]
    assert loader.stats()["start"] == "spawn" and "dataset.epoch is in shared memory" in caplog.text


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


def test_the_signature_is_torchs_with_two_more():
    def described(cls):
        return [(p.name, p.default, p.kind) for p in inspect.signature(cls).parameters.values()]

    assert described(DataLoader)[:-2] == described(data.DataLoader)
    assert [name for name, *_ in described(DataLoader)[-2:]] == ["cluster", "device"]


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


@pytest.mark.parametrize(("make", "error"), [(torch.ones, RuntimeError), (lambda i: None, TypeError)])
def test_what_torch_cannot_collate(ours, make, error):
    for cls in data.DataLoader, ours:
        with pytest.raises(error):
            list(cls(Made(4, make), 2))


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
