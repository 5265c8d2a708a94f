"""One of two JAX processes with two devices each: `jax_process.py PORT RANK`."""

import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import stoker

address, rank = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
grid = np.array(jax.devices()).reshape(2, 2)  # a row for each process


def sharding(devices, *spec):
    return NamedSharding(Mesh(devices, ("data", "model")), PartitionSpec(*spec))


def source(length):
    return stoker.Map(range(length), lambda index: np.arange(4) + 10 * index)


def check(place, length, global_size, **options):
    """Each shard here holds its part of the batch that a single process would make."""
    whole = np.arange(4) + 10 * np.arange(length)[:, None]
    with stoker.Loader(source(length), 4, to="jax", device=place, shard="auto", **options) as loader:
        batches = list(loader)
    assert len(batches) == -(-length // global_size)
    for number, batch in enumerate(batches):
        expected = whole[number * global_size :][:global_size]
        assert batch.shape == expected.shape and batch.sharding == place and not batch.is_fully_addressable
        for shard in batch.addressable_shards:
            assert shard.data.tolist() == expected[shard.index].tolist()


check(sharding(grid, "data"), 18, 8, workers=1)
check(sharding(grid[::-1], ("data", "model")), 16, 8, workers=0)  # process 1 has the first rows
check(sharding(grid.T, "data"), 8, 4, workers=0)  # the processes are replicas
check(sharding(grid.T, "data", "model"), 8, 4, workers=0)  # and each has half of every sample

split = {"to": "jax", "device": sharding(grid, "data"), "workers": 0}
for words, length, options in (
    ("shard is missing", 16, {}),
    ("drop_last=True", 19, {"shard": "auto"}),
    ("conflicts with the Sharding", 16, {"shard": (1 - rank, 2)}),
    ("other shapes", 16, {"shard": "auto", "collate": "pad"}),
    ("different ways", 16, {"shard": "auto", "device": (sharding(grid, "data"), sharding(grid))}),
):
    with pytest.raises(ValueError, match=words):
        stoker.Loader(source(length), 4, **split | options)
with (
    pytest.raises(stoker.SampleError, match="more or fewer on another process"),
    stoker.Loader(stoker.Callback(lambda info: 1, length=6), 4, **split) as loader,
):
    list(loader)
with stoker.Loader(range(4), 2, to="jax", shard="auto", workers=0) as loader:
    assert [batch.tolist() for batch in loader] == [[2 * rank, 2 * rank + 1]]
print("all is well")
