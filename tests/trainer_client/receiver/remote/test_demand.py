from stoker.receiver.remote.demand import Demand


def test_a_trainer_that_starves_for_a_moment_now_and_then_is_still_judged():
    demand = Demand(0.0)
    uses = [demand.look(t / 4, t / 4, starved=t % 80 == 0, task_seconds=0.01) for t in range(1, 1200)]
    assert [use for use in uses if use][:5] == 5 * [(False, 1.0, 1.0)]


def test_a_starved_trainer_asks_for_no_more_pods_once_a_crowd_has_come():
    def outgrows(crowd_at):
        demand, worked = Demand(0.0), 0.0
        for second in range(1, 30):
            worked += 32 if second <= crowd_at else 4
            if use := demand.look(second, worked, starved=True, task_seconds=2):
                return use.outgrows(32)

    assert outgrows(crowd_at=30) is True
    assert outgrows(crowd_at=10) is False
