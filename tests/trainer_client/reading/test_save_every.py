"""`resume="state"` with a state that is saved only now and then, and that travels only once."""

import json
import os
import random
from functools import partial
from itertools import islice

import pytest
from msgspec import msgpack
from oracle import lists, warnings_in
from sources import dying_once

import stoker
from stoker.reading.inline import Inline
from stoker.receiver.intake import Intake

BALLAST = "ballast " * 1000


class Shuffling:
    """A shuffle buffer of 5, in a stream of 60 items."""

    def __init__(self, journal, index, count, sample=int, draw=random.randrange, ballast=BALLAST):
        self.journal, self.sample, self.draw = journal, sample, draw
        self.state = {"unread": list(range(100 * index, 100 * index + 60)), "ballast": ballast}

    def __iter__(self):
        while unread := self.state["unread"]:
            self.journal.note("read", item := unread.pop(self.draw(min(5, len(unread)))))
            yield self.sample(item)

    def state_dict(self):
        self.journal.note("saved")
        return self.state

    def load_state_dict(self, state):
        assert state["ballast"] == self.state["ballast"]
        self.state = state


def streams(journal, save_every, count=2, **options):
    return stoker.Streams(
        partial(Shuffling, journal, **options), count, resume="state", save_every=save_every
    )


def by_chance(stop):
    return os.urandom(1)[0] % stop


def resumed(load, first, second, taken, size=4, **options):
    with load(first, 4, **options) as loader:
        head = lists(islice(loader, taken))
        state = json.loads(json.dumps(loader.state_dict()))
    loader = load(second, size, **options)
    loader.load_state_dict(state)
    return head, loader


def test_the_state_is_saved_every_so_many_batches_with_the_same_items(load, journal):
    rarely = lists(load(streams(journal, 4), 4, workers=0))
    assert journal.count("saved") == 2 * (15 // 4)
    assert rarely == lists(load(streams(journal, None), 4, workers=0))


@pytest.mark.everywhere
def test_a_lost_stream_is_replayed_from_its_last_save(load, journal):
    loader = load(streams(journal, 4, sample=dying_once(journal, 45)), 4)
    assert lists(loader) == lists(load(streams(journal, 1), 4, workers=0))
    assert loader.stats()["restarts"] == 1


@pytest.mark.everywhere
def test_a_state_resumes_between_saves(load, journal, caplog):
    head, loader = resumed(load, streams(journal, 4), streams(journal, 4), 13)
    assert head + lists(loader) == lists(load(streams(journal, 1), 4, workers=0))
    assert not warnings_in(caplog)


@pytest.mark.parametrize(("before", "after"), [(4, None), (None, 4), (5, 2), (99, 1)])
@pytest.mark.parametrize("taken", [3, 8, 13])
def test_a_state_loads_under_another_setting(load, journal, before, after, taken):
    head, loader = resumed(load, streams(journal, before), streams(journal, after), taken, workers=0)
    assert head + lists(loader) == lists(load(streams(journal, 1), 4, workers=0))


def test_only_the_batches_since_the_save_are_read_again(load, journal):
    head, loader = resumed(load, streams(journal, 4, 1), streams(journal, 4, 1), 6, size=3, workers=0)
    earlier = journal.count("read")
    tail = [item for batch in lists(loader) for item in batch]
    assert journal.values("read")[earlier:] == [*head[4], *head[5], *tail]
    assert len(tail) == 36


def test_by_default_a_stream_that_no_replay_repeats_resumes_exactly(load, journal):
    source = streams(journal, None, 1, draw=by_chance)
    head, loader = resumed(load, source, source, 7, workers=0)
    assert sorted(item for batch in head + lists(loader) for item in batch) == list(range(60))


def test_such_a_stream_is_found_out_if_it_is_saved_rarely(load, journal):
    source = streams(journal, 8, 1, draw=by_chance)
    _, loader = resumed(load, source, source, 14, workers=0)
    with pytest.raises(stoker.SampleError, match="save_every=1"):
        list(loader)


@pytest.mark.parametrize(("save_every", "warnings"), [(None, 1), (1, 0)])
def test_a_large_state_gets_advice_unless_the_user_has_chosen(load, journal, caplog, save_every, warnings):
    list(islice(load(streams(journal, save_every, ballast="x" * 300_000), 4, workers=0), 3))
    assert sum("pass save_every" in text for text in warnings_in(caplog)) == warnings


@pytest.mark.parametrize("save_every", [1, 4])
def test_each_saved_state_is_in_one_result_and_one_delivery(load, journal, monkeypatch, save_every):
    sent = {"_submit": 0, "from_worker": 0, "receive": 0}

    def count(owner, name):
        def counted(self, *arguments, method=getattr(owner, name)):  # noqa: B008
            given = msgpack.encode(arguments)
            result = method(self, *arguments)
            sent[name] += (given + msgpack.encode(result)).count(BALLAST.encode())
            return result

        monkeypatch.setattr(owner, name, counted)

    count(Inline, "_submit"), count(Intake, "from_worker"), count(Inline, "receive")
    list(load(streams(journal, save_every), 4, workers=0))
    saves = journal.count("saved")
    assert sent == {"_submit": 0, "from_worker": saves, "receive": saves}


def test_it_needs_streams_that_resume_by_state():
    with pytest.raises(ValueError, match='needs resume="state"'):
        stoker.Streams(range, 2, save_every=5)
    with pytest.raises(ValueError, match="save_every must be at least 1"):
        stoker.Streams(range, 2, resume="state", save_every=0)
