"""The saved form of a loader's place. Every released version of it must go on loading."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple, replace

from stoker.reading.progress import Place
from stoker.receiver.messages import Ahead, Cursor, SourcePlace, Tail
from stoker.receiver.pipelines.resuming import other_settings
from stoker_protocol.arguments import show
from stoker_protocol.errors import StateError
from stoker_protocol.messages.orders import Mark
from stoker_protocol.messages.tasks import Kind, SourceInfo

VERSION = 1
_ON_SHARD = (
    ". The state of streams belongs to one rank. To resume on another world size, pass the list of all "
    "ranks' states to load_state_dict. Under Lightning, load it once `fit` has begun"
)

Count = Annotated[int, Meta(ge=0, le=2**62)]
Size = Annotated[int, Meta(ge=1, le=2**24)]


class Origin(Struct):
    """What a state belongs to. None is for what was not known, and matches anything."""

    kind: str | None
    name: str | None
    length: int | None
    streams: int | None
    key: str | None
    seed: int
    shuffle: bool
    order: str  # what gives the keys: "source", "sampler" or "batch_sampler"
    shard: list[int] | None  # only for streams


class _Stream(Struct, omit_defaults=True):
    index: Count
    position: Count = 0
    reads: list[tuple[Size, Count]] = []
    digest: Count = 0
    saved: str | None = None
    ended: bool = False
    following: Count = 0
    lap: Count = 0  # only if it is ahead of the state's own


class _Tail(Struct):
    index: Count
    rows: Size
    used: Count


class _Source(Struct, array_like=True):
    """A SourcePlace. As a list, since torch's distributed checkpoint takes a list of dicts apart, and then
    loads only the entries that the loading state has too."""

    name: str
    lap: Count
    round: Count
    offset: Count
    next_block: Count
    lanes: tuple[tuple[Count, tuple[Count, ...]], ...]
    outline: str
    files: Count
    times: tuple[Count, ...]
    items: Count
    digest: Count


class _State(Struct, omit_defaults=True):
    version: int
    origin: Origin
    epoch: Count
    step: Count
    over: bool
    lap: Count
    position: Count
    errors: Count
    turn: Count
    streams: list[_Stream]
    tails: list[_Tail]
    digest: Count
    sampler_epoch: int | None
    # Only a pipeline's has it, and always: torch's distributed checkpoint loads just the keys that it finds.
    sources: list[_Source] | None = None


def save(place: Place, origin: Origin, sampler_epoch: int | None) -> dict[str, Any]:
    cursor = place.cursor
    streams, tails = _saved_streams(cursor)
    epoch, step, over, _, errors = place
    where = cursor.lap, cursor.position, errors, cursor.turn, streams, tails, cursor.digest
    state = _State(VERSION, origin, epoch, step, over, *where, sampler_epoch)
    if origin.kind == Kind.PIPELINE:
        state.sources = [_Source(*astuple(each)) for each in cursor.sources]
    # Through JSON, so that the dict equals the one that comes back from a file.
    return json.loads(json.dumps(msgspec.to_builtins(state)))  # type: ignore[no-any-return]


def _saved_streams(cursor: Cursor) -> tuple[list[_Stream], list[_Tail]]:
    laps = {each.stream: each.lap for each in cursor.ahead}
    marks = cursor.marks | {each.stream: each.mark for each in cursor.ahead}
    streams = [
        _Stream(index, m.position, list(m.reads), m.digest, m.saved, m.ended, m.following, laps.get(index, 0))
        for index, m in sorted(marks.items())
    ]
    tails = [*cursor.tails, *(each.tail for each in cursor.ahead if each.tail)]
    return streams, [_Tail(tail.stream, tail.rows, tail.used) for tail in tails]


def _with_streams_ahead(cursor: Cursor, streams: list[_Stream]) -> Cursor:
    tails = {tail.stream: tail for tail in cursor.tails}
    ahead = [
        Ahead(s.index, s.lap, cursor.marks[s.index], tails.pop(s.index, None))
        for s in streams
        if s.lap > cursor.lap
    ]
    marks = cursor.marks | {each.stream: Mark(ended=True) for each in ahead}
    return replace(cursor, marks=marks, tails=tuple(tails.values()), ahead=tuple(ahead))


def check_version(saved: Any, version: int) -> None:
    if not isinstance(saved, Mapping) or "version" not in saved:
        raise StateError(f"state must be what state_dict() returned, not {show(saved)}")
    if saved["version"] != version:
        raise StateError(
            f"the state has version {show(saved['version'])}, and this release of Stoker reads version "
            f"{version}: upgrade Stoker"
        )


def load(saved: Any) -> tuple[Place, Origin, int | None]:
    check_version(saved, VERSION)
    try:
        state = msgspec.convert(saved, _State)
    except msgspec.ValidationError as error:
        raise StateError(f"the state is damaged: {error}") from None
    marks = {
        s.index: Mark(s.position, tuple(s.reads), s.digest, s.saved, s.ended, s.following)
        for s in state.streams
    }
    tails = tuple(Tail(tail.index, tail.rows, tail.used) for tail in state.tails)
    sources = tuple(SourcePlace(*astuple(each)) for each in state.sources or ())
    length = state.origin.length
    if (
        len({tail.stream for tail in tails if tail.used < tail.rows}) < len(tails)
        or any(index >= (state.origin.streams or 0) for index in (*marks, *(tail.stream for tail in tails)))
        or any(sum(rows * times for rows, times in mark.reads) > mark.position for mark in marks.values())
        or (state.origin.order == "source" and length is not None and state.position > length)
    ):
        raise StateError("the state is damaged: its position lies outside its source")
    cursor = Cursor(state.lap, state.position, state.turn, marks, tails, state.digest, sources)
    cursor = _with_streams_ahead(cursor, state.streams)
    return Place(state.epoch, state.step, state.over, cursor, state.errors), state.origin, state.sampler_epoch


def check(saved: Origin, own: Origin) -> None:
    for field in Origin.__struct_fields__:
        theirs, ours = getattr(saved, field), getattr(own, field)
        if theirs is not None and ours is not None and theirs != ours:
            what = "source" if field in ("kind", "name", "length", "streams", "key") else "loader"
            advice = _ON_SHARD if field == "shard" else ""
            raise StateError(
                f"the state is from another {what}: its {field} is {show(theirs)}, not {show(ours)}{advice}"
            )


def check_sources(place: Place, info: SourceInfo | None) -> None:
    """As far as that shows without a pipeline's files."""
    shapes = {each.name: each for each in info.pipeline.sources} if info and info.pipeline else {}
    for saved in place.cursor.sources:
        if saved.name in shapes and (text := other_settings(saved, shapes[saved.name])):
            raise StateError(text)
