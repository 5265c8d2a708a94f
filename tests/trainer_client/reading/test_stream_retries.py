"""`retries=`: a stream that raises is reopened where it stood."""

import random

import pytest
from oracle import assert_same, flat, warnings_in

import stoker
from stoker_worker.executor import retries

pytestmark = pytest.mark.usefixtures("no_pause")


@pytest.fixture
def no_pause(monkeypatch):
    """Forks inherit it, and a cluster's workers do not."""
    monkeypatch.setattr(retries, "FIRST_PAUSE", 1e-6)


class Flaky:
    """Each entry of `failures` is an item, or "open" or "load", with those of its visits that raise."""

    def __init__(self, journal, failures):
        self.journal, self.failures = journal, failures

    def visit(self, place):
        if place in self.failures:
            self.journal.note(place)
            if (visit := self.journal.count(place)) in self.failures[place]:
                raise ConnectionError(f"reset at {place}, visit {visit}")

    def __call__(self, index, count):
        self.visit("open")
        return Items(self, 100 * index)


class Items:
    def __init__(self, flaky, first):
        self.flaky, self.item, self.end = flaky, first, first + 18

    def __iter__(self):
        while self.item < self.end:
            sample = self.item, stoker.rng().random(), random.random()
            self.flaky.visit(self.item)
            self.item += 1
            yield sample

    def state_dict(self):
        return self.item

    def load_state_dict(self, state):
        self.flaky.visit("load")
        self.item = state


def streams(journal, failures, count=1, **options):
    return stoker.Streams(Flaky(journal, failures), count, **options)


@pytest.mark.everywhere
@pytest.mark.parametrize("options", [{}, {"resume": "state", "save_every": 2}], ids=["replay", "state"])
def test_passing_errors_change_no_byte_and_each_is_logged(load, journal, caplog, workers, options):
    failures = {0: [1], 8: [1], 14: [1], 117: [1]}
    batches = list(load(streams(journal, failures, 2, retries=1, **options), 4, workers=workers))
    assert_same(batches, list(load(streams(journal, {}, 2), 4, workers=0)))
    logged = warnings_in(caplog)
    assert len(logged) == 4
    assert any(
        "stream 1 raised ConnectionError: reset at 117" in text and "sample 16" in text for text in logged
    )


@pytest.mark.parametrize(
    ("failures", "last", "resume"),
    [
        ({9: [1, 2, 3]}, "9, visit 3", "replay"),
        ({9: [1], "open": [2], 2: [2]}, "2, visit 2", "replay"),
        ({9: [1], "load": [1, 2]}, "load, visit 2", "state"),
        ({"open": [1, 2, 3]}, "open, visit 3", "replay"),
    ],
)
@pytest.mark.parametrize("allowed", [2, 3])
def test_errors_of_reopening_count_and_the_last_is_raised(load, journal, failures, last, resume, allowed):
    loader = load(streams(journal, failures, retries=allowed, resume=resume), 4, workers=0)
    if allowed == 3:
        assert flat(batch[0] for batch in loader) == list(range(18))
        return
    with pytest.raises(stoker.SampleError, match=f"reset at {last}") as caught:
        list(loader)
    assert type(caught.value.__cause__) is ConnectionError


def test_pauses_double_up_to_a_limit(load, journal, monkeypatch):
    pauses = []
    monkeypatch.setattr(retries, "FIRST_PAUSE", 4)
    monkeypatch.setattr(retries, "_pause", lambda seconds, status: pauses.append(seconds))
    list(load(streams(journal, {5: range(1, 6), 13: [1]}, retries=5), 4, workers=0))
    assert pauses == [4, 8, 16, 30, 30, 4]


@pytest.mark.long
def test_a_pause_is_no_part_of_sample_timeout(load, journal, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 1.5)
    loader = load(streams(journal, {5: [1]}, retries=1), 4, sample_timeout=0.5)
    assert len(list(loader)) == 5
    assert loader.stats()["restarts"] == 0


def test_a_replay_that_differs_is_not_tried_again(load, journal):
    def stream(index, count):
        journal.note("open")
        yield from [journal.count("open")] * 5
        raise ConnectionError

    with pytest.raises(stoker.SampleError, match="replayed"):
        list(load(stoker.Streams(stream, 1, retries=5), 4, workers=0))
    assert journal.count("open") == 2


def test_a_collate_that_raises_is_not_tried_again(load, journal):
    with pytest.raises(stoker.SampleError, match="collate raised"):
        list(load(streams(journal, {"open": []}, retries=5), 4, collate=sum, workers=0))
    assert journal.count("open") == 1
