"""Credit and streams with workers that are a long round trip away, without processes."""

import random

import pytest
import scheduler_simulation as simulation
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from scheduler_simulation import World

from stoker.receiver.messages import Cursor
from stoker.receiver.scheduling.credit import Distance
from stoker.receiver.scheduling.plans import Counted
from stoker.receiver.scheduling.scheduler import Scheduler
from stoker.receiver.scheduling.stream_scheduler import StreamScheduler
from stoker_protocol.messages.orders import Mark, Read
from stoker_protocol.messages.tasks import Done, Kind, SourceInfo
from stoker_protocol.ring.allocator import Allocator

FAR = Distance(0.04, chains=True)


class Executors(World):
    """They keep streams open, and may have one that has taken another way to its position."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.open = {}

    def run(self, task):
        read = task.order
        if not isinstance(read, Read):
            return super().run(task)
        lap, mark = self.open.get(read.stream, (None, Mark())) if read.chained else (read.lap, read.mark)
        if (lap, mark.position) != (read.lap, read.start):
            return Done(task.id, ended=True)
        # A stream that has strayed reads another's items.
        done = super().run(replace(task, order=replace(read, stream=-1)) if mark.digest else task)
        done.chained_to = mark.fingerprint() if read.chained else 0
        self.open.pop(read.stream, None)
        if done.mark:
            done.mark.digest = mark.digest
            self.open[read.stream] = read.lap, done.mark
        return done

    def disturb(self, chance):
        if self.tasks and chance.random() < 0.5:
            task = self.tasks.pop(chance.randrange(len(self.tasks)))
            self.scheduler.abandoned(task.id, unsafe=chance.random() < 0.5, parts_lost=False)
            self.advance()
        elif self.open:
            stream = chance.choice(list(self.open))
            lap, mark = self.open[stream]
            self.open[stream] = lap, replace(mark, digest=1)


class Saving(Executors):
    """Their streams have large states, which are saved at every tenth item or soon after."""

    def run(self, task):
        read = task.order
        if isinstance(read, Read) and not read.chained and read.start:
            assert read.mark.saved == state_at(read.start).saved
        done = super().run(task)
        if done.mark:
            mark = replace(state_at(done.mark.position), digest=done.mark.digest)
            self.open[read.stream] = read.lap, mark
            done.mark = (
                mark.brief()
                if read.chained and read.start and read.start // 10 == mark.position // 10
                else mark
            )
        return done


def state_at(position):
    return Mark(position, saved=str(position // 10) * 5000, saved_digest=1 + position // 10)


def streams(lengths, distance, executors=Executors, **tuning):
    chosen = simulation.settings(**tuning)
    scheduler = StreamScheduler(0, chosen, len(lengths), Allocator(chosen.memory))
    scheduler.forecast.distance = distance
    world = executors(scheduler, ends=dict(enumerate(lengths)), seconds=0.002)
    world.seek(Cursor())
    return world


def one_lap(world, chance, disturbance):
    batches, cursor = [], Cursor()
    while True:
        if chance.random() < disturbance:
            world.disturb(chance)
        if world.tasks and chance.random() < 0.6:
            world.finish(0)
        elif taken := world.step(chance):
            batches += [taken[1]] if taken[1] else []
            if taken[0].after.lap:
                return batches
            cursor = taken[0].after.completed_from(cursor)
            for mark in cursor.marks.values() if isinstance(world, Saving) else ():
                assert mark.ended or mark == state_at(mark.position)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(0, 70), min_size=1, max_size=4), st.integers(1, 5), st.integers(1, 4), st.integers()
)
def test_chained_reads_give_the_batches_of_plain_ones_whatever_goes_wrong(lengths, size, workers, seed):
    chance, tuning = random.Random(seed), {"batch_size": size, "workers": workers}
    expected = one_lap(streams(lengths, Distance(), **tuning), chance, 0)
    assert one_lap(streams(lengths, FAR, **tuning), chance, 0.1) == expected


@pytest.mark.parametrize("distance", [Distance(), FAR], ids=["near", "far"])
@pytest.mark.parametrize("seed", range(8))
def test_large_states_are_whole_where_they_are_needed_whatever_goes_wrong(distance, seed):
    chance, lengths, tuning = random.Random(seed), [70, 33], {"batch_size": 1 + seed % 4, "workers": 2}
    expected = one_lap(streams(lengths, Distance(), **tuning), chance, 0)
    assert one_lap(streams(lengths, distance, Saving, **tuning), chance, 0.1) == expected


@pytest.mark.parametrize(("distance", "out"), [(Distance(), 1), (Distance(0.04), 1), (FAR, 8)])
def test_a_far_stream_has_reads_out_for_the_whole_round_trip_if_its_workers_take_them(distance, out):
    world = streams([10**6], distance, workers=1)
    for _ in range(3):
        world.finish(0)
    assert len(world.tasks) == out
    assert world.scheduler.waits_for_round_trips == (distance == Distance(0.04))


def test_chaining_begins_again_after_a_miss():
    world = streams([10**6], FAR, workers=1)
    for turn in range(30):
        world.finish(0)
        if turn == 5:
            world.open.clear()
    assert sum(task.order.chained for task in world.tasks) >= 7


@pytest.mark.parametrize("seconds", [0.0002, 0.002, 0.06])
@pytest.mark.parametrize("prefetch", [None, 1])
def test_tasks_cover_the_round_trip_unless_prefetch_forbids_it(seconds, prefetch):
    chosen = simulation.settings(batch_size=1, workers=1, prefetch=prefetch)
    plan = Counted(chosen, SourceInfo(Kind.INDEXED, "", 10**6))
    world = World(Scheduler(0, chosen, plan, Allocator(chosen.memory), splittable=True), seconds=seconds)
    world.scheduler.forecast.distance = FAR
    world.seek(Cursor())
    for _ in range(3):
        world.finish(0)
        world.take()
    assert ((len(world.tasks) - 1) * seconds >= FAR.round_trip) == (prefetch is None)
    assert world.scheduler.waits_for_round_trips == (prefetch == 1)
