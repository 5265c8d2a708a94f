"""The order of copies, kernels and reuse, on a simulated GPU. test_gpu.py has the same on a real one."""

import io
import itertools
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from simulated_gpu import Gpu, Stream
from torch.utils.data import default_collate
from torch_datasets import Made

import stoker
from stoker.outputs.staging import MAX_RUNNING
from stoker.outputs.stretches import MAX_BYTES, MIN_ARRAYS

SIZE = 10_000


def image(index):
    return np.full(SIZE, index, np.int32), index, f"n{index}"


@pytest.fixture(params=["torch", "cupy"])
def simulate(request, monkeypatch, load):
    """Gives a simulated GPU, and a function that makes loaders for it."""

    def build(**behaviour):
        gpu = Gpu(**behaviour)
        monkeypatch.setitem(sys.modules, "cupy", None)
        if "cupy" in request.param:
            gpu.as_cupy(monkeypatch)
        if "torch" in request.param:
            gpu.as_torch(monkeypatch)
        to = request.param.split()[0]
        return gpu, lambda *args, **options: load(*args, to=to, device="cuda", **options)

    yield build
    sys.modules.pop("stoker.outputs.to_cupy", None)
    if module := sys.modules.get("stoker.outputs.to_torch"):
        module._side_stream.cache_clear()


def train(gpu, batches, *, synchronise=False):
    """What the kernels of a loop read, whose host never looks at a batch and drops each at once."""
    stream, results = gpu.entered[-1], []
    for batch in batches:
        results.append((gpu.read_later(batch[0]), gpu.read_later(batch[1]), batch[2]))
        del batch
        if synchronise:
            stream.run()
    stream.run()
    seen = []
    for (images,), (labels,), names in results:
        assert (images == labels[:, None]).all() and list(names) == [f"n{label}" for label in labels]
        seen += labels.tolist()
    return seen


def test_slots_are_not_reused_under_a_slow_copy(simulate):
    gpu, load = simulate()
    loader = load(Made(120, image), 2, prefetch=2)
    assert train(gpu, loader) == list(range(120))
    stats = loader.stats()
    assert gpu.registrations < 20 and gpu.host_waits >= 60 - MAX_RUNNING
    assert 0 < stats["device_wait_seconds"] <= stats["wait_seconds"]


def test_a_kernel_waits_for_its_copy_and_the_host_for_nothing(simulate):
    gpu, load = simulate()
    loader = load(Made(60, image), 2, prefetch=2)
    assert train(gpu, loader, synchronise=True) == list(range(60))
    assert gpu.host_waits == 0 and gpu.allocated < 20 and gpu.staged_bytes < 2 * SIZE


@pytest.mark.parametrize("simulate", ["torch with cupy"], indirect=True)
def test_cupy_pins_for_torch_where_it_is_installed(simulate, monkeypatch):
    gpu, load = simulate()
    monkeypatch.delattr(torch.cuda, "cudart")
    assert train(gpu, load(Made(20, image), 2)) == list(range(20)) and gpu.registrations


@pytest.mark.parametrize("own_stream", [False, True])
def test_device_memory_is_not_reused_under_a_slow_kernel(simulate, own_stream):
    gpu, load = simulate(eager_copies=True)
    loader = load(Made(60, image), 2)
    loader.block_till_ready_async_prefetch()
    with Stream(gpu) if own_stream else gpu.entered[-1]:
        assert train(gpu, loader) == list(range(60))
    assert gpu.host_waits == 0


def test_a_batch_outlives_its_loader_under_a_slow_kernel(simulate):
    gpu, load = simulate(eager_copies=True)
    with load(Made(2, image), 2) as first:
        (batch,) = first
    assert not gpu.registered
    result = gpu.read_later(batch[0])
    del batch
    assert len(list(load(Made(8, lambda index: image(index + 5)), 2))) == 4
    gpu.entered[-1].run()
    assert result[0][:, 0].tolist() == [0, 1]


def test_copies_start_a_step_ahead_and_late_ones_are_named(simulate, monkeypatch):
    # The run is so short that losing the core once, in next(), would make unpacking its limit.
    monkeypatch.setattr("stoker.reporting.bottleneck._OWN_SECONDS", 1.0)
    gpu, load = simulate()
    loader = load(Made(20, image), 2, prefetch=10)
    loader.block_till_ready_async_prefetch()
    assert gpu.side.queue and loader.stats()["batches"] == 0
    for batch in itertools.islice(loader, 9):
        gpu.read_later(batch[0])
        gpu.entered[-1].run()
        assert gpu.side.queue
    assert loader.stats()["limit"] == "device"


@pytest.mark.parametrize("simulate", ["torch"], indirect=True)
def test_a_copy_made_during_evaluation_can_be_trained_on(simulate):
    _, load = simulate(eager_copies=True)
    loader = load(Made(2, image), 2)
    with torch.inference_mode():
        loader.block_till_ready_async_prefetch()
    assert not next(iter(loader))[0].is_inference()


def test_a_copy_made_ahead_counts_for_nothing(simulate):
    gpu, load = simulate()
    loader = load(Made(40, image), 2, prefetch=4)
    for _ in range(5):
        loader.set_epoch(0)
        loader.block_till_ready_async_prefetch()
        assert train(gpu, itertools.islice(loader, 3)) == list(range(6))
    loader.load_state_dict(loader.state_dict())
    loader.refresh()
    assert train(gpu, loader) == list(range(6, 40))
    loader.close()
    assert not gpu.registered


def test_a_slot_that_lost_its_pages_is_registered_again(simulate):
    def growing_and_shrinking(index):
        return (
            np.full((1, SIZE * (1, 5, 25)[index // 4 % 3]), index, np.int32),
            np.array([index]),
            [f"n{index}"],
        )

    gpu, load = simulate()
    loader = load(Made(60, growing_and_shrinking), None, memory=1_500_000)
    assert train(gpu, loader, synchronise=True) == list(range(60))
    assert gpu.registrations > len(gpu.registered)


def test_what_stays_on_the_host_is_not_registered_memory(simulate):
    gpu, load = simulate()
    source = Made(8, lambda index: (np.full(SIZE, index).reshape(100, -1).T, np.array([f"n{index}"])))
    for numbers, names in load(source, 2):
        assert type(names) is np.ndarray and not gpu.is_registered(names.ctypes.data)
        assert gpu.read_later(numbers) == []
    assert gpu.registered


def test_a_ring_that_cannot_be_pinned_costs_a_copy(simulate, caplog):
    gpu, load = simulate(can_register=False)
    assert train(gpu, load(Made(20, image), 2)) == list(range(20))
    assert caplog.text.count("cannot pin the ring") == 1


def test_an_error_comes_at_its_turn(simulate):
    gpu, load = simulate()
    loader = load(Made(8, lambda index: image(index) if index != 4 else 1 / 0), 2, prefetch=4)
    loader.block_till_ready_async_prefetch()
    batches = iter(loader)
    assert train(gpu, itertools.islice(batches, 2)) == [0, 1, 2, 3]
    with pytest.raises(stoker.SampleError, match="sample 4"):
        next(batches)
    assert train(gpu, batches) == [6, 7]


def test_a_second_gpu_is_not_there(simulate):
    _, load = simulate()
    with pytest.raises(stoker.DeviceError, match="sees only 1"):
        stoker.Loader(range(3), to=load(range(3), workers=0)._reader.options.to, device="cuda:1")


@pytest.mark.parametrize("simulate", ["torch"], indirect=True)
@pytest.mark.parametrize("collate_fn", [None, lambda samples: default_collate(samples)])
def test_the_dataloader_copies_from_the_ring_too(simulate, ours, collate_fn):
    gpu, _ = simulate()
    loader = ours(Made(40, image), 2, num_workers=2, device="cuda", collate_fn=collate_fn)
    assert train(gpu, loader) == list(range(40))
    assert gpu.registrations and not gpu.registered and gpu.staged_bytes < 2 * SIZE


def fields(count, size, dtypes=(np.float32,)):
    """Samples of `count` arrays of each dtype, in turns. No two arrays are alike."""

    def sample(index):
        numbers = np.random.default_rng(index).integers(100, size=(count, len(dtypes), size))
        return [row.astype(dtype) for rows in numbers for row, dtype in zip(rows, dtypes, strict=True)]

    return sample


def blocks_of(batch):
    on_torch = isinstance(batch[0], torch.Tensor)
    return len({leaf.untyped_storage().data_ptr() if on_torch else leaf.data.mem.ptr for leaf in batch})


def assert_kernels_read(gpu, batches, expected):
    results = [[gpu.read_later(leaf) for leaf in batch] for batch in batches]
    gpu.entered[-1].run()
    for batch, wanted in zip(results, expected, strict=True):
        for (seen,), array in zip(batch, wanted, strict=True):
            assert seen.dtype == array.dtype and np.array_equal(seen, array)


@pytest.mark.parametrize(
    ("sample", "copies"),
    [
        pytest.param(fields(100, 50), 1, id="many"),
        pytest.param(fields(MIN_ARRAYS, 3), 1, id="a slot too small to pin"),
        pytest.param(fields(20, 51, (bool, ml_dtypes.bfloat16, np.int64, np.complex128)), 4, id="dtypes"),
        pytest.param(fields(96, MAX_BYTES // 32 // 8), 3, id="a long stretch"),
        pytest.param(fields(MIN_ARRAYS - 1, 50), MIN_ARRAYS - 1, id="few"),
        pytest.param(fields(20, MAX_BYTES // 8 // 8), 20, id="large"),
    ],
)
def test_many_small_arrays_share_a_copy(simulate, sample, copies):
    gpu, load = simulate()
    expected = [list(map(np.stack, zip(sample(n), sample(n + 1), strict=True))) for n in range(0, 24, 2)]
    assert_kernels_read(gpu, load(Made(24, sample), 2, prefetch=2, steps=12), expected)
    assert gpu.copies in (12 * copies, 13 * copies)  # the next epoch's first batch may have begun


def test_one_of_many_small_arrays_keeps_its_memory_under_a_slow_kernel(simulate):
    gpu, load = simulate(eager_copies=True)
    sample = fields(100, 50)
    with Stream(gpu):
        last = ([batch[-1]] for batch in load(Made(20, sample), None))
        assert_kernels_read(gpu, last, [sample(index)[-1:] for index in range(20)])
    assert gpu.copies < 100


def test_many_small_arrays_have_the_form_that_they_would_have_alone(simulate, monkeypatch):
    def sample(index):
        block = np.arange(index, index + 240, dtype=np.float32).reshape(4, 6, 10)
        kinds = block, block.T, block[:, ::2], block[:1], block[0, 0, 0, ...], block.astype(">f4")
        return [(kind + 0).astype(kind.dtype) if kind.ndim else kind.copy() for kind in kinds * 8]

    def forms():
        (batch,) = load(Made(1, sample), None, steps=1)
        arrays = [leaf.numpy() if isinstance(leaf, torch.Tensor) else leaf.view for leaf in batch]
        return blocks_of(batch), [(each.dtype, each.shape, each.strides, each.tolist()) for each in arrays]

    _, load = simulate(eager_copies=True)
    blocks, together = forms()
    monkeypatch.setattr("stoker.outputs.stretches.MIN_ARRAYS", 1000)
    assert forms() == (48, together) and blocks == 1 + 8  # the byte order of 8 has to be changed first


@pytest.mark.parametrize("simulate", ["torch"], indirect=True)
def test_many_small_tensors_are_independent_and_can_be_saved(simulate):
    def sample(index):
        arrays = fields(20, 50, (np.float32, np.int64))(index)
        return [*arrays, arrays[0]]

    _, load = simulate(eager_copies=True)
    (batch,) = load(Made(1, sample), None, steps=1)
    assert blocks_of(batch) <= 3
    torch.save(batch, saved := io.BytesIO())
    saved.seek(0)
    assert [leaf.tolist() for leaf in torch.load(saved)] == [array.tolist() for array in sample(0)]

    weight = torch.full((50,), 1.0, requires_grad=True)
    loss = (weight * batch[2]).sum()
    batch[0].add_(1).unsqueeze_(0)
    batch[4].mul_(weight).sum().backward()
    weight.grad = None
    loss.backward()
    assert weight.grad.tolist() == sample(0)[2].tolist() and not batch[2].requires_grad
    assert batch[-1].tolist() == sample(0)[0].tolist()
