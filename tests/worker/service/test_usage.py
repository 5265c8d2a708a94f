"""The worker's books, with the clock in the test's hands."""

import math

import msgspec
import pytest

from stoker_protocol.messages import wire
from stoker_protocol.messages.orders import Recipe, Span
from stoker_protocol.messages.tasks import Done, Fault, Form, Manifest, Task
from stoker_protocol.system.channel import decode, encode
from stoker_worker.service.usage import (
    KEEP_SECONDS,
    MAX_NAMES,
    MAX_RUNS,
    OTHERS,
    SCRAPE_SECONDS,
    Owner,
    Usage,
)

RECIPE = Recipe(0, False, 4, 0, "raise", False)


def task(number):
    return Task(number, 0, number, RECIPE, Span(0, 0, 4), 0, 4, None, None, None, None)


def opened(usage, name, feed=0, run=""):
    return usage.open(feed, "trainer", wire.Loader(name, feed, run=run))


@pytest.mark.parametrize(
    ("busy", "waited", "demand"),
    [
        (4, {}, 4),
        (4, {"workers": 0.5}, 8),
        (4, {"workers": 1.0}, 16),
        (4, {"network": 0.5}, 4),
        (4, {"device": 0.3, "setup": 0.3}, 4),
        (4, {"workers": 0.2, "network": 0.5}, 5),
        (4, {"a cause of a later release": 0.5}, 4),
        (1, {"workers": 0.9}, 1),  # as for one stream
    ],
)
def test_demand_rises_only_for_trainers_that_more_executors_would_help(busy, waited, demand):
    usage = Usage()
    account, before = opened(usage, "a"), 0
    for second in range(20):
        before = account.totals.demand_seconds
        for number in range(busy):
            account.done(task(number), Done(number, Form.BATCH, count=4, seconds=1.0))
        account.pulse(wire.Pulse(0, 3, 1.0, waited))
        usage.tick(second, [], executors=4)
    assert account.totals.demand_seconds - before == pytest.approx(demand)
    assert account.totals.busy_seconds == 20 * busy


def test_a_long_task_counts_as_it_goes_and_only_once():
    usage = Usage()
    account = opened(usage, "a")
    for second in range(100, 161):
        usage.tick(second, [task(7)], executors=1)
    assert account.totals.busy_seconds == 60
    assert account.status().executors == 1
    account.done(task(7), Done(7, Form.BATCH, count=4, seconds=60.5))
    usage.tick(161, [], executors=1)
    assert account.totals.busy_seconds == 60.5


def test_names_beyond_the_limit_share_one_series_until_others_have_left():
    usage = Usage()
    for feed in range(MAX_NAMES + 5):
        opened(usage, f"run {feed}", feed).done(task(0), Done(0, Form.BATCH, count=4))
    assert len(usage.totals) == MAX_NAMES + 1
    assert usage.totals[Owner(OTHERS)].samples == 20

    usage.close(0)
    assert (
        opened(usage, "early", 100).totals is usage.totals[Owner(OTHERS)]
    )  # "run 0" may not have been scraped
    usage.tick(SCRAPE_SECONDS + 1, [], executors=1)
    assert opened(usage, "late", 101).totals is usage.totals[Owner("late")]
    assert Owner("run 0") not in usage.totals


def test_runs_beyond_the_limit_keep_their_loaders_name():
    usage = Usage()
    for feed in range(MAX_RUNS + 5):
        opened(usage, "train", feed, f"run {feed}").done(task(0), Done(0, Form.BATCH, count=4))
    assert len(usage.totals) == MAX_RUNS + 2
    assert usage.totals[Owner("train", OTHERS)].samples == 20
    assert opened(usage, "train", 100, "run 1").totals is usage.totals[Owner("train", "run 1")]
    assert opened(usage, "train", 101).totals is usage.totals[Owner("train")]

    usage.close(0)
    assert opened(usage, "test", 102, "early").totals is usage.totals[Owner("test", OTHERS)]
    usage.tick(SCRAPE_SECONDS + 1, [], executors=1)
    assert opened(usage, "train", 103, "late").totals is usage.totals[Owner("train", "late")]
    assert Owner("train", "run 0") not in usage.totals


def test_a_name_keeps_its_place_while_any_of_its_runs_is_open():
    usage = Usage()
    for feed in range(2 * MAX_NAMES):
        opened(usage, f"name {feed // 2}", feed, f"run {feed}")
    for feed in 0, 2, 3:
        usage.close(feed)
    usage.tick(SCRAPE_SECONDS + 1, [], executors=1)
    assert opened(usage, "new", 100, "a").totals is usage.totals[Owner("new", "a")]
    assert opened(usage, "newer", 101, "a").totals is usage.totals[Owner(OTHERS)]
    assert {"name 0", "name 1"} & {owner.loader for owner in usage.totals} == {"name 0"}


def test_the_profiler_is_in_no_total_but_shows_in_top():
    usage = Usage()
    account = usage.open(0, "trainer", wire.Loader("Photos", 0), "profile of Photos")
    account.done(task(0), Done(0, Form.BATCH, count=4, seconds=1.0))
    account.done(task(1), Done(1, fault=Fault("raised")))
    assert [each.loader.name for each in usage.statuses()] == ["Photos"]
    usage.close(0)
    assert {owner: each.samples for owner, each in usage.totals.items()} == {Owner(OTHERS): 0}
    assert not usage.errors


def test_a_name_outlasts_its_loader_for_a_while():
    usage = Usage()
    opened(usage, "stays", 0)
    opened(usage, "goes", 1).done(task(0), Done(0, Form.BATCH, count=4))
    usage.tick(5000, [], executors=1)
    usage.close(1)
    usage.tick(5000 + KEEP_SECONDS - 1, [], executors=1)
    assert usage.totals[Owner("goes")].samples == 4
    usage.tick(5000 + KEEP_SECONDS + 1, [], executors=1)
    assert set(usage.totals) == {Owner("stays"), Owner(OTHERS)}


def test_a_long_name_is_cut():
    usage = Usage()
    opened(usage, "\x00é" * 100_000, run="\n" * 100_000)
    (owner,) = set(usage.totals) - {Owner(OTHERS)}
    assert all(len(name) == 64 and name.isprintable() for name in owner)


@pytest.mark.parametrize(
    ("workers", "seconds", "waited"), [(0, 1, 0), (1, -1, 0), (1, math.nan, 0), (1, 1, math.inf), (1, 1, -1)]
)
def test_a_pulse_that_would_spoil_a_counter_is_refused(workers, seconds, waited):
    with pytest.raises(ValueError):
        decode(wire.ToWorker, encode([wire.Ping(pulse=wire.Pulse(0, workers, seconds, {"workers": waited}))]))


@pytest.mark.parametrize(
    ("incoming", "message"),
    [
        (wire.ToWorker, wire.Ping()),
        (wire.ToWorker, wire.Open(0, Manifest("a", {}, {}, {}, {}), None, None)),
        (wire.FromWorker, wire.Welcome(1, "0.1.0", "3.11", "a", 2)),
    ],
)
def test_releases_with_fewer_and_with_more_fields_are_understood(incoming, message):
    fields = msgspec.msgpack.decode(encode(message))
    assert decode(incoming, encode([fields[:-1], [*fields, {"new": 1}]])) == [message, message]
