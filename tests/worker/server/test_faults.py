"""Promise 3: each failure ends in recovery, or in an error that says whose fault it is, at its turn."""

import ctypes
import logging
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from coordination import PATIENCE, hang, wait_until
from oracle import chunks, flat, lists
from processes import descendants, receivers, wait_for_exit
from sources import SLOW, Indexed, die, failing_at, lineage

import stoker

FAULTS = {
    "raises": (lambda: 1 / 0, "ZeroDivisionError"),
    "raises StopIteration": (lambda: next(iter(())), "StopIteration"),
    "calls sys.exit": (lambda: sys.exit(3), "(?i)exit"),
    "calls os._exit": (lambda: os._exit(3), "(?i)exit"),
    "segfaults": (lambda: ctypes.string_at(0), "SIGSEGV|Segmentation"),
    "is killed": (die, "SIGKILL|Killed"),
    "hangs": (hang, "sample_timeout"),
    "cannot travel": (threading.Lock, "lock"),
}


def faulty_loader(load, fault, delay=0.0, **options):
    """Batches of 4, with the fault at index 9."""

    def read_sample(index):
        value = FAULTS[fault][0]() if index == 9 else None
        return index, value

    timeout = 0.3 if fault == "hangs" else None
    return load(Indexed(16, read_sample, delay), 4, sample_timeout=timeout, **options)


@pytest.mark.parametrize("delay", [0, SLOW])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.long_after_first
def test_a_faulty_sample_is_named_at_its_turn_and_the_rest_is_delivered(load, fault, delay):
    batches = iter(faulty_loader(load, fault, delay))
    assert [next(batches)[0].tolist() for _ in range(2)] == chunks(range(8), 4)
    with pytest.raises(stoker.SampleError, match=FAULTS[fault][1]) as caught:
        next(batches)
    assert caught.value.index == 9
    assert [batch[0].tolist() for batch in batches] == [[12, 13, 14, 15]]


@pytest.mark.parametrize("fault", ["raises", "calls sys.exit", "segfaults", "hangs"])
@pytest.mark.everywhere
def test_the_error_shows_where_the_users_code_was(load, fault):
    with pytest.raises(stoker.SampleError, match="read_sample") as caught:
        list(faulty_loader(load, fault))
    assert "read_sample" in caught.value.remote_traceback


@pytest.mark.everywhere
def test_the_retry_of_the_oldest_batch_does_not_wait_behind_the_crashes_of_later_epochs(load):
    loader = faulty_loader(load, "is killed", prefetch=800)
    with pytest.raises(stoker.SampleError):
        list(loader)
    assert loader.stats()["restarts"] < 40  # the window holds 200 epochs, each with that sample


@pytest.mark.parametrize("fault", ["segfaults", "hangs"])
def test_on_error_does_not_hide_crashes_or_timeouts(load, fault):
    with pytest.raises(stoker.SampleError) as caught:
        list(faulty_loader(load, fault, on_error="skip"))
    assert caught.value.index == 9


@pytest.mark.everywhere
def test_the_original_exception_is_the_cause(load, workers):
    with pytest.raises(stoker.SampleError, match="holiday photos") as caught:
        list(load(Indexed(8, failing_at(5)), 2, workers=workers, name="holiday photos"))
    assert repr(caught.value.__cause__) == repr(ValueError("corrupt file 5"))


@pytest.mark.parametrize("flaw", ["holds a lock", "needs two arguments"])
def test_an_exception_that_cannot_be_rebuilt_is_still_reported(load, flaw):
    class AwkwardError(Exception):
        def __init__(self, what, where):
            super().__init__(f"{what} in {where}")
            self.lock = threading.Lock() if flaw == "holds a lock" else None

    def sample(index):
        raise AwkwardError("bad header", "a.jpg")

    with pytest.raises(stoker.SampleError, match="AwkwardError: bad header in a"):
        list(load(Indexed(4, sample), 2))


def test_the_first_of_several_errors_in_a_batch_is_raised(load, journal):
    def sample(index):
        if index == 1:
            journal.wait("later failure")
        if index == 3:
            journal.note("later failure")
        return failing_at(1, 3)(index)

    with pytest.raises(stoker.SampleError) as caught:
        list(load(Indexed(4, sample), 4, workers=4))
    assert caught.value.index == 1


@pytest.mark.parametrize(
    ("source", "options", "index"),
    [
        (Indexed(50, failing_at(31)), {"shuffle": True}, 31),
        (Indexed(1, failing_at(("a", 2))), {"sampler": [("a", 1), ("a", 2)]}, ("a", 2)),
        (stoker.Map(["a.jpg", "b.jpg", "c.jpg"], failing_at("c.jpg")), {}, "c.jpg"),
        (stoker.Callback(lambda info: failing_at(5)(info.idx_in_epoch), length=9), {}, 5),
        (stoker.Callback(lambda info: [failing_at(3)(info.iteration)], batch=True, length=9), {}, 3),
        (lambda: (yield from map(failing_at(105), range(100, 110))), {}, 5),
    ],
    ids=["shuffled", "sampler", "map", "callback", "batch callback", "stream"],
)
def test_the_index_is_the_samples_key(load, workers, source, options, index):
    with pytest.raises(stoker.SampleError, match="decode_sample") as caught:
        list(load(source, 2, workers=workers, **options))
    assert caught.value.index == index


def test_after_an_error_the_state_points_at_the_failed_batch(load):
    loader = load(Indexed(8, failing_at(5)), 2)
    with pytest.raises(stoker.SampleError):
        list(loader)
    mended = load(Indexed(8), 2)
    mended.load_state_dict(loader.state_dict())
    assert lists(mended) == [[4, 5], [6, 7]]


def test_an_error_in_a_prefetched_batch_that_is_never_taken_is_never_raised(load):
    loader = load(Indexed(8, failing_at(3)), 2, prefetch=4)
    loader.block_till_ready_async_prefetch()
    assert [next(iter(loader)).tolist() for _ in range(3)] == [[0, 1]] * 3


@pytest.mark.parametrize("crashes", [2, 3])
@pytest.mark.everywhere
def test_a_sample_is_given_up_at_its_third_crash(load, journal, crashes):
    def sample(index):
        if index == 21 and journal.count("crash") < crashes:
            journal.note("crash")
            die()
        return index

    loader = load(Indexed(64, sample), 64, prefetch=1)  # or the next epoch would take a share of the crashes
    if crashes == 3:
        with pytest.raises(stoker.SampleError) as caught:
            list(loader)
        assert caught.value.index == 21
    else:
        assert flat(loader) == list(range(64))
    assert loader.stats()["restarts"] == crashes


@pytest.mark.parametrize(
    "stall", [hang, lambda: os.kill(os.getpid(), signal.SIGSTOP)], ids=["hung", "frozen"]
)
def test_a_sample_that_stalls_once_is_retried(load, journal, stall):
    def sample(index):
        if index == 5 and journal.first_time("stall"):
            stall()
        return index

    # With a sampler the next epoch is not made ahead, and so cannot take the stall.
    loader = load(Indexed(12, sample), 4, sampler=range(12), sample_timeout=0.5)
    assert flat(loader) == list(range(12))
    assert loader.stats()["restarts"] == 1


def test_sample_timeout_is_for_one_sample_and_not_for_a_batch(load):
    loader = load(Indexed(64, delay=SLOW), 64, workers=1, sample_timeout=0.4, collate=np.array)
    assert flat(loader) == list(range(64))
    assert loader.stats()["restarts"] == 0


@pytest.mark.parametrize("fault", ["raises", "segfaults", "cannot travel"])
def test_a_faulty_collate_is_a_sample_error(load, fault):
    action, message = FAULTS[fault]
    batches = iter(load(Indexed(8), 4, collate=lambda samples: action() if 4 in samples else samples))
    assert next(batches) == [0, 1, 2, 3]
    with pytest.raises(stoker.SampleError, match=message):
        next(batches)


def test_a_killed_template_ends_in_recovery_or_an_error(load, start):
    batches = iter(load(Indexed(200, lambda i: (i, *lineage(i))), 4, start=start, prefetch=2))
    indices, executors, templates = next(batches)
    seen = indices.tolist()
    os.kill(templates[0], signal.SIGKILL)
    wait_for_exit(set(executors.tolist()))
    try:
        for batch in batches:
            seen += batch[0].tolist()
    except stoker.SourceError as error:
        assert "template" in str(error)
    else:
        assert len(seen) == 200
    assert seen == list(range(len(seen)))


@pytest.mark.own_receiver
def test_a_killed_receiver_is_an_error_and_a_new_loader_works(load, start):
    batches = iter(load(Indexed(1000), 4, start=start))
    next(batches)
    running = descendants()
    os.kill(*receivers(), signal.SIGKILL)
    with pytest.raises(stoker.StokerError, match="receiver"):
        list(batches)
    wait_for_exit(running)
    assert flat(load(Indexed(8), 4)) == list(range(8))


@pytest.mark.parametrize("event", ["receiver", "closed"])
@pytest.mark.own_receiver
def test_a_waiting_thread_is_woken_by_the_loaders_end(load, journal, event):
    def sample(index):
        journal.note("stuck")
        hang()

    loader = load(Indexed(4, sample))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(lambda: next(iter(loader)))
        journal.wait("stuck")
        if event == "closed":
            loader.close()
        else:
            os.kill(*receivers(), signal.SIGKILL)
        with pytest.raises(stoker.StokerError, match=event):
            waiting.result(PATIENCE)


@pytest.mark.parametrize(("place", "words"), [("set-up", ["set-up", "set up"]), ("sample", ["4321"])])
def test_a_long_wait_logs_what_it_waits_for(load, journal, monkeypatch, caplog, place, words):
    def logged():
        return any("slowpoke" in text and any(word in text for word in words) for text in caplog.messages)

    def held(value):
        journal.wait("released")
        return value

    monkeypatch.setattr("stoker.reading.feed.LONG_WAIT", 0.2)
    caplog.set_level(logging.INFO, "stoker")
    if place == "set-up":
        loader = load(stoker.Factory(held, ([4321],)), name="slowpoke")
    else:
        loader = load(Indexed(5000, held), sampler=[4321], name="slowpoke")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(flat, loader)
        try:
            wait_until(logged, "the wait to be logged", timeout=5)
        finally:
            journal.note("released")
        assert waiting.result(PATIENCE) == [4321]


def test_a_crash_among_tiny_samples_names_the_very_sample(load):
    def crash_on_one(index):
        if index == 200_077:
            os.kill(os.getpid(), signal.SIGSEGV)
        return index

    loader = load(stoker.Map(range(10**6), crash_on_one), 1000)
    batches = iter(loader)
    assert np.array_equal(np.concatenate([next(batches) for _ in range(200)]), np.arange(200_000))
    with pytest.raises(stoker.SampleError, match="crash_on_one") as caught:
        next(batches)
    assert (caught.value.index, loader.stats()["restarts"]) == (200_077, 3)


def test_tiny_samples_keep_their_own_generators_and_indices(load):
    def rarely_more(index):
        if index == 99_999:
            raise KeyError(index)
        return stoker.rng().random() if index % 5003 == 0 else 0.0

    def drawn(batch_size):
        loader = load(stoker.Map(range(100_500), rarely_more), batch_size, on_error="skip")
        return np.concatenate(list(loader))

    tiny = drawn(1000)
    assert (len(tiny), len(set(tiny))) == (100_499, 22)
    assert np.array_equal(tiny, drawn(250))


@pytest.mark.parametrize("collate", ["stack", "list"])
def test_a_generator_that_cannot_be_seeded_is_not_skipped_like_a_sample(load, collate):
    class Brittle(random.Random):
        uses = 0

        def seed(self, *args):
            if self.uses == 40:
                raise OSError("worn out")

    def sample(index):
        brittle.uses += 1
        return index

    brittle = Brittle()
    with pytest.raises(stoker.SampleError, match="worn out"):
        list(load(Indexed(64, sample), 16, collate=collate, on_error="skip", workers=0))
