"""The worker's queue: order, limits, fairness and streams."""

import itertools
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from stoker_protocol.messages import Task
from stoker_protocol.orders import Mark, Read, Span
from stoker_worker.queue import PATIENCE_SECONDS, Queue
from unit import simulation

ids = itertools.count()


def task(feed, number, *, seconds=None, stream=None):
    order = Span(0, 0, 1) if stream is None else Read(0, 1, stream, Mark())
    return Task(next(ids), feed, number, simulation.settings().recipe, order, 0, 1, None, None, None, seconds)


def queue_of(*limits):
    """Feed n has job n, whose executors are 10 * n onward."""
    queue = Queue()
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
    expected, finished, held = sorted(each.id for each in waiting), [], {}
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
            finished.append(queue.finish(executor, 0.01).id)
            assert held[executor].pop(0).id == finished[-1]
            held = {other: tasks for other, tasks in held.items() if tasks}
        for executor, each in queue.assign(0):
            assert executor // 10 == each.feed
            held.setdefault(executor, []).append(each)
        assert len(held) <= max(limits)
    assert sorted(finished) == expected


def test_an_owner_gains_nothing_by_opening_more_feeds():
    queue, spent, running = Queue(), Counter(), []
    queue.add_executor(0, "job")
    for feed, owner in enumerate("aaab"):
        queue.add_feed(feed, "job", 1, owner)
        for number in range(600):
            queue.submit(task(feed, number))
    for _ in range(600):
        running += queue.assign(0)
        spent[queue.finish(running.pop()[0], 0.01).feed] += 1
    assert [round(spent[feed], -1) for feed in range(4)] == [100, 100, 100, 300]
