"""Keeps the receiver from one test to the next, which spares each an interpreter.

A test gets the last one's only if a new one would start with the same variables, folder, path, cores and
stderr. One that is about the receiver's own life, or that expects no process, is marked `own_receiver`.
"""

import os
import sys

from stoker.launch import receiver_handle


def surroundings():
    variables = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    return variables, os.getcwd(), list(sys.path), os.sched_getaffinity(0), os.fstat(2).st_ino


class Keeper:
    """Its `acquire` stands in for `receiver_handle.acquire`, and is one more user of the receiver."""

    def __init__(self):
        self.receiver = self._surroundings = None
        self._acquire, self._owner = receiver_handle.acquire, os.getpid()

    def acquire(self, **needs):
        if os.getpid() != self._owner:
            return self._acquire(**needs)
        if self.receiver and (
            self._has_died() or (not self.users() and self._surroundings != surroundings())
        ):
            self.let_go()
        if not self.receiver:  # a fresh interpreter, which serves clusters too and has no test's patches
            self.receiver, self._surroundings = self._acquire(), surroundings()
        return self._acquire(**needs)

    def users(self):
        """How many loaders and clusters would keep it running without us."""
        return self.receiver.users - 1 if self.receiver else 0

    def let_go(self):
        receiver, self.receiver = self.receiver, None
        if receiver:
            receiver.release()

    def kill(self):
        if self.receiver:
            self.receiver.process.kill()
            self.receiver.process.wait()
        self.let_go()

    def _has_died(self):
        return self.receiver.process.poll() is not None
