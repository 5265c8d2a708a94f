"""The kinds of random generator that Stoker seeds, and which of a job's are twins."""

import _random
import functools
import pickle
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np


class Generator(NamedTuple):
    seed: Callable[[int], object]
    shift: int  # drops bits that `seed` does not take
    save: Callable[[], Any]
    restore: Callable[[Any], object]


def core_of(value: Any) -> Any:
    """What has the state."""
    return value.bit_generator if isinstance(value, np.random.Generator) else value


def of(value: Any) -> Generator | None:
    """`value` is a core."""
    cls = type(value)
    if cls is random.Random and "seed" not in vars(value):
        return Generator(functools.partial(_seed_plainly, value), 0, value.getstate, value.setstate)
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return Generator(value.seed, 0, value.getstate, value.setstate)
    if issubclass(cls, np.random.RandomState):
        save = functools.partial(value.get_state, legacy=False)
        if isinstance(value._bit_generator, np.random.MT19937):
            return Generator(value.seed, 32, save, value.set_state)
        make = type(value._bit_generator)
        return Generator(lambda seed: value.set_state(make(seed).state), 0, save, value.set_state)
    if issubclass(cls, np.random.BitGenerator):
        restore = functools.partial(setattr, value, "state")
        return Generator(lambda seed: restore(cls(seed).state), 0, lambda: value.state, restore)
    if cls is getattr(sys.modules.get("torch"), "Generator", None) and value.device.type == "cpu":
        return Generator(value.manual_seed, 32, value.get_state, value.set_state)
    return None


def of_opencv() -> Generator | None:
    """Its state cannot be read. So what is saved is a draw, from which it goes on."""
    opencv = sys.modules.get("cv2")
    if opencv is None or not hasattr(opencv, "setRNGSeed"):
        return None

    def draw() -> int:
        return int(opencv.randu(np.zeros(1, np.int32), 1, 2**31 - 1).item())

    return Generator(opencv.setRNGSeed, 33, draw, opencv.setRNGSeed)


def twins(cores: Iterable[Any]) -> dict[int, int]:
    """For each generator that stands as an earlier one does, its id and the first such one's.

    The user has seeded those alike to keep them in step, as for an image and its mask.
    """
    by_class = defaultdict(list)
    for core in cores:
        by_class[type(core)].append(core)
    first: dict[tuple[type, bytes], int] = {}
    found = {}
    for core in (core for alike in by_class.values() if len(alike) > 1 for core in alike):
        if (generator := of(core)) is not None:
            state = generator.save()
            frozen = pickle.dumps(state.numpy() if hasattr(state, "numpy") else state)
            if first.setdefault((type(core), frozen), id(core)) != id(core):
                found[id(core)] = first[type(core), frozen]
    return found


def _seed_plainly(generator: Any, seed: int) -> None:
    """What `Random.seed` comes to for an int, at four fifths of the time."""
    _random.Random.seed(generator, seed)
    generator.gauss_next = None
