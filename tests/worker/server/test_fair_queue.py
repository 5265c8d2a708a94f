"""The worker's queue: order, limits, fairness and streams."""

import itertools
import random
from collections import Counter, defaultdict

import pytest
import scheduler_simulation as simulation
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stoker_protocol.messages.orders import Mark, Read, Span
from stoker_protocol.messages.tasks import Task
from stoker_worker.server.fair_queue import MOST_ROUNDS, PATIENCE_SECONDS, FairQueue

ids = defaultdict(itertools.count)  # by feed, as each scheduler numbers its own


def task(feed, number, *, seconds=None, stream=None):
    order = Span(0, 0, 1) if stream is None else Read(0, 1, stream, Mark())
    return Task(
        next(ids[feed]), feed, number, simulation.settings().recipe, order, 0, 1, None, None, None, seconds
    )


def queue_of(*limits):
    """Feed n has job n, whose executors are 10 * n onward."""
    queue = FairQueue()
    for feed, limit in enumerate(limits):
        queue.add_feed(feed, feed, limit)
        for executor in range(limit):
            queue.add_executor(10 * feed + executor, feed)
    return queue


def test_the_oldest_batch_goes_first():
    queue = queue_of(2)
    for number in (5, 1, 3):
        queue.submit(task(0, number))
    assert [each.number for _, each in queue.assign(0)] == [1, 3]


def test_only_short_tasks_wait_inside_an_executor_and_never_behind_a_younger_batch():
    queue = queue_of(1)
    for number in (4, 5):
        queue.submit(task(0, number, seconds=1e-4))
    queue.submit(task(0, 6, seconds=1.0))
    assert [each.number for _, each in queue.assign(0)] == [4, 5]
    queue.submit(task(0, 2, seconds=1e-4))
    assert queue.assign(0) == []


def test_feeds_share_executor_time_evenly_whatever_their_tasks_cost():
    queue, costs, spent = queue_of(1, 1), (0.001, 0.1), Counter()
    for number in range(2000):
        for feed, seconds in enumerate(costs):
            queue.submit(task(feed, number, seconds=seconds))
    running = []
    while sum(spent.values()) < 3:
        running += queue.assign(0)
        executor, each = running.pop(0)
        queue.finish(executor, each.seconds)
        spent[each.feed] += each.seconds
    assert abs(spent[0] - spent[1]) < 0.15


def test_a_feed_that_is_shut_out_gets_one_executor_over_the_budget():
    queue = queue_of(2, 2)
    for number in range(4):
        queue.submit(task(0, number))
    assert len(queue.assign(0)) == 2
    for number in range(4):
        queue.submit(task(1, number))
    assert queue.assign(0) == queue.assign(PATIENCE_SECONDS / 2) == []
    ((executor, each),) = queue.assign(PATIENCE_SECONDS)
    assert each.feed == 1
    assert queue.assign(5 * PATIENCE_SECONDS) == []
    queue.finish(executor, 0.1)
    assert len(queue.assign(5 * PATIENCE_SECONDS)) == 1


def test_streams_wait_for_executors_that_are_still_starting():
    queue = FairQueue()
    queue.add_feed(0, 0, 2)
    queue.add_executor(0, 0)
    for stream in range(2):
        queue.submit(task(0, stream, stream=stream))
    assert len(queue.assign(0)) == 1
    queue.finish(0, 0.1)
    assert queue.assign(0) == []
    queue.add_executor(1, 0)
    assert [executor for executor, _ in queue.assign(0)] == [1]


def test_streams_do_not_wait_for_ever_for_an_executor_that_is_stuck():
    queue = FairQueue()
    queue.add_feed(0, 0, 2)
    queue.add_executor(0, 0)
    for stream in range(2):
        queue.submit(task(0, stream, stream=stream))
    queue.assign(0)
    queue.finish(0, 0.1)
    assert queue.awaits_executors()
    assert [each.order.stream for _, each in queue.assign(PATIENCE_SECONDS)] == [1]
    assert not queue.awaits_executors()


def test_a_stream_stays_on_its_executor_until_that_dies():
    queue = queue_of(2)
    for stream in range(2):
        queue.submit(task(0, stream, stream=stream))
    home = {each.order.stream: executor for executor, each in queue.assign(0)}
    assert len(set(home.values())) == 2
    queue.finish(home[0], 0.1)
    queue.submit(task(0, 2, stream=1))
    assert queue.assign(0) == []
    assert len(queue.remove_executor(home[1], 0)) == 1
    assert [executor for executor, _ in queue.assign(0)] == [home[0]]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers())
def test_every_task_runs_once_within_the_limits(limits, seed):
    chance, queue = random.Random(seed), queue_of(*limits)
    costs, streams = (None, 1e-4, 1.0), (None, None, 0, 1, 2)
    waiting = [
        task(chance.randrange(len(limits)), n, seconds=chance.choice(costs), stream=chance.choice(streams))
        for n in range(60)
    ]
    expected, finished, held = sorted((each.feed, each.id) for each in waiting), [], {}
    while len(finished) < len(expected):
        if waiting and (not held or chance.random() < 0.5):
            queue.submit(waiting.pop(0))
        elif chance.random() < 0.1:
            executor = chance.choice(list(held))
            assert queue.remove_executor(executor, executor // 10) == held[executor]
            for each in held.pop(executor):
                queue.submit(each)
            queue.add_executor(executor, executor // 10)
        else:
            executor = chance.choice(list(held))
            each = queue.finish(executor, 0.01)
            finished.append((each.feed, each.id))
            assert held[executor].pop(0) is each
            held = {other: tasks for other, tasks in held.items() if tasks}
        for executor, each in queue.assign(0):
            assert executor // 10 == each.feed
            held.setdefault(executor, []).append(each)
        assert len(held) <= max(limits)
    assert sorted(finished) == expected


def test_an_owner_gains_nothing_by_opening_more_feeds():
    queue, spent, running = FairQueue(), Counter(), []
    queue.add_executor(0, "job")
    for feed, owner in enumerate("aaab"):
        queue.add_feed(feed, "job", 1, owner)
        for number in range(600):
            queue.submit(task(feed, number))
    for _ in range(600):
        running += queue.assign(0)
        spent[queue.finish(running.pop()[0], 0.01).feed] += 1
    assert [round(spent[feed], -1) for feed in range(4)] == [100, 100, 100, 300]


def shares(queue, strides, turns):
    """Feed n sends this worker one of every `strides[n]` tasks. Returns how many of each have run."""
    counts, had = Counter(), vars(queue).setdefault("had_in_all", Counter())

    def submit(feed):
        had[feed] += 0.1 * (strides[feed] - 1)
        queue.submit(replace(task(feed, 0, seconds=0.1), had=had[feed]))

    for feed in [*range(len(strides))] * 2:
        submit(feed)
    for _ in range(turns):
        ((executor, each),) = queue.assign(0)
        queue.finish(executor, 0.1)
        counts[each.feed] += 1
        had[each.feed] += 0.1
        submit(each.feed)
    for feed in range(len(strides)):
        queue.cancel(feed)
    return counts


def test_a_trainer_that_gets_more_elsewhere_gets_less_here_until_that_ends():
    queue = queue_of(1, 1)
    counts = shares(queue, (3, 1), 600)
    assert abs(counts[1] - 3 * counts[0]) <= 4  # as much in all
    shares(queue, (1, 1), 600)
    assert abs(shares(queue, (1, 1), 200)[0] - 100) < 5


def test_trainers_that_get_as_much_elsewhere_come_out_even_in_all():
    counts = shares(queue_of(1, 1), (8, 16), 600)
    assert 0.9 < 8 * counts[0] / (16 * counts[1]) < 1.15


def test_no_lead_elsewhere_shuts_a_trainer_out():
    counts = shares(queue_of(1, 1), (500, 1), 340)
    assert counts[0] >= 340 / (1 + MOST_ROUNDS) - 1


def test_a_feed_owes_nothing_for_the_time_that_it_was_alone():
    queue = queue_of(1, 1)
    shares(queue, (1,), 100)
    queue.submit(task(1, 0))
    assert abs(shares(queue, (1, 1), 100)[0] - 50) < 3


def test_feeds_that_wait_their_turn_stay_within_the_budget():
    queue, running = queue_of(*[1] * 6), []
    for number, feed in itertools.product(range(20), range(6)):
        queue.submit(task(feed, number))
    for step in range(60):
        running += queue.assign(step * PATIENCE_SECONDS / 2)
        assert len(running) == 1
        queue.finish(running.pop()[0], PATIENCE_SECONDS / 2)


def test_each_further_executor_over_the_budget_takes_twice_as_long():
    queue = queue_of(*[1] * 4)
    for feed in range(4):
        queue.submit(task(feed, 0))
    assert [step for step in range(20) if queue.assign(step * PATIENCE_SECONDS)] == [0, 1, 3, 7]


def test_slow_samples_on_all_executors_are_not_taken_for_stuck_ones():
    queue = queue_of(1, 1)
    for feed in range(2):
        queue.submit(task(feed, 0, seconds=2.0))
    assert [second for second in range(30) if queue.assign(second)] == [0, 12]


class Crowd:
    """Eight trainers on one executor. Each gets 16 s elsewhere for each round of 1 s tasks here."""

    def __init__(self):
        self.queue, self.had = queue_of(*[1] * 9), Counter()
        for feed in range(8):
            self.submit(feed)
        self.turns(40)

    def submit(self, feed, *, ahead=16.0):
        self.queue.submit(replace(task(feed, 0, seconds=1.0), had=self.had[feed], ahead=ahead))

    def turns(self, count, *, seconds=1.0):
        """Whose they were."""
        feeds = []
        for _ in range(count):
            ((executor, each),) = self.queue.assign(0)
            self.queue.finish(executor, seconds)
            feeds.append(each.feed)
            self.had[each.feed] += seconds + 16
            if each.feed < 8:
                self.submit(each.feed)
        return feeds


def test_one_slow_sample_costs_a_trainer_with_many_workers_at_most_a_turn():
    crowd = Crowd()
    (unlucky,) = crowd.turns(1, seconds=8.0)
    assert unlucky in crowd.turns(16)


def test_a_light_user_of_a_crowded_worker_goes_next():
    crowd = Crowd()
    crowd.submit(8, ahead=4.0)
    assert 8 in crowd.turns(8)
    for _ in range(5):
        crowd.turns(19)
        crowd.submit(8, ahead=4.0)
        assert crowd.turns(1) == [8]


def test_a_task_with_nothing_ahead_of_it_passes_those_that_are_needed_later():
    waits = []
    for ahead in (0.0, 64.0):
        crowd = Crowd()
        crowd.submit(8, ahead=ahead)
        waits.append(crowd.turns(40).index(8))
    assert waits[0] < 8 < 16 <= waits[1]


@pytest.mark.parametrize("lead", [1e3, 1e9])
def test_a_great_lead_elsewhere_holds_a_task_up_for_a_few_rounds_only(lead):
    crowd = Crowd()
    (leader,) = crowd.turns(1)
    crowd.had[leader] += lead
    crowd.queue.cancel(leader)
    crowd.submit(leader)
    assert crowd.turns(4 * 8).index(leader) > 8


def test_shares_follow_the_time_that_trainers_say_they_have_had():
    queue, had, counts = queue_of(1, 1), Counter(), Counter()
    for feed in (0, 0, 1, 1):
        queue.submit(replace(task(feed, 0, seconds=0.1), had=0.0, ahead=1.0))
    for _ in range(300):
        ((executor, each),) = queue.assign(0)
        queue.finish(executor, 0.1)
        counts[each.feed] += 1
        had[each.feed] += (0.4, 0.8)[each.feed]
        queue.submit(replace(task(each.feed, 0, seconds=0.1), had=had[each.feed], ahead=1.0))
    assert abs(counts[0] - 200) <= 2


def test_a_crowd_is_served_in_turn_and_within_the_budget():
    queue = FairQueue()
    for feed in range(200):
        queue.add_feed(feed, 0, 2, owner=feed)
        for number in range(2):
            queue.submit(task(feed, number))
    for executor in range(3):
        queue.add_executor(executor, 0)
    running, served = queue.assign(0), []
    while running:
        assert len(running) <= 2
        served.append(queue.finish(running.pop(0)[0], 0.001).feed)
        running += queue.assign(0.001 * len(served))
    assert sorted(served) == sorted([*range(200)] * 2)
    assert len(set(served[:210])) == 200


@pytest.mark.parametrize("one_owner", [False, True])
def test_priorities_weigh_the_time_of_a_busy_worker(one_owner):
    queue, served = FairQueue(), []
    for feed, priority in enumerate((1, 4)):
        queue.add_feed(feed, 0, 1, "trainer" if one_owner else feed, priority)
        for number in range(500):
            queue.submit(task(feed, number, seconds=0.1))
    queue.add_executor(0, 0)
    for step in range(500):
        queue.assign(step / 10)
        served.append(queue.finish(0, 0.1).feed)
    assert served.count(1) / served.count(0) == pytest.approx(4, rel=0.05)
