"""A state from far into a run, without simulating the way there."""

from dataclasses import replace

from msgspec import structs

from benchmarks.simulation.mix.scenario import Mix
from benchmarks.simulation.mix.world import World
from benchmarks.simulation.scenario import Costs
from stoker.receiver.messages import Cursor


def deep_state(mix: Mix, costs: Costs) -> Cursor:
    """Moves each source to the middle of a later pass, and has one rank take two batches from there."""
    alone = replace(mix, ranks=1, batch_size=500, warm_up=0, steps=1, loses_a_worker=False)
    lanes = tuple((mix.files + lane, (min(lane, mix.block_windows // 2),)) for lane in range(8))
    places = [
        structs.replace(place, lap=3, round=10_000, offset=0, next_block=lanes[-1][0] + 1, lanes=lanes)
        for place in _after(World(alone, costs)).sources
    ]
    return _after(World(alone, costs, Cursor(0, 10**9, sources=tuple(places))))


def _after(world: World) -> Cursor:
    world.run()
    return world.ranks[0].cursor
