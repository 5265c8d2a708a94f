"""What a test may not leave behind: processes, descriptors, mappings of a ring, and users of the receiver."""

import contextlib
import gc
import os
import signal

import processes
from coordination import wait_until


def holdings(keeper):
    pids, descriptors, found = processes.descendants(), processes.descriptors(), set()
    if receiver := keeper.receiver:
        # It stays, with our channel to it. Its mappings hold no pages, and go when it next collects.
        pid = receiver.process.pid
        pids.discard(pid)
        descriptors = {entry for entry in descriptors if entry[0] != receiver._control.fileno()}
        found |= {("user of the receiver", number) for number in range(keeper.users())}
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            files = {entry for entry in processes.descriptors(pid) if "memfd:" in entry[1]}
            found |= {("receiver's descriptor", entry) for entry in files}
    return found | {
        *(("process", pid) for pid in pids),
        *(("descriptor", entry) for entry in descriptors),
        *(("mapping", line) for line in processes.mappings()),
    }


def since(before, keeper, patience):
    """Describes what is still there after `patience` seconds, and kills it if it is a process."""
    left = set()

    def clean():
        nonlocal left
        if left:
            gc.collect()
        left = holdings(keeper) - before
        return not left

    with contextlib.suppress(AssertionError):
        wait_until(clean, "the test's leftovers to go", patience)
    commands = {pid: processes.command_line(pid) for kind, pid in left if kind == "process"}
    for pid in commands:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    if left:
        keeper.kill()  # or the next test would be blamed for what it still holds
    processes.reap_orphans()
    return f"{sorted(left)} {commands}" if left else ""
