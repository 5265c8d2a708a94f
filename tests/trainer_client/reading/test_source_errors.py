"""A failure of set-up, pickling or `worker_init` is a `SourceError` from the first call that needs it."""

import ctypes
import os
import sys
import threading
from types import SimpleNamespace

import pytest
from oracle import flat
from sources import Indexed

import stoker


def missing_index():
    """A local function, so that spawned workers get it by value."""

    def open_the_index():
        raise FileNotFoundError("no index.csv")

    return open_the_index


@pytest.mark.parametrize("options", [{"workers": 0}, {"start": "fork"}, {"start": "spawn"}], ids=str)
@pytest.mark.parametrize("place", ["factory", "worker_init"])
def test_an_exception_in_set_up_keeps_its_traceback_and_cause(load, place, options):
    if place == "factory":
        loader = load(stoker.Factory(missing_index()), **options)
    else:
        loader = load(Indexed(4), worker_init=missing_index(), **options)
    with pytest.raises(stoker.SourceError, match="open_the_index") as caught:
        list(loader)
    assert "no index.csv" in caught.value.remote_traceback
    assert isinstance(caught.value.__cause__, FileNotFoundError)


def test_every_call_that_needs_the_workers_raises(load):
    loader = load(stoker.Factory(missing_index()))
    for use in (len, list, stoker.Loader.block_till_ready_async_prefetch, list):
        with pytest.raises(stoker.SourceError, match="no index"):
            use(loader)


@pytest.mark.parametrize("place", ["factory", "worker_init"])
@pytest.mark.parametrize(
    "crash",
    [lambda: ctypes.string_at(0), lambda: os._exit(3), lambda: sys.exit(3)],
    ids=["segfault", "_exit", "exit"],
)
def test_a_crash_in_set_up_is_not_blamed_on_a_sample(load, place, crash):
    loader = load(stoker.Factory(crash)) if place == "factory" else load(Indexed(4), worker_init=crash)
    with pytest.raises(stoker.SourceError):
        list(loader)


@pytest.mark.parametrize(
    ("target", "message"),
    [("no_such_module:build", "no_such_module"), ("sources:no_such_name", "no_such_name"), (float, "float")],
)
def test_a_factory_that_gives_no_source_says_why(load, target, message):
    with pytest.raises(stoker.SourceError, match=message):
        list(load(stoker.Factory(target)))


def test_a_factory_whose_source_has_another_length_than_declared(load):
    with pytest.raises(stoker.SourceError, match="length"):
        list(load(stoker.Factory(Indexed, (5,), length=7)))


def test_an_unpicklable_source_names_the_attribute_but_forks_well(load):
    source = Indexed(4)
    source.reader = SimpleNamespace(path="a.h5", handles=[{"guard": threading.Lock()}])
    with pytest.raises(stoker.SourceError, match=r"reader\.handles.*guard"):
        list(load(source, start="spawn"))
    assert flat(load(source, start="fork")) == [0, 1, 2, 3]


def test_an_unpicklable_closure_names_the_variable(load):
    cache_lock = threading.Lock()
    with pytest.raises(stoker.SourceError, match="cache_lock"):
        list(load(Indexed(4), collate=lambda samples: cache_lock.locked(), start="spawn"))


def test_a_source_that_cannot_be_unpickled(load, start):
    class Fragile(Indexed):
        def __setstate__(self, state):
            raise OSError("the database is down")

    with pytest.raises(stoker.SourceError, match="the database is down"):
        list(load(Fragile(4), start=start))


def test_a_failed_loader_does_not_disturb_another(load):
    healthy = iter(load(Indexed(40), 4))
    first = next(healthy)
    with pytest.raises(stoker.SourceError):
        list(load(stoker.Factory(missing_index())))
    assert flat([first, *healthy]) == list(range(40))


def test_refresh_tries_a_failed_set_up_again(load, journal):
    def build():
        if journal.first_time("outage"):
            raise OSError("the database is down")
        return Indexed(4)

    loader = load(stoker.Factory(build))
    with pytest.raises(stoker.SourceError):
        list(loader)
    loader.refresh()
    assert flat(loader) == [0, 1, 2, 3]
