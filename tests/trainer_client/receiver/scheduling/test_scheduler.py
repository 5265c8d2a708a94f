"""The schedulers under any order of events."""

import random

import pytest
import scheduler_simulation as simulation
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from scheduler_simulation import ROW_BYTES, World

from stoker.receiver.messages import Cursor
from stoker.receiver.scheduling.plans import Counted
from stoker.receiver.scheduling.scheduler import Scheduler
from stoker.receiver.scheduling.stream_scheduler import StreamScheduler
from stoker_protocol.messages.tasks import Done, Fault, Kind, SourceInfo
from stoker_protocol.ring.allocator import Allocator

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
tunings = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 20),
        "workers": st.integers(1, 5),
        "prefetch": st.none() | st.integers(1, 4),
        "memory": st.sampled_from([1, 200_000, 1 << 30]),
        "drop_last": st.booleans(),
    }
)


def indexed(length, *, kind=Kind.INDEXED, world=(), **tuning):
    chosen = simulation.settings(**tuning)
    ring = Allocator(chosen.memory)
    plan = Counted(chosen, SourceInfo(kind, "", length))
    made = World(Scheduler(0, chosen, plan, ring, splittable=True), **dict(world))
    made.ring = ring
    made.seek(Cursor())
    return made


def streams(lengths, cursor, **tuning):
    chosen = simulation.settings(**tuning)
    made = World(
        StreamScheduler(0, chosen, len(lengths), Allocator(chosen.memory)), ends=dict(enumerate(lengths))
    )
    made.seek(cursor)
    return made


def lap_of(world, cursor, chance, *, stop_after=None):
    """The batches to the lap's end, with seeks to the present place thrown in; and the cursor behind them."""
    batches, lap = [], cursor.lap
    while cursor.lap == lap and len(batches) != stop_after:
        if chance.random() < 0.01:
            world.seek(cursor)
        if taken := world.step(chance):
            delivery, samples = taken
            after = delivery.after
            cursor = replace(after, marks=cursor.marks | after.marks) if after.lap == lap else after
            batches += [samples] if samples else []
    return batches, cursor


def chunks(items, size, drop_last):
    cut = [items[start : start + size] for start in range(0, len(items), size)]
    return [batch for batch in cut if len(batch) == size or not drop_last]


@quick
@given(tunings, st.integers(0, 60), st.booleans(), st.sets(st.integers(0, 60), max_size=4), st.integers())
def test_every_sample_comes_once_and_in_order(tuning, length, announced, misfits, seed):
    chance = random.Random(seed)
    behaviour = {"ends": {None: length}, "misfits": misfits, "seconds": chance.choice([1e-6, 0.004, 0.1])}
    world = indexed(length if announced else None, kind=Kind.CALLBACK, world=behaviour, **tuning)
    expected = chunks(list(range(length)), tuning["batch_size"], tuning["drop_last"])
    for lap in range(2):
        assert lap_of(world, Cursor(lap), chance) == (expected, Cursor(lap + 1))
    assert world.most_ahead <= (tuning["prefetch"] or 64)


@quick
@given(tunings, st.lists(st.integers(0, 30), min_size=1, max_size=5), st.integers(0, 8), st.integers())
def test_streams_come_in_one_order_whatever_the_timing_or_a_resume(tuning, lengths, stop_after, seed):
    size, chance = tuning["batch_size"], random.Random(seed)
    calm = streams(lengths, Cursor(), batch_size=size, workers=1, prefetch=1)
    everything, _ = lap_of(calm, Cursor(), random.Random(0))
    assert {len(batch) for batch in everything[:-1]} <= {size}
    for stream, length in enumerate(lengths):
        assert [p for batch in everything for s, p in batch if s == stream] == list(range(length))

    batches, cursor = lap_of(streams(lengths, Cursor(), **tuning), Cursor(), chance, stop_after=stop_after)
    if cursor.lap == 0:
        batches += lap_of(streams(lengths, cursor, **tuning), cursor, chance)[0]
    assert batches == [batch for batch in everything if len(batch) == size or not tuning["drop_last"]]


@quick
@given(st.lists(st.integers(0, 30), min_size=1, max_size=5), *[st.integers(1, 12)] * 3, st.integers())
def test_streams_resume_at_another_batch_size(lengths, size, new_size, stop_after, seed):
    chance = random.Random(seed)
    batches, cursor = lap_of(
        streams(lengths, Cursor(), batch_size=size), Cursor(), chance, stop_after=stop_after
    )
    if cursor.lap == 0:
        batches += lap_of(streams(lengths, cursor, batch_size=new_size), cursor, chance)[0]
    expected = [(stream, position) for stream, length in enumerate(lengths) for position in range(length)]
    assert sorted(sample for batch in batches for sample in batch) == expected


def test_the_first_batch_is_spread_and_tiny_batches_are_not():
    world = indexed(10**6, batch_size=4, workers=4, world={"seconds": 1e-6})
    assert [(task.number, task.first, task.stop) for task in world.tasks] == [(0, r, r + 1) for r in range(4)]
    for _ in range(30):
        world.finish(0)
    youngest = max(world.tasks, key=lambda task: task.number)
    assert (youngest.first, youngest.stop, youngest.parts) == (0, 4, None)
    assert youngest.layout is not None


def test_a_trainer_that_takes_nothing_stops_the_ring_at_its_limit():
    limit = 20 * 4 * ROW_BYTES
    world = indexed(10**6, batch_size=4, memory=limit, prefetch=1000)
    while world.tasks:
        world.finish(0)
    assert limit / 2 < world.ring.used <= limit
    assert world.deliveries[-1].full


@pytest.mark.parametrize("rows", [(1, 1, 1), (0, 1, 0, 1, 0)])
def test_the_third_crash_on_one_sample_fails_its_batch(rows):
    world = indexed(100, batch_size=2, workers=1, prefetch=1)
    world.finish(0)
    for row in rows:
        assert not world.deliveries
        world.crash(0, row)
    assert world.deliveries[0].fault.row == rows[-1]


def test_the_lowest_failed_row_is_reported_without_waiting_for_later_ones():
    world = indexed(100, batch_size=4, prefetch=1)
    first, second, third, _hung = world.tasks
    for task in (third, second):
        world.tasks.remove(task)
        world.scheduler.done(Done(task.id, fault=Fault("raised", row=task.first)))
    world.advance()
    assert not world.deliveries
    world.finish(world.tasks.index(first))
    assert world.deliveries[0].fault.row == 1


def test_a_slow_batch_that_idles_the_executors_asks_for_a_wider_window():
    world = indexed(10**6, batch_size=1, workers=2)
    assert world.scheduler.held_up_by() is None
    while len(world.tasks) > 1:
        world.finish(1)
    assert world.scheduler.held_up_by() == 0
    assert world.scheduler.forecast.widen()
    world.advance()
    assert len(world.tasks) > 1


@quick
@given(tunings, st.integers(1, 60), st.sets(st.integers(0, 60), max_size=4), st.integers())
def test_a_slot_that_may_still_be_written_is_never_used_again(tuning, length, misfits, seed):
    chance, zombies, batches = random.Random(seed), set(), []
    world = indexed(length, world={"misfits": misfits}, **tuning)
    while not batches or batches[-1][0].after.lap == 0:
        if world.tasks and chance.random() < 0.03:
            task = world.tasks.pop(chance.randrange(len(world.tasks)))
            zombies |= {slot.offset for slot in (task.spare, None if task.parts else task.slot) if slot}
            world.scheduler.abandoned(task.id, unsafe=True, parts_lost=False)
            world.advance()
        elif taken := world.step(chance):
            assert not zombies & {slot.offset for slot in taken[0].slots()}
            batches.append(taken)
    expected = chunks(list(range(length)), tuning["batch_size"], tuning["drop_last"])
    assert [samples for _, samples in batches if samples] == expected


def test_a_task_s_expected_cost_rides_out_a_slow_sample_and_follows_a_change():
    world = indexed(10_000, batch_size=1, prefetch=1)

    def expected_after(seconds, times):
        world.seconds = seconds
        for _ in range(times):
            world.finish(0)
            world.take()
        return world.tasks[0].seconds

    assert expected_after(0.1, 20) == pytest.approx(0.1)
    assert expected_after(0.5, 1) < 0.13
    assert expected_after(0.001, 30) < 0.005
