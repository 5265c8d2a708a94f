"""The corners of torch's DataLoader that programs rely on."""

import contextlib
import itertools
import json
import pickle
import secrets
import sys
import typing
import warnings

import pytest
import torch
from processes import alive
from sources import pid
from torch.utils import data
from torch_datasets import Made

import stoker
from stoker.torch import DataLoader, state

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def test_it_is_generic():
    class Typed(DataLoader[int]):
        pass

    assert typing.get_args(DataLoader[int]) == (int,) and list(Typed([5])) == [5]


@pytest.mark.parametrize("persistent", [True, False])
def test_shutdown_workers_ends_them_and_the_next_epoch_has_new_ones(ours, persistent):
    loader = ours(Made(4, pid), None, num_workers=1, persistent_workers=persistent)
    batches = iter(loader)
    first = next(batches)
    (loader._iterator if persistent else batches)._shutdown_workers()
    assert not alive(first)
    assert len(pids := list(loader)) == 4 and first not in pids


class Streaming(data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return map(self.make, range(data.get_worker_info().id, 20, 2))


@pytest.mark.parametrize("shape", ["batches", "items", "streams"])
class TestOutOfOrder:
    @pytest.fixture
    def make(self, ours, journal, shape):
        def sample(index):
            if index == 0:
                journal.wait("go on")
            return index

        dataset = Streaming(sample) if shape == "streams" else Made(20, sample)
        return lambda **options: ours(dataset, None if shape == "items" else 1, num_workers=2, **options)

    def first_five(self, loader):
        batches = iter(loader)
        taken = list(map(int, itertools.islice(batches, 5)))
        assert 0 not in taken
        return batches, taken

    @pytest.mark.parametrize("transport", ["embedded", pytest.param("tcp", marks=pytest.mark.long)])
    def test_a_slow_batch_holds_up_no_other(self, make, journal):
        loader = make(in_order=False)
        batches, taken = self.first_five(loader)
        journal.note("go on")
        assert sorted([*taken, *map(int, batches)]) == sorted(map(int, loader)) == list(range(20))

    @pytest.mark.parametrize("back", [0, 1], ids=["as saved", "moved back"])
    def test_a_resumed_epoch_gives_the_rest(self, make, journal, back):
        loader, resumed = make(in_order=False), make(in_order=bool(back))
        _, taken = self.first_five(loader)
        resumed.load_state_dict(json.loads(json.dumps(state.moved_back(loader.state_dict(), back))))
        journal.note("go on")
        assert sorted([*taken[: 5 - back], *map(int, resumed)]) == list(range(20))


@pytest.mark.parametrize("in_order", [True, False])
def test_ctrl_c_at_any_line_of_next_loses_no_batch(ours, in_order):
    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(("/iterator.py", "/collation.py", "/counters.py")):
            return None
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return trace

    loader = ours(Made(400), None, num_workers=2, in_order=in_order)
    batches, taken = iter(loader), []
    for count in range(80):  # noqa: B007
        taken.append(next(batches))
        lines = itertools.count()
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(trace)
            taken.append(next(batches))
        sys.settrace(None)
        assert loader._bookmark.place.count == len(taken)
    assert 80 < len(taken) < 150
    assert sorted([*taken, *batches]) == list(range(400))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_empty_batch_goes_to_the_collate(ours, workers):
    batches = [[0, 1], [], [2], []]
    for make in data.DataLoader, ours:
        assert list(make(Made(4), batch_sampler=batches, collate_fn=list, num_workers=workers)) == batches


class Understated(data.IterableDataset):
    def __len__(self):
        return 2

    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize(
    ("dataset", "options", "words"),
    [
        (Made(2), {"pin_memory": True}, "'pin_memory' argument is set as true"),
        (Made(2), {"pin_memory": True, "pin_memory_device": "cuda"}, "pin_memory_device is deprecated"),
        (Understated(), {}, "was reported to be 2"),
    ],
)
def test_it_warns_where_torch_does(ours, monkeypatch, dataset, options, words):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    for make in data.DataLoader, ours:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loader = make(dataset, **options)
            len(loader), list(loader)
        assert any(words in str(each.message) for each in caught)


def test_a_gradient_that_is_cut_off_is_warned_of(ours, caplog):
    weight = torch.ones(1, requires_grad=True)
    list(ours(Made(2, lambda index: weight * index), 2))
    assert "requires a gradient" in caplog.text


def test_an_iterator_is_not_pickled(ours):
    with pytest.raises(NotImplementedError):
        pickle.dumps(iter(ours(Made(2))))


def test_profilers_see_it(ours):
    with torch.profiler.profile() as profile:
        list(ours(Made(2)))
    assert any(event.name.startswith("enumerate(DataLoader)") for event in profile.events())


def test_stack_and_pad_give_tensors(ours):
    (batch,) = ours([{"ids": [1]}, {"ids": torch.tensor([2, 3])}], 2, collate_fn=stoker.Pad(9))
    assert torch.equal(batch["ids"].data, torch.tensor([[1, 9], [2, 3]]))


class Shifted(Made):
    def __init__(self):
        super().__init__(2)
        self.shift = torch.zeros((), dtype=int).share_memory_()

    def __getitem__(self, index):
        return index + int(self.shift)


@pytest.mark.long
def test_a_shared_tensor_is_shared_under_spawn(ours, caplog):
    loader = ours(Shifted(), None, num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
    assert list(loader) == [0, 1]
    loader.dataset.shift += 10
    assert list(loader) == [10, 11] and not caplog.text


class Stamped(Made):
    def __init__(self):
        super().__init__(1)
        self.stamp, self.seed = secrets.randbits(60), 0

    def set_epoch(self, epoch):
        self.seed = epoch

    def __getitem__(self, index):
        return self.stamp, self.seed


@pytest.mark.long
@pytest.mark.parametrize("transport", ["ipc"])
def test_a_key_keeps_a_job_warm_but_not_across_epochs_that_the_user_sets(ours):
    first, second = (ours(Stamped(), None, key="stamped") for _ in range(2))
    assert list(first) == list(second) == [[first.dataset.stamp, 0]]
    second.dataset.set_epoch(1)
    assert list(second) == [[second.dataset.stamp, 1]]
