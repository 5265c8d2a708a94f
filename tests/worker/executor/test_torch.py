"""Sources written for torch: its tensors, generators, datasets, samplers and threads."""

import ml_dtypes
import numpy as np
import pytest
import torch
from oracle import assert_same, batches_of, chunks, flat, lists
from sources import SLOW, Indexed, dying_once, row
from torch.utils import data

import stoker


def grid(index):
    return torch.arange(24).reshape(4, 6) + index


def as_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().float().numpy().astype(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


class Tagged(torch.Tensor):
    pass


class Augmented(Indexed):
    def __init__(self, length, fn=int, delay=0.0):
        super().__init__(length, fn, delay)
        self.generator = torch.Generator()
        self.generator.seed()
        self.dropout = torch.nn.Dropout(0.5)

    def __getitem__(self, index):
        super().__getitem__(index)
        own = torch.randn(1, generator=self.generator, dtype=torch.float64)
        return torch.cat([torch.randn(1, dtype=torch.float64), own]), self.dropout(torch.ones(8))


DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "complex64"]
TENSORS = {
    "dtypes": lambda i: [grid(i).to(getattr(torch, name)) for name in DTYPES],
    "layouts": lambda i: [grid(i).T, grid(i)[1:, ::2], grid(i)[0].expand(3, 6), grid(i).bfloat16().T],
    "scalars and empties": lambda i: [torch.tensor(i), torch.tensor(i).bfloat16(), torch.zeros(0, 2)],
    "lazy views": lambda i: [(grid(i) * 1j).conj(), (grid(i) * 1j).conj().imag],
    "requires grad": lambda i: [grid(i).float().requires_grad_() * 2],
    "changing dtype": lambda i: [grid(i).to(torch.float32 if i % 13 == 0 else torch.int32)],
}


@pytest.mark.parametrize("kind", TENSORS)
def test_tensors_arrive_as_numpy_arrays(load, workers, kind):
    expected = batches_of(Indexed(60, lambda i: [as_numpy(each) for each in TENSORS[kind](i)]), 4)
    assert_same(list(load(Indexed(60, TENSORS[kind]), 4, workers=workers, prefetch=2)), expected)


def test_tensors_and_arrays_mix_in_a_batch(load):
    source = Indexed(60, lambda i: grid(i) if i % 3 else grid(i).numpy())
    assert_same(list(load(source, 4)), batches_of(Indexed(60, lambda i: grid(i).numpy()), 4))


def test_tensors_are_padded(load):
    (batch,) = load(Indexed(2, lambda i: torch.ones(i + 1, dtype=torch.bfloat16)), 2, collate="pad")
    assert_same(batch.data, np.array([[1, 0], [1, 1]], ml_dtypes.bfloat16))


def test_tensor_subclasses_and_sparse_tensors_travel_whole(load, workers):
    source = Indexed(2, lambda i: (grid(i).as_subclass(Tagged), grid(i).to_sparse()))
    ((tagged, sparse),) = load(source, 2, workers=workers)
    assert [type(each) for each in tagged] == [Tagged, Tagged]
    assert torch.equal(tagged[1], grid(1))
    assert torch.equal(sparse[1].to_dense(), grid(1))


@pytest.mark.parametrize("delay", [0, SLOW])
def test_a_collate_function_gets_tensors_even_from_a_reused_buffer(load, delay):
    buffer = torch.zeros(3, dtype=torch.bfloat16)
    loader = load(Indexed(24, buffer.fill_, delay), 6, collate=torch.stack, workers=3)
    assert_same(list(loader), batches_of(Indexed(24, lambda i: np.full(3, i, ml_dtypes.bfloat16)), 6))


def test_a_tensor_made_from_a_batch_keeps_its_memory(load):
    kept = [torch.from_numpy(batch)[1] for batch in load(Indexed(200, row), 4, prefetch=2)]
    assert [each[-1].item() for each in kept] == list(range(1, 200, 4))


@pytest.mark.parametrize(("batch_size", "delay"), [(4, SLOW / 2), (40, 0)])
def test_torchs_generators_are_seeded(load, journal, batch_size, delay):
    before = torch.get_rng_state()
    inline = load(Augmented(80), batch_size, workers=0)
    expected = list(inline) + list(inline)
    assert torch.equal(torch.get_rng_state(), before)
    loader = load(Augmented(80, dying_once(journal, 42), delay), batch_size, workers=3)
    assert_same(list(loader) + list(loader), expected)
    assert len(np.unique([draws for draws, _ in expected])) == 2 * 2 * 80


@pytest.mark.long
def test_torch_is_seeded_and_single_threaded_when_only_a_spawned_source_imports_it(load):
    def build():
        import torch

        return Indexed(8, lambda _: (torch.rand(2), torch.get_num_threads()))

    spawned = list(load(stoker.Factory(build), 4, start="spawn"))
    inline = load(stoker.Factory(build), 4, workers=0)
    assert_same([draws for draws, _ in spawned], [draws for draws, _ in inline])
    assert flat(threads for _, threads in spawned) == [1] * 8


def test_executors_compute_on_one_thread_after_the_trainer_used_many(load):
    threads = torch.get_num_threads()
    assert torch.ones(1 << 22).sum() == 1 << 22  # starts OpenMP's pool, which a fork does not carry over
    ((sums, counts),) = load(Indexed(2, lambda _: (torch.ones(1 << 22).sum(), torch.get_num_threads())), 2)
    assert (sums.tolist(), counts.tolist()) == ([1 << 22] * 2, [1, 1])
    assert torch.get_num_threads() == threads


def test_torchs_datasets_are_sources(load):
    class Counting(data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

    subset = data.Subset(data.TensorDataset(torch.arange(10)), [7, 2, 5])
    assert [batch[0].tolist() for batch in load(subset, 2)] == [[7, 2], [5]]
    assert lists(load(Counting(), 2)) == chunks(range(5), 2)


def test_a_distributed_sampler_gives_torchs_order_in_each_epoch(load):
    def sampler():
        return data.DistributedSampler(range(30), num_replicas=2, rank=1, seed=4)

    loader, reference = load(Indexed(30), 4, sampler=sampler()), sampler()
    for epoch in range(3):
        loader.set_epoch(epoch)
        reference.set_epoch(epoch)
        assert lists(loader) == chunks(reference, 4)


def test_the_shard_comes_from_torch_distributed_before_the_environment(load, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises((TypeError, ValueError), match="shard"):
        load(Indexed(8), 2, workers=0)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert lists(load(Indexed(8), 2, shard="auto", workers=0)) == [[2, 3], [6, 7]]
