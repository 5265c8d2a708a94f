"""One receiver for all of a file's tests, which spares each an interpreter. Import its fixtures to use it.

Only for tests that are not about the receiver's own life, nor about the environment that it starts with.
"""

import contextlib
import gc

import pytest

from stoker import runtime


@pytest.fixture(scope="module")
def receiver():
    with contextlib.closing(runtime.Hold()):
        yield runtime._receiver


@pytest.fixture(autouse=True)
def receiver_is_let_go(receiver):
    """A test that still uses it would have left a process behind."""
    before = receiver.users
    yield
    if receiver.users > before:
        gc.collect()
    assert receiver.users <= before
