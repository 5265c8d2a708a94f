"""Where Python's and NumPy's Mersenne Twisters keep their states, so that _seeding.c can write them.

Neither library promises that. So each place is first found in a generator of our own, by searching its memory
for a known state. If this build differs from what is expected, its generators are seeded by their own
methods.
"""

import ctypes
import random
import struct
from typing import Any

import numpy as np

_PYTHON, _NUMPY = 1, 2  # as in _seeding.c
_WORDS = 624


def _offset_of(content: bytes, owner: Any, size: int) -> int:
    return ctypes.string_at(id(owner), size).find(content)


def _python_offset() -> int:
    """Of its position, which its words follow."""
    probe = random.Random(1)
    probe.getrandbits(32)
    *words, position = probe.getstate()[1]
    return _offset_of(struct.pack(f"i{_WORDS}I", position, *words), probe, random.Random.__basicsize__)


def _numpy_offsets() -> tuple[int, int]:
    """Of the words in the bit generator, which its position follows, and of `has_gauss` in the
    RandomState."""
    probe: Any = np.random.RandomState(1)
    probe.standard_normal()  # which keeps a second draw
    _, words, position, has_gauss, gauss = probe.get_state()
    state = words.tobytes() + struct.pack("i", position)
    size = np.random.RandomState.__basicsize__
    kept = _offset_of(struct.pack("d", gauss), probe, size) - 8
    if kept < 0 or has_gauss != 1 or ctypes.c_int.from_address(id(probe) + kept).value != 1:
        return -1, -1
    return _offset_of(state, probe._bit_generator, np.random.MT19937.__basicsize__), kept


_PYTHON_OFFSET = _python_offset()
_NUMPY_OFFSET, _GAUSS_OFFSET = _numpy_offsets()


def place_of(generator: Any) -> tuple[Any, ...]:
    """Empty for any other generator. It holds the objects that its addresses point into."""
    cls = type(generator)
    if cls is random.Random and _PYTHON_OFFSET > 0 and "seed" not in vars(generator):
        position = id(generator) + _PYTHON_OFFSET
        return _PYTHON, generator, None, position + 4, position
    if cls is np.random.RandomState and _NUMPY_OFFSET > 0:
        core = generator._bit_generator
        if type(core) is np.random.MT19937 and core.seed_seq is None:  # as its own `seed` leaves it
            words = id(core) + _NUMPY_OFFSET
            return _NUMPY, generator, core, words, words + 4 * _WORDS, id(generator) + _GAUSS_OFFSET
    return ()
