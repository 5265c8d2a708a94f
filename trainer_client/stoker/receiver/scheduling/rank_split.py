"""How the ranks divide an order among themselves, one step at a time."""

from typing import NamedTuple

from stoker.receiver.messages import Settings


class Share(NamedTuple):
    """One rank's part of a step."""

    offset: int  # from the step's first position; past the end if it repeats a sample
    rows: int
    repeated: int = 0


def share(left: int, size: int, settings: Settings) -> Share | None:
    """With `left` positions to go, and batches of `size`. None if this rank's lap is over."""
    rank, world = settings.rank, settings.world
    if left >= world * size:
        return Share(rank * size, size)
    if left <= 0 or settings.drop_last:
        return None
    each, extra = divmod(left, world)
    if each or rank < extra:
        return Share(rank * each + min(rank, extra), each + (rank < extra))
    return Share(rank, 1, repeated=1) if settings.even else None


def ends_lap(left: int, size: int, settings: Settings) -> bool:
    """Whether no rank has a step to go. Until then all ranks' cursors agree, so any rank's state resumes."""
    return left <= 0 or (settings.drop_last and left < settings.world * size)


def count(length: int, size: int, settings: Settings) -> int:
    """This rank's batches in a lap."""
    full, left = divmod(length, settings.world * size)
    return full + (share(left, size, settings) is not None)
