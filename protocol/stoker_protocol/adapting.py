"""For adapters, which make a loader behave exactly as another library's does."""

from typing import Any

# The lowest that no other living executor of the job had when this one was forked.
executor_number = 0
executors_lost = 0  # of the job's, by then


class Adapter:
    """A source that stands for the user's object of this name."""

    name: str
    any_order = False  # its batches may be delivered as they are finished

    def originals(self) -> list[Any]:
        """The user's objects that it holds: first the one that it stands for, and for which a key vouches."""
        return []

    def settings(self) -> list[Any]:
        """What else decides its samples, and so tells jobs apart under a key."""
        return []


class Verbatim:
    """A finished batch. It is packed as it is: tensors stay tensors, and arrays stay arrays."""

    def __init__(self, value: Any) -> None:
        self.value = value


class LikeStack:
    """A collate function that, for some samples, does no more than "stack" does: those are written in place.

    Some of the tensors in the samples that it is called with may then have become arrays.
    """

    def stacks(self, sample: Any) -> bool:
        raise NotImplementedError
