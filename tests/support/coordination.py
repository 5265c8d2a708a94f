"""Ways for a test and the workers' callbacks to wait for each other. All go through files, so all pickle."""

import os
import socket
import time
from pathlib import Path

PATIENCE = 20.0  # seconds; only a failing test waits this long


def wait_until(condition, what, timeout=PATIENCE):
    """Return the first true value of `condition()`."""
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > timeout:
            raise AssertionError(f"waited {timeout} s for {what}")
        time.sleep(min(0.002 + waited / 20, 0.02))  # looking often would take a core from what is awaited
    return value


def hang():
    while True:
        time.sleep(60)


class Journal:
    """Events that any process may note, kept in the order in which they happened."""

    def __init__(self, directory):
        self.directory = str(directory)

    def note(self, event, value=None):
        """Record `value`, by default this process's id. The file is not held open, so forks share nothing."""
        with open(Path(self.directory, f"{event}.events"), "a") as file:
            file.write(f"{os.getpid() if value is None else value}\n")

    def values(self, event):
        path = Path(self.directory, f"{event}.events")
        return [int(line) for line in path.read_text().split()] if path.exists() else []

    def count(self, event):
        return len(self.values(event))

    def wait(self, event, count=1):
        wait_until(lambda: self.count(event) >= count, f"{count} of {event!r}")
        return self.values(event)

    def meet(self, event, count):
        """Return only when `count` callers are here at once."""
        self.note(event)
        self.wait(event, count)

    def first_time(self, event):
        """True for exactly one caller, in whatever process."""
        try:
            Path(self.directory, f"{event}.once").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


def free_port():
    """For a program that cannot pick its own."""
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]
