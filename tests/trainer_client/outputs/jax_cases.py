"""Run by test_jax.py in a process of their own, on 8 CPU devices, since a live backend rules out forks."""

import itertools
import os

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import stoker


def numbered(length, size=3):
    return stoker.Callback(
        lambda info: {"x": np.full((4, size), n := info.idx_in_epoch, np.float32), "y": n, "name": f"n{n}"},
        length=length,
    )


def sharding(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()).reshape(4, 2), ("data", "model")), PartitionSpec(*spec))


def test_loaders_fork_until_a_backend_lives_and_never_after(monkeypatch):
    with (
        stoker.Loader(range(4), 4, to="jax", workers=1) as one,
        stoker.Loader(range(4), to="jax", device="cpu:3") as two,
    ):
        assert one.stats()["start"] == two.stats()["start"] == "fork"
        assert isinstance(next(iter(one)), jax.Array) and next(iter(two)).devices() == {jax.devices()[3]}
        monkeypatch.delattr(os, "fork")
        one.refresh()
        assert one.stats()["start"] == "spawn" and next(iter(one)).tolist() == [0, 1, 2, 3]


def test_global_arrays():
    with stoker.Loader(numbered(64), 8, to="jax", device=sharding("data"), shard="auto", workers=2) as loader:
        for number, batch in enumerate(loader):
            assert (
                batch["x"].sharding == batch["y"].sharding == sharding("data") and batch["name"][0][0] == "n"
            )
            for shard in batch["y"].addressable_shards:
                assert shard.data.tolist() == list(range(8 * number, 8 * number + 8))[shard.index[0]]
        assert number == 7


def test_jax_arrays_are_placed_too():
    with stoker.Loader(
        range(4), 4, collate=jax.numpy.array, to="jax", device=sharding("data"), workers=0
    ) as loader:
        assert [batch.sharding for batch in loader] == [sharding("data")]


def test_a_tree_of_shardings():
    tree = {"x": sharding("data", "model"), "y": None, "name": None}
    with stoker.Loader(numbered(8), 8, to="jax", device=tree, workers=0) as loader:
        (batch,) = loader
    assert batch["x"].addressable_shards[0].data.shape == (2, 2, 3) and type(batch["y"]) is np.ndarray
    places = sharding("data"), jax.devices()[5]
    with stoker.Loader(
        [[np.ones(2, ml_dtypes.bfloat16), 1]] * 4, 4, to="jax", device=places, workers=0
    ) as loader:
        ((halves, labels),) = loader
    assert halves.dtype == jax.numpy.bfloat16 and labels.devices() == {places[1]}


@pytest.mark.parametrize("place", [lambda: None, lambda: sharding("data")], ids=["one device", "sharded"])
def test_kept_batches_never_change(place):
    """On the CPU, an array may be the slot itself. Donating some must not matter either."""
    step = jax.jit(lambda x: x + 1000, donate_argnums=0)
    kept = {}
    with stoker.Loader(numbered(480, 2048), 8, to="jax", device=place(), workers=2, prefetch=2) as loader:
        for number, batch in enumerate(loader):
            if number % 3:
                kept[number] = batch["x"] if number % 3 == 1 else step(batch["x"]) - 1000
        assert loader.stats()["ring_bytes"] < 10 * batch["x"].nbytes
    for number, x in kept.items():
        assert (np.asarray(x) == np.arange(8 * number, 8 * number + 8)[:, None, None]).all()


@pytest.mark.parametrize(
    ("source", "place", "words"),
    [
        ([1] * 4 + [2**40] * 4, lambda: None, "jax_enable_x64"),
        ([1] * 6, lambda: sharding("data"), "drop_last=True"),
        ([(1, 2)] * 4 + [(1,)] * 4, lambda: (sharding("data"), None), r"has \[0\] where device has \[0, 1\]"),
    ],
)
def test_what_cannot_be_placed_fails_at_its_turn(source, place, words):
    with stoker.Loader(source, 4, to="jax", device=place(), workers=0) as loader:
        batches = iter(loader)
        assert len(list(itertools.islice(batches, 1))) == 1
        with pytest.raises(stoker.SampleError, match=f"(?s)sample 4 .*{words}"):
            next(batches)


@pytest.mark.parametrize(
    ("device", "error"), [("cuda", stoker.DeviceError), ("cpu:8", stoker.DeviceError), ([1.5], TypeError)]
)
def test_devices_that_are_not_there(device, error):
    with pytest.raises(error, match="device"):
        next(iter(stoker.Loader(range(3), to="jax", device=device, workers=0)))
