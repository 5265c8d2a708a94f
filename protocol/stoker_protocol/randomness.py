"""The generator behind `stoker.rng()`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import numpy as np

from stoker_protocol.determinism.seeds import derive

# Gives a seed that stands for the sample being made.
_current_seed: Callable[[], int] | None = None
_current: tuple[int | None, np.random.Generator] | None = None


class Draws:
    """The generator of one sample or call in a pipeline, where several are under way at once."""

    __slots__ = ("_generator", "_numbers")

    def __init__(self, *numbers: int) -> None:
        """Its seed, or the numbers to derive that from."""
        self._numbers = numbers
        self._generator: np.random.Generator | None = None

    def generator(self) -> np.random.Generator:
        if self._generator is None:
            seed = self._numbers[0] if len(self._numbers) == 1 else derive("call", *self._numbers)
            self._generator = np.random.Generator(np.random.PCG64(seed))
        return self._generator


class WindowDraws(Draws):
    """Stands for a new `Draws(seed, *place)` whenever `place` is set, which is cheaper than making one."""

    __slots__ = ("place",)

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.place = 0, 0

    def generator(self) -> np.random.Generator:
        if self._numbers[1:] != self.place:
            self._numbers, self._generator = (self._numbers[0], *self.place), None
        return super().generator()


draws: contextvars.ContextVar[Draws | None] = contextvars.ContextVar("draws", default=None)


def rng() -> np.random.Generator:
    """The current sample's own generator: the same draws for the same seed, epoch and position.

    Outside a loader, as when you index your source by hand, it is an ordinary unseeded generator.
    """
    global _current
    if own := draws.get():
        return own.generator()
    seed = _current_seed() if _current_seed else None
    if _current is None or _current[0] != seed:
        _current = seed, np.random.Generator(np.random.PCG64(seed))
    return _current[1]


@contextlib.contextmanager
def sampling(current_seed: Callable[[], int]) -> Iterator[None]:
    """Lets `rng()` ask which sample is running, so that samples that never call it pay nothing."""
    global _current, _current_seed
    before = _current, _current_seed
    _current, _current_seed = None, current_seed
    try:
        yield
    finally:
        _current, _current_seed = before
