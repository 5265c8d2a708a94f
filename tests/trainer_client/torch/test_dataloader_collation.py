"""The batches of `stoker.torch.DataLoader` have the types that torch's have."""

import collections
import types

import numpy as np
import pytest
import torch
from torch.utils import data
from torch_datasets import Made, Point, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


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


@pytest.mark.parametrize(("make", "error"), [(torch.ones, RuntimeError), (lambda i: None, TypeError)])
def test_what_torch_cannot_collate(ours, make, error):
    for cls in data.DataLoader, ours:
        with pytest.raises(error):
            list(cls(Made(4, make), 2))


@pytest.mark.filterwarnings("ignore:.*pin_memory.* no accelerator")
def test_pin_memory_needs_no_gpu(compare):
    """`make test-lowest` runs this under a torch that has no torch.accelerator."""
    compare(lambda: Made(4), 1, batch_size=2, pin_memory=True)
