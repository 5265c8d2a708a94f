"""Promise 2: exactly once and in order, with `on_error` as the counted exception."""

import os
import signal
import time

import numpy as np
import pytest
from coordination import wait_until
from oracle import assert_same, batches_of, chunks, flat, lists
from sources import SLOW, Indexed, dying_once, failing_at, row

import stoker


@pytest.mark.parametrize(
    ("length", "batch_size"), [(0, 4), (1, 1), (3, 8), (32, 16), (50, 17), (100, 33), (5000, 1024)]
)
def test_samples_arrive_once_and_in_order(load, workers, length, batch_size):
    loader = load(Indexed(length), batch_size, workers=workers)
    expected = chunks(range(length), batch_size)
    assert len(loader) == len(expected)
    assert [lists(loader), lists(loader)] == [expected, expected]


@pytest.mark.parametrize("length", [3, 8, 11])
def test_drop_last_drops_only_a_short_batch(load, length):
    loader = load(Indexed(length), 4, drop_last=True)
    assert len(loader) == length // 4
    assert lists(loader) == chunks(range(length // 4 * 4), 4)


def test_the_default_batch_holds_one_sample():
    with stoker.Loader(Indexed(3)) as loader:
        assert lists(loader) == [[0], [1], [2]]


@pytest.mark.everywhere
def test_a_late_sample_is_not_overtaken(load, journal):
    def sample(index):
        if index == 0:
            journal.wait("later", 4)
        elif index >= 4:
            journal.note("later")
        return index

    assert lists(load(Indexed(16, sample), 2, prefetch=8)) == chunks(range(16), 2)


@pytest.mark.parametrize("collate", ["stack", np.stack], ids=["stack", "function"])
@pytest.mark.everywhere
def test_samples_of_uneven_cost_keep_their_rows(load, collate):
    def sample(index):
        time.sleep(SLOW * (index % 7 == 0))
        return row(index)

    assert_same(
        list(load(Indexed(150, sample), 20, workers=4, collate=collate)), batches_of(Indexed(150, row), 20)
    )


@pytest.mark.parametrize("length", [1, 2, 3, 64, 65, 1000])
def test_shuffle_is_a_permutation(load, length):
    assert sorted(flat(load(Indexed(length), 7, shuffle=True, workers=0))) == list(range(length))


def test_shuffle_follows_seed_and_epoch_and_not_batch_size(load):
    loader = load(Indexed(200), 16, shuffle=True, seed=1)
    first, second = flat(loader), flat(loader)
    assert flat(load(Indexed(200), 9, shuffle=True, seed=1)) == first
    other_seed = flat(load(Indexed(200), 16, shuffle=True, seed=2))
    assert len({tuple(order) for order in (range(200), first, second, other_seed)}) == 4


def test_shuffle_mixes_the_whole_source(load):
    order = np.array(flat(load(Indexed(5000), 500, shuffle=True)))
    assert abs(np.corrcoef(order, np.arange(5000))[0, 1]) < 0.1
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.1
    assert len(np.unique(np.diff(order))) > 2500


@pytest.mark.parametrize("collate", ["stack", "list", np.array], ids=["stack", "list", "function"])
@pytest.mark.parametrize("delay", [0, SLOW])
@pytest.mark.long_after_first
def test_an_executor_that_dies_in_a_sample_costs_only_time(load, journal, delay, collate):
    loader = load(Indexed(40, dying_once(journal, 21), delay), 8, collate=collate)
    assert flat(loader) == list(range(40))
    # The death may have come in the prefetch of the next epoch.
    assert wait_until(lambda: loader.stats()["restarts"], "the restart") == 1


@pytest.mark.everywhere
def test_executors_killed_at_any_moment_lose_no_row(load, start):
    def sample(index):
        return row(index), os.getpid()

    rows, killed = [], set()
    for step, (batch, pids) in enumerate(load(Indexed(800, sample), 8, workers=3, start=start)):
        rows.append(batch)
        if step % 30 == 5 and int(pids[0]) not in killed:
            killed.add(int(pids[0]))
            os.kill(pids[0], signal.SIGKILL)
    assert_same(rows, batches_of(Indexed(800, row), 8))


@pytest.mark.parametrize("delay", [0, SLOW])
@pytest.mark.everywhere
def test_skip_shortens_batches_and_logs_and_counts(load, workers, caplog, delay):
    loader = load(Indexed(12, failing_at(0, 5, 6, 11), delay), 4, on_error="skip", workers=workers)
    assert lists(loader) == [[1, 2, 3], [4, 7], [8, 9, 10]]
    stats = loader.stats()
    assert (stats["skipped"], stats["replaced"], stats["samples"]) == (4, 0, 8)
    assert "corrupt file 0" in caplog.text


def test_skipping_a_whole_batch_goes_on_with_the_next(load, workers):
    loader = load(Indexed(6, failing_at(2, 3)), 2, on_error="skip", workers=workers)
    assert lists(loader) == [[0, 1], [4, 5]]


@pytest.mark.parametrize(
    "build",
    [
        lambda fn: Indexed(12, fn, SLOW),
        lambda fn: stoker.Map(lambda: (yield from range(12)), fn),
        lambda fn: stoker.Callback(lambda info: fn(info.idx_in_epoch), length=12),
    ],
    ids=["indexed", "map", "callback"],
)
def test_replace_fills_the_row_by_a_fixed_rule(load, caplog, build):
    bad = (1, 7, 11)
    loader = load(build(failing_at(*bad)), 4, on_error="replace", workers=3)
    values = flat(loader)
    assert len(values) == 12
    assert all(value not in bad if place in bad else value == place for place, value in enumerate(values))
    assert (loader.stats()["replaced"], loader.stats()["skipped"]) == (3, 0)
    assert "corrupt file 1" in caplog.text
    assert values == flat(load(build(failing_at(*bad)), 4, on_error="replace", workers=0))


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_one_error_beyond_max_errors_is_raised(load, workers, on_error):
    batches = iter(
        load(Indexed(400, failing_at(1, 5, 9)), 4, on_error=on_error, max_errors=2, workers=workers)
    )
    assert [next(batches)[0], next(batches)[0]] == [0, 4]
    with pytest.raises(stoker.SampleError, match="max_errors") as caught:
        next(batches)
    assert caught.value.index == 9


def test_max_errors_counts_each_pass_anew(load):
    loader = load(Indexed(4, failing_at(1, 2)), 4, on_error="skip", max_errors=2)
    assert [lists(loader) for _ in range(3)] == [[[0, 3]]] * 3
    assert loader.stats()["skipped"] == 6


def test_replace_gives_up_when_every_sample_fails(load, workers):
    with pytest.raises(stoker.SampleError, match="corrupt file"):
        list(load(Indexed(4, failing_at(*range(4))), 2, on_error="replace", workers=workers))
