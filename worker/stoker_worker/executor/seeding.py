"""Seeds every generator that a callback may draw from."""

import contextlib
import functools
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinMethodType
from typing import Any

import numpy as np

from stoker_protocol.determinism import generators, object_walk
from stoker_protocol.determinism.seeds import derive
from stoker_worker.executor.twister_states import place_of

try:
    from stoker_worker._seeding import Segments
except ImportError:  # installed without a compiler
    Segments = None  # type: ignore[assignment,misc]

_WORD = (1 << 64) - 1
_ODD = 0x9E3779B97F4A7C15
_MOST_IN_PLACE = 16  # generators whose states are computed ahead, at 40 kB each


class SeedingFailed(Exception):
    """A generator's own `seed` has raised its cause, which is no sample's fault."""


class Seeder:
    """The global generators, and those that `roots` hold. Each is named by its path, or by its twin's."""

    def __init__(self, roots: dict[str, Any]) -> None:
        torch = sys.modules.get("torch")
        self._absent = [name for name in ("torch", "cv2") if name not in sys.modules]
        # The globals come first, so that a source that holds one of them does not rename it.
        everything = {"random": random.seed.__self__, "numpy": np.random.mtrand._rand}  # type: ignore[attr-defined]
        if torch:
            everything["torch"] = torch.default_generator
        found: dict[int, tuple[str, generators.Generator, Any]] = {}
        for path, value in object_walk.walk(everything | roots):
            if type(value) in object_walk.DATA:
                continue
            core = generators.core_of(value)
            if id(core) not in found and (generator := generators.of(core)):
                found[id(core)] = path, generator, core
        twins = generators.twins(core for _, _, core in list(found.values())[len(everything) :])
        named = [(path, found[twins.get(key, key)][0], each) for key, (path, each, _) in found.items()]
        opencv = generators.of_opencv()
        named[:0] = [("cv2", "cv2", opencv)] if opencv else []
        self.has_twins = bool(twins)
        self._globals = len(everything) + bool(opencv)
        self._generators = [each for _, _, each in named]
        self._apart = [(each.seed, derive(path), each.shift) for path, _, each in named]
        self._calls = self._in_step = [(each.seed, derive(path), each.shift) for _, path, each in named]
        self._cores = [None] * bool(opencv) + [core for _, _, core in found.values()]
        self._plan: tuple[Any, ...] = ()

    def set_twins_apart(self, apart: bool) -> None:
        """As release 0.1 did, whose saved streams can be replayed only so."""
        self._calls = self._apart if apart else self._in_step

    @property
    def outdated(self) -> bool:
        """Whether a library with a global generator has been imported since it was made."""
        return not sys.modules.keys().isdisjoint(self._absent)

    def missed_draws(self) -> bool:
        """Whether such a library may have been drawn from. It uses up a draw."""
        imported = [name for name in self._absent if name in sys.modules]
        if imported != ["cv2"]:
            return bool(imported)
        if (opencv := generators.of_opencv()) is None:
            return False
        draw = opencv.save()
        opencv.seed(0)  # as it starts
        return bool(draw != opencv.save())

    def seed(self, value: int, held: int | None = None) -> None:
        """`value` is 64 well-mixed bits. `held` takes its place for all but the global generators."""
        for seed, name, shift in self._calls:
            seed(((value ^ name) * _ODD & _WORD) >> shift)
        for seed, name, shift in self._calls[self._globals :] if held is not None else ():
            seed(((held ^ name) * _ODD & _WORD) >> shift)  # type: ignore[operator]

    def segments(self, keys: Sequence[Any], starts: list[int], seeds: list[int]) -> Iterator[Any]:
        """Iterates `keys`, and seeds before the one at each of `starts`, of which the first is 0."""
        if Segments is None:
            stops = [*starts[1:], len(keys)]
            return itertools.chain.from_iterable(
                map(self._segment, [keys] * len(seeds), starts, stops, seeds)
            )
        if not self._plan:
            _checked(self.seed, seeds[0])  # which settles whatever else a generator's own `seed` does
            places = [place_of(core) if at < _MOST_IN_PLACE else () for at, core in enumerate(self._cores)]
            self._plan = tuple(
                (
                    seed if isinstance(seed, BuiltinMethodType) else functools.partial(_checked, seed),
                    *rest,
                    *place,
                )
                for (seed, *rest), place in zip(self._in_step, places, strict=True)
            )
        return Segments(self._plan, keys, starts, seeds)

    def _segment(self, keys: Sequence[Any], start: int, stop: int, seed: int) -> Sequence[Any]:
        _checked(self.seed, seed)
        return keys[start:stop]

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """It must not be outdated."""
        states = [generator.save() for generator in self._generators]
        try:
            yield
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                generator.restore(state)
            if "torch" in self._absent and (torch := sys.modules.get("torch")):
                torch.default_generator.seed()  # at random, as a fresh import leaves it


def _checked(seed: Callable[[int], object], value: int) -> None:
    try:
        seed(value)
    except Exception as error:
        raise SeedingFailed from error


def fix_globals() -> None:
    """For set-up and `worker_init`, which must come to the same in every process."""
    Seeder({}).seed(derive("set-up"))
