"""What many ranks of one mix ask of a pool, in the benchmarks' simulation."""

import statistics
import sys
from dataclasses import replace
from pathlib import Path

from oracle import flat

sys.path.insert(0, str(Path(__file__).parents[3]))

from benchmarks.simulation.mix.scenario import Mix
from benchmarks.simulation.mix.world import World
from benchmarks.simulation.scenario import RECORDED

import stoker

MIX = Mix(6, 40, warm_up=6, steps=6, workers=6, sources=1, files=3, block_windows=6, make_seconds=0.3)


def test_ranks_share_the_work_and_most_hear_of_several_windows_at_once():
    world = World(replace(MIX, block_windows=24), RECORDED)
    readings = world.run()
    assert readings["reads a window"] == readings["most makes of a window"] == 1
    assert readings["listings"] < MIX.ranks
    assert statistics.median([rank.meter["chores"] for rank in world.ranks]) < readings["windows made"]


def test_ranks_agree_on_who_takes_the_place_of_a_lost_home():
    world = World(replace(MIX, make_seconds=2, loses_a_worker=True, warm_up=0, steps=2), RECORDED)
    assert world.run()["most makes of a window"] == 2


def test_blocks_are_begun_ahead_of_their_turn_to_use_more_homes_than_there_are_lanes():
    hungry = replace(MIX, ranks=1, batch_size=1000, step_seconds=0.001, workers=30, executors=1, files=20)
    world = World(hungry, RECORDED)
    assert world.run()["executors busy"] * hungry.workers > 10
    alone = World(replace(hungry, ranks=2, batch_size=500, workers=1, warm_up=0, steps=2), RECORDED)
    alone.run()
    assert all(alone.items[position] == world.items[position] for position in range(2000))


def test_a_batch_may_span_any_number_of_rounds(load):
    pipeline = stoker.Pipeline(range(1100)).filter(lambda _: True).windows(records=1)
    assert flat(load(pipeline, 1100, workers=0)) == list(range(1100))
