"""`workers=0` runs the callback where a debugger can see it."""

import os
import threading

import pytest
from oracle import flat
from processes import descendants
from sources import SLOW, Indexed

import stoker


@pytest.mark.own_receiver
def test_samples_run_in_the_calling_thread_and_only_when_asked_for(load):
    calls = []
    loader = load(Indexed(10, lambda i: calls.append((i, os.getpid(), threading.get_ident()))), 2, workers=0)
    loader.start_async_prefetch()
    batches = iter(loader)
    assert calls == []
    next(batches)
    assert calls == [(i, os.getpid(), threading.get_ident()) for i in range(2)]
    assert not descendants()


def test_the_source_is_live(load):
    source = [1, 2]
    loader = load(source, workers=0)
    source[0] = 9
    assert flat(loader) == [9, 2]


def test_the_cause_is_the_very_exception(load):
    error = KeyError("label")

    def sample(index):
        raise error

    with pytest.raises(stoker.SampleError) as caught:
        list(load(Indexed(2, sample), workers=0))
    assert caught.value.__cause__ is error


def test_ctrl_c_is_neither_wrapped_nor_skipped_and_loses_no_batch(load):
    interrupts = [KeyboardInterrupt()]

    def sample(index):
        if index == 1 and interrupts:
            raise interrupts.pop()
        return index

    batches = iter(load(Indexed(4, sample), 2, workers=0, on_error="skip"))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert flat(batches) == [0, 1, 2, 3]


def test_sample_timeout_is_ignored(load):
    assert flat(load(Indexed(2, delay=SLOW), workers=0, sample_timeout=SLOW / 10)) == [0, 1]


def test_a_callback_may_iterate_an_inline_loader_of_its_own(load, workers):
    def sample(index):
        own = stoker.rng()
        with stoker.Loader(Indexed(index + 1), 2, workers=0) as inner:
            return sum(flat(inner)), stoker.rng() is own

    assert list(load(Indexed(4, sample), None, workers=workers)) == [
        (0, True),
        (1, True),
        (3, True),
        (6, True),
    ]
