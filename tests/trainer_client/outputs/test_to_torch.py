"""`to="torch"` on the host, and what is said when a device is not there."""

import collections
import dataclasses
import sys

import ml_dtypes
import numpy as np
import processes
import pytest
import torch
from torch.nn.utils import rnn
from torch_datasets import Made, Point, assert_same

import stoker


def in_the_ring(tensor):
    ranges = [line.split()[0].split("-") for line in processes.mappings("memfd:stoker-ring")]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in ranges)


@pytest.mark.everywhere
def test_tensors_lie_in_the_ring_and_are_the_users(load):
    with load(Made(64, lambda index: np.full(5000, index)), 4, to="torch", prefetch=2) as loader:
        kept = [batch[:, :2] for batch in loader]
        assert all(map(in_the_ring, kept))
        assert len(list(loader)) == 16
    kept[0] += 1
    assert torch.cat(kept)[:, 1].tolist() == [1, 2, 3, 4, *range(4, 64)]


@dataclasses.dataclass(frozen=True)
class Record:
    value: object


def test_numbers_become_tensors_and_all_else_stays(load, workers):
    def sample(index):
        half = np.array([index], ml_dtypes.bfloat16)
        return {
            "point": Point(half, "a"),
            "record": Record(index / 2),
            "texts": np.array(["x"]),
            "no": np.ones(0),
        }

    *_, batch = load(Made(12, sample), 2, to="torch", device="cpu", workers=workers)
    assert_same(batch["point"], Point(torch.tensor([[10], [11]], dtype=torch.bfloat16), ["a", "a"]))
    assert_same(batch["record"].value, torch.tensor([5, 5.5], dtype=torch.float64))
    assert_same(batch["texts"], np.array([["x"], ["x"]]))
    assert_same(batch["no"], torch.ones(2, 0, dtype=torch.float64))


def test_other_collates(load):
    ragged = [np.arange(length, dtype=">i4") for length in (1, 2)]
    (padded,) = load(ragged, 2, collate="pad", to="torch", workers=0)
    assert_same(
        padded, stoker.Padded(torch.tensor([[0, 0], [0, 1]], dtype=torch.int32), torch.tensor([[1], [2]]))
    )
    (listed,) = load(ragged, 2, collate="list", to="torch", workers=0)
    assert_same(listed, [torch.arange(length, dtype=torch.int32) for length in (1, 2)])


def test_all_that_can_move_goes_to_the_device(load):
    def collate(samples):
        return collections.UserDict(ids=torch.tensor(samples)), rnn.pack_sequence([torch.ones(2)])

    ((mapping, packed),) = load(range(2), 2, collate=collate, to="torch", device="meta", workers=0)
    assert mapping["ids"].is_meta and packed.data.is_meta and packed.batch_sizes.tolist() == [1, 1]


def test_a_dtype_that_torch_lacks_names_its_batch(load):
    batches = iter(load([np.ones(2), np.ones(2, np.longdouble), np.ones(2)], to="torch", workers=0))
    next(batches)
    with pytest.raises(stoker.SampleError, match=r"sample 1 .* holds an array of float128\[1, 2\]"):
        next(batches)
    assert len(list(batches)) == 1


def test_a_gpu_that_is_not_there(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(stoker.DeviceError, match=r"CUDA GPU that is not there.*CUDA_VISIBLE_DEVICES is ''"):
        stoker.Loader(range(3), to="torch", device="cuda:63")
    with pytest.raises(stoker.DeviceError):
        stoker.torch.DataLoader(range(3), device=63)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(stoker.DeviceError, match="cuda12 or cuda13"):
        stoker.Loader(range(3), to="cupy")
    with pytest.raises(TypeError, match="device"):
        stoker.Loader(range(3), to="torch", device=[0])
