"""The `stoker` command, with a CPU clock on all that a worker does for its metrics.

Run it as a script. It keeps the seconds so far, as one double, in the file `metered` of its folder.
"""

import functools
import mmap
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

FILE = "metered"


def main() -> int:
    from stoker import cli
    from stoker_worker.server.core import Server
    from stoker_worker.service import metrics
    from stoker_worker.service.health import Health
    from stoker_worker.service.usage import Account, Usage

    Path(FILE).write_bytes(bytes(8))
    with open(FILE, "r+b") as file:
        seconds = memoryview(mmap.mmap(file.fileno(), 8)).cast("d")

    def metered(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            started = time.thread_time()
            result = function(*args, **kwargs)
            spent = time.thread_time() - started
            seconds[0] += spent
            return result

        return wrapper

    for owner, names in {
        Account: ["done", "pulse"],
        Usage: ["tick"],
        Server: ["running"],
        metrics: ["take"],
        Health: ["get_request", "process_request", "process_request_thread"],
    }.items():
        for name in names:
            setattr(owner, name, metered(getattr(owner, name)))
    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
