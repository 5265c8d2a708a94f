"""Seeds every generator that a callback may draw from."""

import _random
import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from stoker_protocol import holdings
from stoker_protocol.seeds import derive

_WORD = (1 << 64) - 1
_ODD = 0x9E3779B97F4A7C15


class _Generator(NamedTuple):
    seed: Callable[[int], object]
    shift: int  # drops bits that `seed` does not take
    save: Callable[[], Any]
    restore: Callable[[Any], object]


class Seeder:
    """The global generators, and those that `roots` hold."""

    def __init__(self, roots: dict[str, Any]) -> None:
        torch = sys.modules.get("torch")
        self.has_torch = torch is not None
        # The globals come first, so that a source that holds one of them does not rename it.
        everything = {"random": random.seed.__self__, "numpy": np.random.mtrand._rand}  # type: ignore[attr-defined]
        if torch:
            everything["torch"] = torch.default_generator
        self._globals = len(everything)
        found: dict[int, tuple[str, _Generator]] = {}
        for path, value in holdings.walk(everything | roots):
            if isinstance(value, np.random.Generator):
                value = value.bit_generator
            if id(value) not in found and (generator := _generator(value)):
                found[id(value)] = path, generator
        self._generators = [generator for _, generator in found.values()]
        self._calls = [(generator.seed, derive(path), generator.shift) for path, generator in found.values()]

    def seed(self, value: int, held: int | None = None) -> None:
        """`value` is 64 well-mixed bits. `held` takes its place for all but the global generators."""
        for seed, name, shift in self._calls:
            seed(((value ^ name) * _ODD & _WORD) >> shift)
        for seed, name, shift in self._calls[self._globals :] if held is not None else ():
            seed(((held ^ name) * _ODD & _WORD) >> shift)  # type: ignore[operator]

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        states = [generator.save() for generator in self._generators]
        try:
            yield
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                generator.restore(state)


def _seed_plainly(generator: Any, seed: int) -> None:
    """What `Random.seed` comes to for an int, at four fifths of the time."""
    _random.Random.seed(generator, seed)
    generator.gauss_next = None


def _generator(value: Any) -> _Generator | None:
    cls = type(value)
    if cls is random.Random and "seed" not in vars(value):
        return _Generator(functools.partial(_seed_plainly, value), 0, value.getstate, value.setstate)
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return _Generator(value.seed, 0, value.getstate, value.setstate)
    if issubclass(cls, np.random.RandomState):
        save = functools.partial(value.get_state, legacy=False)
        if isinstance(value._bit_generator, np.random.MT19937):
            return _Generator(value.seed, 32, save, value.set_state)
        make = type(value._bit_generator)
        return _Generator(lambda seed: value.set_state(make(seed).state), 0, save, value.set_state)
    if issubclass(cls, np.random.BitGenerator):
        restore = functools.partial(setattr, value, "state")
        return _Generator(lambda seed: restore(cls(seed).state), 0, lambda: value.state, restore)
    if cls is getattr(sys.modules.get("torch"), "Generator", None) and value.device.type == "cpu":
        return _Generator(value.manual_seed, 32, value.get_state, value.set_state)
    return None


def fix_globals() -> None:
    """For set-up and `worker_init`, which must come to the same in every process."""
    Seeder({}).seed(derive("set-up"))
