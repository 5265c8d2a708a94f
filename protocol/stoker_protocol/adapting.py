"""The hooks that executors and the reader heed for adapters. Adapters get them from `stoker.extension`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class _ThisExecutor:
    number = 0  # the lowest that no other living executor of the job had when this one was forked
    lost_before = 0  # of the job's executors, by then


this_executor = _ThisExecutor()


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


class AdaptedSampler:
    """A sampler whose keys are drawn as the other library would draw them."""

    on_demand: bool  # no key is drawn before its batch is asked for, so a lap's end comes unannounced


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


@dataclass
class WithRunner:
    """What a Factory returns if its job brings a runner of its own, as a profiled one does."""

    source: Any
    make_runner: Callable[[memoryview], Any]
