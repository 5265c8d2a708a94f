"""Where the next iter() starts, from sequences of events. No loader runs."""

import pytest

from stoker.reading.progress import BEGUN, FINISHED, MOVED, READING, Place, Progress
from stoker.receiver.messages import Cursor
from stoker_protocol.errors import SampleError

LENGTH = 3  # batches in a pass


class Iterator:
    pass


def cursor_at(batch):
    return Cursor(*divmod(batch, LENGTH))


def after(events, steps=None, **keys):
    """Events are iter, next, fail, end, set:EPOCH and load:EPOCH.STEP."""
    progress = Progress(steps, cursor_at, **{"sampled": False, "supplied": False} | keys)
    iterator = Iterator()
    for event, _, argument in (word.partition(":") for word in events.split()):
        if event in ("next", "fail"):
            progress.go_on()
            following = cursor_at(progress.place.cursor.lap * LENGTH + progress.place.cursor.position + 1)
            (progress.took if event == "next" else progress.failed)(following, 0)
        elif event == "load":
            epoch, step = map(int, argument.split("."))
            progress.load(Place(epoch, step, step == LENGTH, cursor_at(epoch * LENGTH + step)))
        elif event == "set":
            progress.set_epoch(int(argument))
        else:
            progress.ended() if event == "end" else progress.begin(iterator)
    return progress, iterator


@pytest.mark.parametrize(
    ("events", "phase", "epoch", "step"),
    [
        ("", BEGUN, 0, 0),
        ("iter iter", BEGUN, 0, 0),
        ("iter end", BEGUN, 0, 0),
        ("iter next", READING, 1, 0),
        ("iter next next next end", READING, 1, 0),
        ("iter fail", BEGUN, 0, 0),
        ("iter set:4", MOVED, 4, 0),
        ("iter next set:0", READING, 0, 0),
        ("iter next set:4 next", READING, 4, 0),
        ("load:2.1", MOVED, 2, 1),
        ("load:2.1 set:2", MOVED, 2, 1),
        ("load:2.1 set:5 set:2", MOVED, 2, 1),
        ("load:2.1 set:5", MOVED, 5, 0),
        ("set:5 load:2.1 iter", BEGUN, 2, 1),
        ("load:2.3", FINISHED, 3, 0),
        ("load:2.3 set:7", FINISHED, 7, 0),
        ("load:2.3 set:2", MOVED, 2, 3),
    ],
)
def test_where_the_next_iter_starts(events, phase, epoch, step):
    progress, _ = after(events)
    assert (progress.phase, *progress.upcoming()[:2]) == (phase, epoch, step)


@pytest.mark.parametrize(
    ("events", "cursor"),
    [("iter next", Cursor(0, 1)), ("iter next next set:1", Cursor(0, 2)), ("set:4", Cursor(2, 2))],
)
def test_with_steps_an_epoch_goes_on_from_the_last_unless_it_is_chosen(events, cursor):
    assert after(events, steps=2)[0].upcoming().cursor == cursor


@pytest.mark.parametrize(
    ("events", "live"),
    [
        ("iter load:1.1", True),
        ("iter load:1.3 load:1.1", True),
        ("iter next load:1.1", False),
        ("iter end", False),
    ],
)
def test_a_state_ends_an_iterator_only_if_that_has_given_a_batch(events, live):
    progress, iterator = after(events)
    assert progress.is_live(iterator) == live


def test_prefetch_aims_at_the_next_epoch_only_once_no_iterator_wants_this_one():
    progress, iterator = after("iter next")
    assert progress.to_prefetch() is None
    del iterator
    assert progress.to_prefetch() == Place(1, cursor=Cursor(1))
    assert after("set:1")[0].to_prefetch() is None
    assert after("iter next end", sampled=True)[0].to_prefetch() is None


def test_a_failed_batch_is_passed_only_by_the_next_call():
    assert after("iter next fail")[0].to_save().step == 1
    assert after("iter next fail next")[0].to_save().step == 3


def test_a_streams_error_stands_until_the_stream_is_read_anew():
    progress, iterator = after("iter next")
    progress.stream_failed(SampleError("bad", 1))
    for _ in range(2):
        with pytest.raises(SampleError):
            progress.go_on()
    assert progress.begin(iterator)
    progress.go_on()
    assert not progress.begin(iterator)


def test_an_iterator_that_was_made_before_a_finished_state_and_set_epoch_gives_that_epoch(load):
    finished, loader = load(range(4), 2, workers=0), load(range(4), 2, workers=0)
    list(finished)
    batches = iter(loader)
    loader.load_state_dict(finished.state_dict())
    loader.set_epoch(1)
    assert (len(list(batches)), loader.epoch) == (2, 1)
