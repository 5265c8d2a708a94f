"""The script that starts a receiver: `__main__.py CHANNEL TRAINER_PID MEMORY_BUDGET PATH...`."""

import gc
import importlib
import os
import sys
import types

if __name__ == "__main__":
    gc.disable()  # until the imports are done: they leave no garbage
    numbers, sys.path[:] = sys.argv[1:4], sys.argv[4:]
    # A bare package in place of `stoker`, whose own imports would triple the time to start.
    package = sys.modules["stoker"] = types.ModuleType("stoker")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    # msgspec imports this if it can, for annotations that we do not use, at a tenth of the time to start.
    sys.modules["typing_extensions"] = None  # type: ignore[assignment]
    importlib.import_module("msgspec")
    del sys.modules["typing_extensions"]

    from stoker.receiver.process import main

    main(*map(int, numbers))
