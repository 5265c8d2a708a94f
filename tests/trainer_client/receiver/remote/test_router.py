"""The router, as pods come, go, freeze and drain."""

import random

import pytest
import scheduler_simulation as simulation
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stoker.receiver.remote.router import LATE_SECONDS, Abandoned, Router
from stoker.receiver.remote.worker_set import subset
from stoker_protocol.messages.orders import Span
from stoker_protocol.messages.tasks import Form, Part, Slot, Task
from stoker_protocol.net.addresses import Endpoint


def task(task_id, *, number=None, rows=(0, 1), size=1, spare=None, seconds=0.05):
    recipe = simulation.settings().recipe
    number = task_id if number is None else number
    return Task(task_id, 0, number, recipe, Span(0, 0, size), *rows, None, None, spare, seconds)


def router_of(**pods):
    router = Router()
    for name, executors in pods.items():
        router.add(name, executors, direct=name.startswith("direct"))
    return router


def routed(router, now=0.0):
    assignments, abandoned = router.route(now)
    return [(each.handle, each.task.id) for each in assignments] + abandoned


def test_tasks_follow_the_pods_sizes_and_the_rest_wait():
    router = router_of(small=1, large=3)
    for number in range(20):
        router.submit(task(number))
    pods = [pod for pod, _ in routed(router)]
    assert (pods.count("small"), pods.count("large")) == (2, 6)


def test_a_quiet_pod_s_task_goes_to_another_and_the_late_result_is_dropped():
    router = router_of(a=1, b=1)
    router.submit(task(0))
    assert routed(router) == [("a", 0)]
    assert router.answered("a", 0) and router.may_write("a", 0)
    router.set_quiet("a", True)
    assert routed(router) == [("b", 0)]
    assert router.answered("b", 0)
    assert not router.may_write("a", 0)
    router.finished(0, 0.0)
    assert router.answered("a", 0) is None


def test_a_direct_pod_s_task_is_abandoned_rather_than_shared():
    router = router_of(direct=1)
    router.submit(task(0))
    assert routed(router) == [("direct", 0)]
    router.set_quiet("direct", True)
    assert routed(router) == []  # there is nowhere else to go
    router.add("b", 1, direct=False)
    assert routed(router) == [Abandoned(0, unsafe=True)]


def test_a_late_task_is_copied_once_and_the_slow_pod_is_benched():
    router = router_of(slow=1, fast=1)
    router.submit(task(0))
    assert routed(router) == [("slow", 0)]
    assert routed(router, LATE_SECONDS / 2) == []
    assert routed(router, 2 * LATE_SECONDS) == [("fast", 0)]
    assert routed(router, 9 * LATE_SECONDS) == []
    router.answered("fast", 0)
    router.finished(0, 9.0)
    router.answered("slow", 0)
    for number in (1, 2):
        router.submit(task(number))
    assert routed(router, 9.0) == [("fast", 1), ("fast", 2)]


def test_large_loose_samples_are_collated_where_they_are_held_or_made_again():
    for lost in (False, True):
        router = router_of(a=2, b=2)
        halves = [task(n, number=0, rows=(n, n + 1), size=2, spare=Slot(4096 << n, 1)) for n in range(2)]
        for half in halves:
            router.submit(half)
        assert [(each.handle, each.hold) for each in router.route(0)[0]] == [("a", True)] * 2
        for half in halves:
            router.answered("a", half.id)
            router.finished(half.id, 0.0, held=True)
        parts = [Part(half.first, half.stop, Form.SAMPLES, half.spare) for half in halves]
        router.submit(replace(task(2, number=0, rows=(0, 2), size=2), parts=parts))
        if lost:
            router.remove("a")
        assert routed(router) == ([Abandoned(2, unsafe=False, parts_lost=True)] if lost else [("a", 2)])


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.integers())
def test_every_task_ends_once_and_a_direct_writer_is_alone(seed):
    chance, router = random.Random(seed), Router()
    has, ended, now = {}, [], 0.0  # what each pod has been sent and has not answered
    for number in range(30):
        router.submit(task(number))
    for step in range(5000):
        calm, now = step > 300, now + chance.random() / 10
        pod, event = chance.choice(["a", "b", "c", "direct"]), chance.choice(["answer"] * 4 + ["fault"])
        if pod not in has:
            has[pod] = []
            router.add(pod, chance.randint(1, 3), direct=pod == "direct")
        elif event == "answer" and has[pod]:
            task_id = has[pod].pop(chance.randrange(len(has[pod])))
            if not calm and chance.random() < 0.2:
                assert not router.failed(pod, task_id, retry=True)
            elif router.answered(pod, task_id):
                assert task_id not in has.get("direct", ()), "two writers"
                router.finished(task_id, now)
                ended.append(task_id)
        elif calm or chance.random() < 0.7:
            router.set_quiet(pod, not calm and chance.random() < 0.5)
        else:
            del has[pod]
            router.remove(pod)
        assignments, abandoned = router.route(now)
        ended += [each.task for each in abandoned]
        for each in assignments:
            assert each.task.id not in has[each.handle]
            has[each.handle].append(each.task.id)
        if len(ended) == 30:
            break
    assert sorted(ended) == list(range(30))


def test_subsets_spread_over_a_large_pool_and_barely_move():
    places = [Endpoint(f"pod-{number}", 1) for number in range(200)]
    chosen = [set(subset(places, f"job {rank}", 16)) for rank in range(100)]
    assert len(set().union(*chosen)) > 190
    assert all(len(chosen[rank] - set(subset(places[1:], f"job {rank}", 16))) <= 1 for rank in range(100))


def test_the_retry_of_an_old_task_is_not_passed_by_younger_ones():
    router = router_of(a=1)
    router.submit(task(0, seconds=None))
    for number in range(1, 50):
        router.submit(task(number, seconds=1e-5))
    assert len(routed(router)) == 32
    assert router.failed("a", 0, retry=False)
    router.submit(task(0, seconds=None))
    assert routed(router) == [("a", 0)]


def test_a_task_is_sent_again_when_both_of_its_transfers_have_failed():
    router = router_of(a=1, b=1)
    router.submit(task(0))
    assert routed(router) == [("a", 0)] and router.answered("a", 0)
    router.set_quiet("a", True)
    assert routed(router) == [("b", 0)] and router.answered("b", 0)
    router.set_quiet("a", False)
    router.remove("b")
    assert routed(router) == [("a", 0)]


def test_a_task_is_not_late_for_waiting_as_long_as_the_others_did():
    router, wait = router_of(a=1, b=1), 3 * LATE_SECONDS
    for number in range(40):
        router.submit(task(number))
        ((pod, _),) = routed(router, number * wait)
        router.answered(pod, number)
        router.finished(number, (number + 1) * wait)
    router.submit(task(40))
    assert routed(router, 40 * wait) == [("a", 40)]
    assert routed(router, 42 * wait) == []
    assert routed(router, 50 * wait) == [("b", 40)]


def test_the_oldest_task_is_the_first_of_the_oldest_batch_that_is_still_out():
    router = router_of(a=4)
    for task_id, (number, first) in enumerate([(2, 0), (1, 1), (1, 0)]):
        router.submit(task(task_id, number=number, rows=(first, first + 1), size=2))
    routed(router)
    for task_id in (2, 1, 0):
        assert router.oldest()[0].id == task_id
        router.answered("a", task_id)
        router.finished(task_id, 0.0)
    assert router.oldest() is None


def finish(router, pod, task_id, now, seconds):
    assert router.answered(pod, task_id)
    router.finished(task_id, now, seconds=seconds)


@pytest.mark.parametrize("parts", [None, [Part(0, 1, Form.SAMPLES, b"")]], ids=["first batch", "collate"])
def test_a_task_that_has_no_expected_cost_is_late_beside_others_of_its_kind(parts):
    router = router_of(slow=1, fast=1)
    for number in range(2):
        router.submit(replace(task(number, seconds=None), parts=parts))
    assert routed(router) == [("slow", 0), ("fast", 1)]
    finish(router, "fast", 1, 1.0, seconds=1.0)
    assert routed(router, 5.0) == []
    assert routed(router, 7.0) == [("fast", 0)]


def test_the_copy_of_a_late_task_does_not_wait_for_room():
    router = router_of(a=1, b=1)
    for number in range(3):
        router.submit(task(number, seconds=1.0))
    assert routed(router) == [("a", 0), ("b", 1)]
    assert routed(router, 7.0) == [("b", 0)]


def test_a_task_says_what_its_loader_has_had_and_what_is_ahead_of_it():
    router = router_of(a=2, b=2)
    router.submit(task(0))
    routed(router)
    finish(router, "a", 0, 0.5, seconds=0.5)
    for number in (1, 2, 3):
        router.submit(task(number))
    assert [(each.task.had, each.task.ahead) for each in router.route(1)[0]] == [
        (0.5, n / 2) for n in range(3)
    ]
    router.remove("b")
    ((_, retry, *_),) = router.route(1)[0]
    assert (retry.id, retry.ahead) == (2, 0)


def test_a_pod_gets_fewer_slow_tasks_at_once_while_they_wait_there():
    router, now = router_of(a=3), 0.0
    for number in range(40):
        router.submit(task(number, seconds=1.0))
    counts = []
    for turnaround in (1, 5, 5, 1, 1, 1):
        sent = routed(router, now)
        counts.append(len(sent))
        now += turnaround
        for pod, task_id in sent:
            finish(router, pod, task_id, now, seconds=1.0)
    assert counts == [3, 3, 1, 1, 2, 3]
