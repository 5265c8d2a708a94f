"""The public names, and arguments: a wrong one fails at construction, by name."""

import inspect
import math
import subprocess
import sys

import numpy as np
import pytest
from oracle import chunks, lists
from sources import Indexed, numbered_stream

import stoker

WRONG = {
    "batch_size": [0, -1, 2.5, "4", True, 2**24 + 1],
    "shuffle": ["yes"],
    "seed": [-1, 2**64, 1.5, "0", None],
    "drop_last": ["no"],
    "sampler": [5],
    "batch_sampler": [5],
    "steps": [0, -1, 2.5, "10", math.nan, -math.inf],
    "shard": [3, "all", (0,), (2, 2), (-1, 2), (0, 0), (0.0, 2), (0, 1, 2)],
    "even": ["no"],
    "collate": ["stacked", 3],
    "to": ["tensorflow", 3],
    "device": ["cuda"],
    "cluster": [3],
    "workers": [-1, 1.5, "2", True, 1025],
    "start": ["forkserver", 1],
    "prefetch": [0, -1, 1.5, "2"],
    "memory": [0, -1, "1GB"],
    "key": [object()],
    "name": [3],
    "env": ["A=1", {"A": 1}, {1: "A"}, {"A=B": "1"}, {"A": "\0"}],
    "worker_init": ["init"],
    "sample_timeout": [0, -1, "5", math.nan],
    "on_error": ["ignore", None],
    "max_errors": [-1, 1.5, "3"],
    "share": ["yes"],
    "priority": [0, -1, 101, float("nan"), "high", True],
    "num_workers": [2],
}
STREAMS = stoker.Streams(numbered_stream, 2)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_value_is_refused_by_name(name):
    for value in WRONG[name]:
        with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
            stoker.Loader(Indexed(4), **{name: value}).close()
            pytest.fail(f"{name}={value!r} was accepted")


@pytest.mark.parametrize(
    ("source", "options", "name"),
    [
        (3, {}, "source"),
        (None, {}, "source"),
        (Indexed(4), {"sampler": [0], "shuffle": True}, "shuffle"),
        (Indexed(4), {"batch_sampler": [[0]], "shuffle": True}, "shuffle"),
        (Indexed(4), {"batch_sampler": [[0]], "batch_size": 2}, "batch_size"),
        (Indexed(4), {"batch_sampler": [[0]], "sampler": [0]}, "sampler"),
        (Indexed(4), {"batch_sampler": [[0]], "drop_last": True}, "drop_last"),
        (stoker.Callback(int), {"shuffle": True}, "shuffle"),
        (stoker.Callback(int), {"sampler": [0]}, "sampler"),
        (STREAMS, {"shuffle": True}, "shuffle"),
        (STREAMS, {"batch_sampler": [[0]]}, "batch_sampler"),
        (STREAMS, {"on_error": "skip"}, "on_error"),
        (STREAMS, {"shard": (0, 2)}, "steps"),
        (lambda: (yield 1), {"shuffle": True}, "shuffle"),
    ],
)
def test_a_wrong_combination_is_refused_by_name(source, options, name):
    with pytest.raises((TypeError, ValueError), match=name):
        stoker.Loader(source, **options).close()


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: stoker.Callback(3), "fn"),
        (lambda: stoker.Callback(int, length=-1), "length"),
        (lambda: stoker.Callback(int, batch="yes"), "batch"),
        (lambda: stoker.Map(3, int), "keys"),
        (lambda: stoker.Map([1], 3), "fn"),
        (lambda: stoker.Streams(3, 1), "fn"),
        (lambda: stoker.Streams(numbered_stream, 0), "count"),
        (lambda: stoker.Streams(numbered_stream, 65_537), "count"),
        (lambda: stoker.Streams(numbered_stream, 1, resume="skip"), "resume"),
        (lambda: stoker.Factory(3), "target"),
        (lambda: stoker.Factory("sources.Indexed"), "target"),
        (lambda: stoker.Factory(Indexed, 3), "args"),
        (lambda: stoker.Factory(Indexed, kwargs=[3]), "kwargs"),
        (lambda: stoker.Factory(Indexed, length=1.5), "length"),
    ],
)
def test_a_wrong_argument_of_a_source_is_refused_by_name(build, name):
    with pytest.raises((TypeError, ValueError), match=name):
        build()


@pytest.mark.parametrize("epoch", [-1, 1.5, "1"])
def test_a_wrong_epoch_is_refused(load, epoch):
    with pytest.raises((TypeError, ValueError), match="epoch"):
        load(Indexed(4), workers=0).set_epoch(epoch)


def test_numpy_integers_serve_as_integers(load):
    one, two = np.int64(1), np.int32(2)
    loader = load(Indexed(8), two, seed=one, workers=two, prefetch=two, steps=two, shard=(one - 1, one))
    loader.set_epoch(one)
    assert lists(loader) == chunks(range(4, 8), 2)


def test_only_source_and_batch_size_are_positional():
    parameters = inspect.signature(stoker.Loader).parameters.values()
    assert [each.name for each in parameters if each.kind != each.KEYWORD_ONLY] == ["source", "batch_size"]
    assert {each.name for each in parameters} == {"source", *WRONG} - {"num_workers"}


def test_errors_derive_from_one_base():
    errors = stoker.SourceError, stoker.SampleError, stoker.StateError, stoker.ClusterError
    assert all(issubclass(error, stoker.StokerError) for error in errors)
    assert issubclass(stoker.AuthError, stoker.ClusterError)
    assert issubclass(stoker.StateError, ValueError)


def test_neither_the_import_nor_a_loader_brings_in_a_framework():
    code = "import stoker, sys; list(stoker.Loader([1, 2], workers=1)); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "stoker" in modules.split()
    assert not {"torch", "jax", "cupy", "tensorflow", "pandas", "ucp", "ucxx", "kubernetes"} & set(
        modules.split()
    )
