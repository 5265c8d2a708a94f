"""Whether a saved place in a source still means what it did.

Names and sizes must be the same. Times tell an edit from a copy: a copy changes those of all files, and an
edit only some. After a copy, the content of the round that the place lies in is all that can be compared.
"""

import os

import xxhash
from msgspec import msgpack

from stoker.receiver.messages import SourcePlace
from stoker.receiver.pipelines.rounds import Round
from stoker_protocol.arguments import show
from stoker_protocol.messages.windows import File, SourceShape

_GROUPS = 8
_GO_ON = "To start that source afresh, give it another name in a mix, or load no state"


class Stamp:
    """What a source is like now."""

    def __init__(self, shape: SourceShape, files: list[File]) -> None:
        self.outline = shape.outline
        self._shape = shape
        # Without the folder that all lie in, which may differ between machines, or a URL's signature.
        paths = [file.path.partition("?")[0] if "://" in file.path else file.path for file in files]
        common = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (they may be URLs)
        self.files = (
            _digest([(path[common:], file.size) for path, file in zip(paths, files, strict=True)]) >> 11
        )
        versions = [file.version for file in files]
        self.times = tuple(
            _digest(versions[group::_GROUPS]) >> 40 for group in range(min(len(files), _GROUPS))
        )

    def misfit(self, place: SourcePlace, blocks: int) -> str | None:
        name = show(place.name)
        if text := other_settings(place, self._shape):
            return text
        if place.files != self.files and self._shape.indexed:
            return f"the source {name} had another length when the state was saved. {_GO_ON}"
        if place.files != self.files:
            return (
                f"the files of the source {name} have changed since the state was saved: some are new, gone "
                f"or of another size. {_GO_ON}"
            )
        if place.times != self.times and any(
            old == new for old, new in zip(place.times, self.times, strict=False)
        ):
            return (
                f"some files of the source {name} have changed since the state was saved, to judge by their "
                f"times. If they were only copied, touch all its files. {_GO_ON}"
            )
        if place.next_block > blocks or any(turn >= place.next_block for turn, _ in place.lanes):
            return "the state is damaged: its position lies outside its source"
        return None

    def misfit_of_round(self, place: SourcePlace, current: Round) -> str | None:
        if place.offset and place.digest != current.digest:
            return (
                f"the files of the source {show(place.name)} have changed since the state was saved: they "
                f"hold other records, or `columns` has changed. {_GO_ON}"
            )
        return None

    def doubt(self, place: SourcePlace, current: Round) -> str | None:
        name = show(place.name)
        if place.offset and place.items != current.size:
            return (
                f"the steps of the source {name} now give {current.size:,} items where they gave "
                f"{place.items:,} when the state was saved. So some of those come again, or not at all; "
                "later ones are not affected"
            )
        if place.times != self.times:
            return (
                f"all files of the source {name} have other times than when the state was saved. Their "
                "names, their sizes and the records that it stands at are the same, so they are taken to be "
                "copies"
            )
        return None


def other_settings(place: SourcePlace, shape: SourceShape) -> str | None:
    if place.outline == shape.outline:
        return None
    return (
        f"the state is from another pipeline: its source {show(place.name)} had "
        f"{place.outline or 'no windows'}, and now has {shape.outline or 'none'}. {_GO_ON}"
    )


def _digest(value: object) -> int:
    return xxhash.xxh3_64_intdigest(msgpack.encode(value))
