"""The saved form of a DataLoader's place. Every released version of it must go on loading."""

import zlib
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stoker.extension import check_version
from stoker.torch import generators
from stoker_protocol.arguments import show
from stoker_protocol.errors import StateError

VERSION = 1
_OUT_OF_ORDER = ("ahead", "by_stream", "last")

Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Origin(Struct):
    """What a state belongs to. A position counts one rank's batches, so all of this has to match."""

    dataset: str
    batches: int | None
    batch_size: int | None
    streams: int | None  # num_workers, for an IterableDataset
    world_size: int


class Place(Struct):
    """How an epoch began, and how far the user has got in it."""

    epoch: Number = 0  # those before it
    batches: Number = 0
    over: bool = False
    base_seed: Number | None = None  # None before the epoch has begun
    age: Number = 0  # earlier epochs of the same persistent workers
    shared_seed: Number | None = None  # of DataPipes
    sampler_epoch: int | None = None
    # The generators that were drawn from as the epoch was opened, and for its first keys.
    opening: dict[str, str] = {}
    first_keys: dict[str, str] = {}
    # Of the keys so far, or of what the streams have yielded. 0 stands for not known.
    digest: Number = 0
    # With in_order=False, what has been taken beyond `batches`: positions, or a count for each stream.
    # `last` is the position or the stream of the last batch.
    ahead: list[Number] = []
    by_stream: list[Number] = []
    last: Number = 0

    @property
    def count(self) -> int:
        return self.batches + len(self.ahead) + sum(self.by_stream)


class _State(Struct):
    version: int
    torch: Origin
    rank: int
    place: Place
    generators: dict[str, str]  # the DataLoader's own, for the epoch after it


def save(origin: Origin, rank: int, place: Place, own_generators: dict[str, str]) -> dict[str, Any]:
    saved: dict[str, Any] = msgspec.to_builtins(_State(VERSION, origin, rank, place, own_generators))
    if not (place.ahead or place.by_stream):
        saved["place"] = {name: value for name, value in saved["place"].items() if name not in _OUT_OF_ORDER}
    return saved


def load(saved: Any, origin: Origin, rank: int) -> tuple[Place, dict[str, Any]]:
    """Frameworks save rank 0's state alone. It fits every rank, but for its digest."""
    if isinstance(saved, list | tuple):
        raise StateError(
            "stoker.torch.DataLoader takes one rank's state, not a list. To resume an IterableDataset on "
            "another world size, use stoker.Loader with stoker.Streams or stoker.split"
        )
    check_version(saved, VERSION)
    try:
        state = msgspec.convert(saved, _State)
        *_, own = map(generators.decoded, (state.place.opening, state.place.first_keys, state.generators))
    except (ValueError, msgspec.ValidationError, zlib.error) as error:
        raise StateError(f"the state is damaged, or is not a stoker.torch.DataLoader's: {error}") from None
    under_way = state.place.count and not state.place.over
    for field in Origin.__struct_fields__ if under_way else ("dataset",):
        theirs, ours = getattr(state.torch, field), getattr(origin, field)
        if theirs != ours:
            raise StateError(
                f"the state is from another DataLoader: its {field} is {show(theirs)}, not {show(ours)}. "
                "One saved at an epoch's end loads at any size, as does any of a stoker.Loader"
            )
    state.place.digest *= state.rank == rank
    return state.place, own


def moved_back(saved: Mapping[str, Any], batches: int) -> dict[str, Any]:
    """For a framework that has taken so many batches more than it has trained on."""
    place = saved["place"]
    moved: dict[str, Any] = {"batches": max(0, place["batches"] - batches)}
    if "last" in place:  # where only one batch is ever read ahead
        moved = {
            "ahead": [position for position in place["ahead"] if position != place["last"]],
            "by_stream": [
                count - (stream == place["last"]) for stream, count in enumerate(place["by_stream"])
            ],
        }
    return {**saved, "place": place | moved | {"over": False, "digest": 0} if batches else place}


def ended(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {**saved, "place": saved["place"] | {"over": True}}
