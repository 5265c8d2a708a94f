"""The order of copies, kernels and reuse, on a simulated GPU. test_gpu.py has the same on a real one."""

import itertools
import sys

import numpy as np
import pytest
import torch
from simulated_gpu import Gpu, Stream
from torch.utils.data import default_collate
from torch_datasets import Made

import stoker
from stoker.outputs.staging import MAX_RUNNING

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
