"""The states of random generators: to give each stream its own, and to make a sampler repeat its draws."""

import base64
import contextlib
import functools
import random
import zlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker_protocol.determinism import tagged_json
from stoker_protocol.determinism.seeds import derive


class Generator(NamedTuple):
    save: Callable[[], Any]
    restore: Callable[[Any], object]


def held_by(owners: dict[str, Any]) -> dict[str, Generator]:
    """Those that are attributes of theirs."""
    found = {}
    for owner_name, owner in owners.items():
        for name, value in getattr(owner, "__dict__", {}).items():
            if generator := _of(value):
                found[f"{owner_name}.{name}"] = generator
    return found


def _of(value: Any) -> Generator | None:
    cls = type(value)
    if cls is torch.Generator:
        return Generator(value.get_state, value.set_state)
    if cls is random.Random:
        return Generator(value.getstate, value.setstate)
    if cls is np.random.RandomState:
        return Generator(functools.partial(value.get_state, legacy=False), value.set_state)
    if cls is np.random.Generator:
        bits = value.bit_generator
        return Generator(lambda: bits.state, functools.partial(setattr, bits, "state"))
    return None


def seed_globals(for_torch: int, for_numpy: int, for_random: int) -> None:
    torch.default_generator.manual_seed(for_torch)  # torch.manual_seed would seed the trainer's GPUs too
    np.random.seed(divmod(for_numpy, 1 << 32))
    random.seed(for_random)


def reseed_globals(salt: int) -> None:
    """Generators that stood alike still do."""
    draws = float(torch.rand((), dtype=torch.float64)), np.random.random(), random.random()
    seed_globals(*(derive("reseed", int(draw * 2**53), salt) for draw in draws))


GLOBALS = held_by(
    {
        "global": SimpleNamespace(
            torch=torch.default_generator,
            numpy=np.random.mtrand._rand,
            random=random.seed.__self__,  # type: ignore[attr-defined]
        )
    }
)


def states(generators: dict[str, Generator]) -> dict[str, Any]:
    return {name: generator.save() for name, generator in generators.items()}


def restore(generators: dict[str, Generator], saved: dict[str, Any]) -> None:
    for name in saved.keys() & generators.keys():
        generators[name].restore(saved[name])


def encoded(generators: dict[str, Generator]) -> dict[str, str]:
    return {name: _encoded(state) for name, state in states(generators).items()}


def _encoded(state: Any) -> str:
    return base64.b64encode(zlib.compress(tagged_json.dumps(state).encode(), 1)).decode()


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(_are_equal(part, other.get(name)) for name, part in one.items())
    if isinstance(one, torch.Tensor | np.ndarray):
        return bool(np.array_equal(one, other))
    return bool(one == other)


def decoded(saved: dict[str, str]) -> dict[str, Any]:
    return {
        name: tagged_json.loads(zlib.decompress(base64.b64decode(t)).decode()) for name, t in saved.items()
    }


@contextlib.contextmanager
def recording(own: dict[str, Generator], record: dict[str, str], *, replay: bool) -> Iterator[None]:
    """Notes in `record` where those generators stood that the block draws from.

    With `replay` it puts them there first. The global ones are then left as they were found, since the
    program restores those itself; `own` go on from where the block leaves them.
    """
    generators = GLOBALS | own
    if replay:
        found = states(GLOBALS)
        restore(generators, decoded(record))
        try:
            yield
        finally:
            restore(GLOBALS, found)
    else:
        before = states(generators)
        yield
        drawn_from = [name for name, now in states(generators).items() if not _are_equal(now, before[name])]
        record.update({name: _encoded(before[name]) for name in drawn_from})
