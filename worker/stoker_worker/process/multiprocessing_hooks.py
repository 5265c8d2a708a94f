"""Does what `multiprocessing` does as its own processes begin and end, so that its objects work in a fork.

A Manager's proxy must open a connection of its own, and a Queue must start its own thread and empty it at the
end. The module has no public way to ask for that.
"""

import itertools
import os
import sys

from stoker_protocol.system import syscalls


def after_fork() -> None:
    if process := sys.modules.get("multiprocessing.process"):
        process._children = set()  # type: ignore[attr-defined]
    if util := sys.modules.get("multiprocessing.util"):
        util._finalizer_registry.clear()
        util._run_after_forkers()


def become_child(number: int) -> None:
    """So that `current_process()` and `parent_process()` tell an executor from the trainer."""
    if process := sys.modules.get("multiprocessing.process"):
        parent = process.current_process()
        child = process.BaseProcess(name=f"StokerExecutor-{number + 1}", daemon=False)
        child._identity = (number + 1,)
        vars(process).update(
            _current_process=child,
            _process_counter=itertools.count(1),
            # Nothing writes to this sentinel: an executor never outlives its parent.
            _parent_process=process._ParentProcess(parent.name, os.getppid(), syscalls.eventfd()),
        )


def before_exit() -> None:
    if util := sys.modules.get("multiprocessing.util"):
        util._exit_function()


def connections_to_managers() -> set[int]:
    """This thread's, as descriptors. A fork does not use them."""
    managers = sys.modules.get("multiprocessing.managers")
    held = [vars(local) for local, _ in managers.BaseProxy._address_to_local.values()] if managers else []
    return {each["connection"].fileno() for each in held if "connection" in each}
