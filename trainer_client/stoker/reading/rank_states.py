"""Makes one rank's state from the list of all ranks' states, which may be of another world size.

A stream's seeds and marks do not depend on its rank, so it goes to its new rank as it stands. Under `steps`
each rank has its own laps. A new rank begins in the earliest lap of its streams, and the others wait for
theirs.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from stoker.reading import state
from stoker.reading.progress import Place
from stoker.receiver.messages import Ahead, Cursor, Settings
from stoker_protocol.arguments import show
from stoker_protocol.errors import StateError
from stoker_protocol.messages.orders import Mark
from stoker_protocol.messages.tasks import Kind

_CURE = "Pass the state of each rank once, all saved at the same step of one run"


def for_rank(states: Sequence[Any], settings: Settings) -> Any:
    if not states:
        raise StateError(f"the list of states is empty. {_CURE}")
    loaded = [state.load(each) for each in states]
    places, origins = [each[0] for each in loaded], [each[1] for each in loaded]
    _check_run(origins)
    leader = _leader(places, has_steps=settings.has_steps)
    shards = [origin.shard for origin in origins if origin.shard]
    if not shards:
        # A Callback shards for itself, so its ranks may stand at different positions.
        by_rank = origins[0].kind == Kind.CALLBACK and len(states) == settings.world
        return states[settings.rank if by_rank else leader]
    if len(shards) < len(states):  # saved before a Factory was set up, and so before any batch
        return next(each for each, origin in zip(states, origins, strict=True) if not origin.shard)
    _check_ranks(shards)
    own = [settings.rank, settings.world]
    if own in shards:
        return states[shards.index(own)]
    origin = replace(origins[0], shard=own)
    streams = [
        stream
        for place, (rank, world) in zip(places, shards, strict=True)
        for stream in _streams(place.cursor, range(rank, origin.streams or 0, world))
        if stream.stream % settings.world == settings.rank
    ]
    streams.sort(key=lambda each: each.stream)
    lap = places[leader].cursor.lap
    if settings.has_steps:
        lap = min((each.lap for each in streams), default=lap)
    elif any(each.lap < lap for each in streams):
        raise StateError(
            "the states were saved with steps, and their ranks are in different passes: pass steps"
        )
    return state.save(places[leader]._replace(cursor=Cursor.of_streams(lap, streams)), origin, None)


def _check_run(origins: list[state.Origin]) -> None:
    for field in state.Origin.__struct_fields__:
        known = [value for origin in origins if (value := getattr(origin, field)) is not None]
        if field != "shard" and (others := [value for value in known if value != known[0]]):
            raise StateError(
                f"the states are from different runs: the {field} of one is {show(known[0])}, and of another "
                f"{show(others[0])}. {_CURE}"
            )


def _leader(places: list[Place], *, has_steps: bool) -> int:
    """The one that stands for all. Without `steps`, some ranks may have run out at an earlier step."""
    leader = max(range(len(places)), key=lambda at: (places[at].step, not places[at].over))
    ours = places[leader]
    for place in places:
        ran_out = place.over and not has_steps
        if place.epoch != ours.epoch or (place.step != ours.step and not ran_out):
            raise StateError(
                f"the states are from different steps: one is at step {ours.step} of epoch {ours.epoch}, and "
                f"another at step {place.step} of epoch {place.epoch}. {_CURE}"
            )
    return leader


def _check_ranks(shards: list[list[int]]) -> None:
    if any(len(shard) != 2 or not 0 <= shard[0] < shard[1] for shard in shards):
        raise StateError("the state is damaged: its shard is not a rank and a world size")
    world, *others = sorted({world for _, world in shards})
    if others:
        raise StateError(f"the states are from different runs, of {world} and of {others[0]} ranks. {_CURE}")
    counts = Counter(rank for rank, _ in shards)
    for rank, count in counts.items():
        if count > 1:
            raise StateError(f"the list has {count} states of rank {rank} of {world}. {_CURE}")
    if len(counts) < world:
        missing = next(rank for rank in range(world) if rank not in counts)
        raise StateError(f"the list lacks the state of rank {missing} of {world}. {_CURE}")


def _streams(cursor: Cursor, indices: range) -> Iterator[Ahead]:
    ahead = {each.stream: each for each in cursor.ahead}
    tails = {tail.stream: tail for tail in cursor.tails}
    for index in indices:
        yield ahead.get(index) or Ahead(index, cursor.lap, cursor.marks.get(index, Mark()), tails.get(index))
