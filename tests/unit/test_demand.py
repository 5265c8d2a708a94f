from stoker.receiver.remote.demand import Demand


def test_a_trainer_that_starves_for_a_moment_now_and_then_is_still_judged():
    demand = Demand(0.0)
    uses = [demand.look(t / 4, t / 4, starved=t % 80 == 0, task_seconds=0.01) for t in range(1, 1200)]
    assert [use for use in uses if use][:5] == 5 * [(False, 1.0)]
