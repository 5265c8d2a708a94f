"""How many pods a trainer uses and what it gets from them, in the benchmarks' simulation of a cluster."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[4]))

from benchmarks.simulation import ideal
from benchmarks.simulation.scenario import Costs, Job, Rank, Scenario, mixed
from benchmarks.simulation.weighing import weigh
from benchmarks.simulation.world import World

from stoker_protocol.messages.tasks import Done

COSTS = Costs(receiver=1e-4, server=1e-4, executor=1e-4, message=1e-5, latency=1e-4, dial=0.01, set_up=0.1)
JOB = Job("job", sample_seconds=0.5, set_up_seconds=1)


def world_of(workers, *ranks, seconds=10, **changes):
    return World(Scenario(workers, 1, list(ranks), warm_up=30, seconds=seconds, **changes), COSTS)


def test_a_starved_trainer_comes_to_use_an_idle_pool():
    readings = world_of(100, Rank(JOB)).run()
    assert readings["trainer connections"] == 100
    assert readings["busy"] > 0.9


def test_it_widens_though_some_pod_is_always_setting_up():
    world = world_of(64, Rank(JOB))
    world.clock.run(0.5)
    (trainer,) = world.trainers
    world.workers[next(iter(trainer.workers))].alive = False  # so its set-up never ends
    assert world.run()["trainer connections"] == 64


def test_it_widens_until_it_finds_a_pod_that_is_up():
    world = world_of(64, Rank(JOB))
    (trainer,) = world.trainers
    for place in trainer.placement.chosen(world.listed):
        world.workers[place].alive = False
    world.run()
    assert trainer.batches


def test_it_does_not_widen_while_its_job_is_being_pickled_or_set_up():
    world = world_of(64, Rank(replace(JOB, set_up_seconds=100)), Rank(JOB))
    world.trainers[1].snapshot.manifest = None
    world.clock.run(20)
    assert [trainer.placement.size for trainer in world.trainers] == [16, 16]


@pytest.mark.parametrize("limit", [{"step_seconds": 2}, {"prefetch": 1}])
def test_a_trainer_that_more_pods_would_not_help_keeps_its_first_subset(limit):
    job = replace(JOB, sample_seconds=0.2, batch_size=2)
    assert world_of(64, Rank(job, **limit)).run()["most trainer connections"] == 16


def test_a_trainer_gives_pods_back_once_it_is_fed():
    world = world_of(64, Rank(JOB, prefetch=16))
    (trainer,) = world.trainers
    world.clock.run(20)
    assert len(trainer.workers) == 64
    trainer.rank = replace(trainer.rank, step_seconds=4)
    world.clock.run(100)
    assert len(trainer.workers) == 16


def test_a_trainer_gives_pods_back_to_a_crowd_that_does_not_widen():
    crowd = [Rank(JOB, rank, 32, starts_at=20) for rank in range(1, 32)]
    world = world_of(48, Rank(JOB, 0, 32), *crowd)
    world.clock.run(20)
    assert len(world.trainers[0].workers) == 48
    world.clock.run(50)
    assert [trainer.placement.size for trainer in world.trainers] == [16] * 32


def test_a_small_run_of_the_benchmark_s_scenario_is_busy_and_repeats():
    scenario = replace(mixed(24, seconds=30), warm_up=20, loss_per_minute=0.5)
    readings = World(scenario, COSTS).run()
    assert readings["lost"] == 6
    assert 0.7 < readings["busy"] <= 1
    assert World(scenario, COSTS).run()["most over least"] == readings["most over least"]


def test_weighing_follows_containers_and_records_and_counts_each_object_once():
    blob = bytes(100_000)
    assert 100_000 < weigh({"done": [Done(0, blob=blob)]}, [blob]) < 102_000
    assert weigh([blob], without=[blob]) < 100


def test_the_ideal_scheduler_shares_out_what_the_fed_trainers_leave():
    ranks = [Rank(JOB), Rank(replace(JOB, sample_seconds=2)), Rank(JOB, step_seconds=2)]
    shares = ideal.shares(Scenario(10, 1, ranks, warm_up=30, seconds=300))
    assert shares == pytest.approx([4 * 300] * 2, rel=0.02)
