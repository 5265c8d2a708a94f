"""Packed rows, buckets and a mix under each `to` and `device`, against what iterating them gives."""

import itertools
from pathlib import Path

import pytest
import test_simulated_gpu
import torch
from pipeline_batches import BATCHES, KINDS, arrays_of, assert_equal, case
from scraping import Scrape

from stoker import metrics

simulate = test_simulated_gpu.simulate
each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
@pytest.mark.everywhere
def test_torch_on_the_host(load, workers, tmp_path, kind):
    pipeline, options, expected = case(kind, tmp_path)
    batches = [arrays_of(batch) for batch in load(pipeline, **options, to="torch", workers=workers)]
    assert all(isinstance(array, torch.Tensor) for batch in batches for array in batch)
    assert_equal(batches, expected)


@each_kind
def test_another_of_torchs_devices(load, tmp_path, kind):
    pipeline, options, expected = case(kind, tmp_path)
    batches = map(arrays_of, load(pipeline, **options, to="torch", device="meta"))
    forms = [[(array.is_meta, array.shape) for array in batch] for batch in batches]
    assert forms == [[(True, array.shape) for array in batch] for batch in expected]


def read_by_kernels(gpu, batches):
    results = [[gpu.read_later(array) for array in arrays_of(batch)] for batch in batches]
    gpu.entered[-1].run()
    return [[array for (array,) in batch] for batch in results]


@each_kind
def test_slow_copies_to_a_simulated_gpu(simulate, workers, tmp_path, kind):
    gpu, load = simulate()
    pipeline, options, expected = case(kind, tmp_path)
    assert_equal(read_by_kernels(gpu, load(pipeline, **options, prefetch=2, workers=workers)), expected)
    assert gpu.copies >= BATCHES and gpu.registrations


def test_a_copy_made_ahead_is_in_neither_the_state_nor_the_metrics(simulate, closing, tmp_path):
    gpu, load = simulate()
    pipeline, options, expected = case("mix", tmp_path)
    loader = load(pipeline, **options, prefetch=4)
    server = closing(metrics.serve(loader, port=0))
    loader.block_till_ready_async_prefetch()
    assert gpu.copies and Scrape(server.port, "stoker_loader_")("source_items_total") == 0

    assert_equal(read_by_kernels(gpu, itertools.islice(loader, 3)), expected[:3])
    found = Scrape(server.port, "stoker_loader_")
    assert found("samples_total") == 12
    assert [found("source_items_total", source=name) for name in ("files", "indexed")] == [9, 3]

    resumed = load(pipeline, **options)
    resumed.load_state_dict(loader.state_dict())
    assert_equal(read_by_kernels(gpu, resumed), expected[3:])


@pytest.mark.long
def test_jax_on_one_device_and_sharded(script):
    code = f"""
        sys.path.append({str(Path(__file__).parent)!r})
        import pathlib, jax
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        from pipeline_batches import KINDS, arrays_of, assert_equal, case

        mesh = Mesh(np.array(jax.devices()), ("data",))
        for kind in KINDS:
            pipeline, options, expected = case(kind, pathlib.Path())
            # A bucket has any number of rows, which cannot be split evenly.
            spread = NamedSharding(mesh, PartitionSpec() if kind == "buckets" else PartitionSpec("data"))
            one = jax.sharding.SingleDeviceSharding(jax.devices()[1])
            for device, sharding, workers in ("cpu:1", one, 0), (spread, spread, 1):
                with stoker.Loader(pipeline, **options, to="jax", device=device, workers=workers) as loader:
                    batches = list(map(arrays_of, loader))
                assert all(array.sharding == sharding for batch in batches for array in batch)
                assert_equal(batches, expected, jax.dtypes.canonicalize_dtype)
                print(kind)
    """
    output = script(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2").output()
    assert output.split() == [kind for kind in KINDS for _ in range(2)]
