"""with_priority.py PRIORITY: takes batches without end, and reports when the worker made each sample."""

import json
import sys
import time

import stoker


class Waits:
    """It needs no CPU, so the worker's executors are the limit however busy the machine is."""

    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        time.sleep(0.01)
        return time.monotonic()


with stoker.Loader(Waits(), 8, priority=float(sys.argv[1])) as loader:
    for times in loader:
        print(json.dumps({"times": times.tolist()}), flush=True)
